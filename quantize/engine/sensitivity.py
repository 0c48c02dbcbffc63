"""Measures how much KL each matrix would cause in each of some schemes, for a budget to choose among them.

A matrix's damage is what its outputs' errors cost at each token, which the gradients show, times the size of those
errors. That size comes from a sample of its rows, which are really fitted, and tried on tokens kept out of the fit.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from calibrators.api import pick
from calibrators.formats import SCHEMES, Scheme, get_scheme
from calibrators.solvers.gptq import Gptq
from calibrators.solvers.moments import Moments
from quantize.data import Batch
from quantize.data.sampling.samples import batches as stack
from quantize.engine.model.meta_model import MetaModel
from quantize.engine.output_changes import OutputChanges, draw, sum_output_changes
from quantize.engine.ranks import ALONE, Communicator
from quantize.engine.store.activations import ActivationStore
from quantize.source.derived import Fetched
from quantize.source.matrices import Matrix
from quantize.source.some_rows import read_rows
from quantize.source.tensors import peak
from quantize.source.weights import Weights, Wrapped, fetch

SENSITIVITY_TOKENS, _LONGEST = 4096, 256
ROWS_TRIED, EXPERTS_TRIED = 128, 4  # of a matrix, and of a layer's experts, which share those rows
WINDOW = 1024  # columns that are fitted together. More would need more tokens than there are
_HELD_OUT = 4  # one token in this many
_FIT = Gptq(0.2, follows_source=False)


@dataclass(frozen=True)
class _Seen:
    """What one call of a matrix has shown."""

    x: Tensor  # [tokens, in]
    costs: Tensor  # [tokens]: of errors in all the outputs, each with the variance of its row's squared length
    amax: float  # of the weight


class Sensitivity(OutputChanges):
    def __init__(self, source: Weights, schemes: Mapping[str, Sequence[Scheme]], is_fitted: bool) -> None:
        super().__init__({name: len(options) for name, options in schemes.items()})
        self._source, self._schemes, self._is_fitted = source, schemes, is_fitted
        self._seen: dict[Hashable, dict[str, list[_Seen]]] = defaultdict(lambda: defaultdict(list))

    def add_product(self, matrix: Matrix, weight: Tensor, x: Tensor, gradient: Tensor) -> None:
        lengths = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32).square_()
        squares = gradient.reshape(-1, len(weight)).float().square()
        # Where each group of rows has an input of its own, as in DeepSeek V4, each of those counts as a token.
        groups = x.numel() // (len(squares) * weight.shape[1])
        costs = torch.einsum("tgr,gr->tg", squares.unflatten(1, (groups, -1)), lengths.view(groups, -1)).flatten()
        if peak(x) + costs.sum().item() < torch.inf:
            self._seen[_kind(matrix)][matrix.name].append(_Seen(x.reshape(len(costs), -1), costs, peak(weight)))
        else:
            self.sums[matrix.name] += torch.nan

    def end_layer(self) -> None:
        while self._seen:
            by_name = self._seen.popitem()[1]
            totals = torch.stack([sum(call.costs.sum() for call in calls) for calls in by_name.values()]).cpu()  # type: ignore[misc]
            if not totals.sum():
                continue
            names, (picked, stands_for) = list(by_name), draw(totals, EXPERTS_TRIED)
            rows = ROWS_TRIED // len(picked)
            tried = torch.stack([self._errors(names[index], by_name[names[index]], rows) for index in picked])
            errors = (totals[picked] * stands_for).double() @ tried / totals.sum()
            for name, total in zip(names, totals, strict=True):
                self.sums[name] += total * errors

    def _errors(self, name: str, calls: list[_Seen], count: int) -> Tensor:
        """Return for each scheme the outputs' squared error over the rows' squared length. Tokens count by cost."""
        matrix, device = self._source.matrices[name], calls[0].x.device
        rows = torch.linspace(0, matrix.shape[0] - 1, min(count, matrix.shape[0])).round().long()
        weight = read_rows(self._source, matrix, rows.tolist()).to(device, torch.float32)
        # The end of each call is held out: whole samples, as far as can be.
        starts = [len(call.x) - math.ceil(len(call.x) / _HELD_OUT) if self._is_fitted else 0 for call in calls]
        seen = torch.cat([call.x[:start] for call, start in zip(calls, starts, strict=True)])
        x = torch.cat([call.x[start:] for call, start in zip(calls, starts, strict=True)]).float()
        costs = torch.cat([call.costs[start:] for call, start in zip(calls, starts, strict=True)]).double() + 1e-300
        schemes, amax = [_in_own_order(scheme) for scheme in self._schemes[name]], max(calls[0].amax, peak(weight))
        exact, largest, errors = F.linear(x, weight), max(peak(call.x) for call in calls), {}
        for scheme, rounded in _rounded(weight, amax, seen, [*dict.fromkeys(schemes)]):
            scale = scheme.input_scale(largest).item() if scheme.activations == "static" else None
            errors[scheme] = (
                F.linear(scheme.simulate_input(x, scale), rounded).sub_(exact).square_().sum(1).double() @ costs
            )
        size = (costs.sum() * weight.double().square().sum()).clamp(min=1e-300)
        return (torch.stack([errors[scheme] for scheme in schemes]) / size).cpu()

    def _row_changes(self, matrix: Matrix, rows: Tensor, used: Tensor) -> Iterator[Tensor]:
        return (scheme.plain(rows, peak(rows)).dequantize().sub_(rows) for scheme in self._schemes[matrix.name])


def _kind(matrix: Matrix) -> Hashable:
    """Return what a matrix has in common with those whose errors are taken to be of the same size."""
    return (matrix.expert.block, matrix.expert.projection) if matrix.expert else matrix.name


def _in_own_order(scheme: Scheme) -> Scheme:
    """Leave out any reordering of heads, which changes no error much, so that a part of a row can be rounded."""
    return SCHEMES[scheme.name] if getattr(scheme.weights, "heads", None) else scheme


def _rounded(weight: Tensor, amax: float, x: Tensor, schemes: Sequence[Scheme]) -> Iterator[tuple[Scheme, Tensor]]:
    """Yield the weight in each scheme, fitted to the inputs `x` if there are any."""
    width = weight.shape[1]
    unit = math.lcm(*(scheme.block for scheme in schemes if width % scheme.block == 0))
    ends = torch.linspace(0, width // unit, min(math.ceil(width / WINDOW), width // unit) + 1).round().long() * unit
    windows = [slice(start, stop) for start, stop in zip(ends.tolist(), ends[1:].tolist(), strict=False)]
    moments = [Moments.of(x[:, window]) for window in windows] if len(x) else []
    for scheme in schemes:
        if moments and _FIT.supports(scheme) and width % scheme.block == 0:
            parts = zip(windows, moments, strict=True)
            fits = (pick(weight[:, window].contiguous(), scheme, _FIT, amax, inputs) for window, inputs in parts)
            yield scheme, torch.cat([fit.dequantize() for fit in fits], 1)
        else:
            yield scheme, scheme.plain(weight, amax).dequantize()


@dataclass(frozen=True, slots=True)
class _Rounded(Wrapped):
    scheme: Scheme

    def fetch(self, rows: slice | None = None) -> Fetched:
        fetched = fetch(self.base, rows)

        def finish(device: torch.device) -> Tensor:
            flat = (values := fetched(device)).reshape(-1, self.shape[-1])
            return self.scheme.plain(flat, peak(flat)).dequantize(values.dtype).view(values.shape)

        return finish


def with_rounded_layers(source: Weights, names: Sequence[str], bits: int | None) -> Weights:
    """Return the source with these matrices of its layers rounded to integers of `bits`, as they are read."""
    if bits is None:
        return source
    scheme, tensors = get_scheme("int", bits=bits), dict(source.tensors)
    for name in {matrix.tensor for matrix in map(source.matrices.__getitem__, names) if matrix.layer is not None}:
        if (tensor := tensors[name]).shape[-1] % scheme.block == 0:
            tensors[name] = _Rounded(tensor.shape, source.parts(name), tensor.dtype, "rounded", tensor, scheme)
    return replace(source, tensors=tensors)


def measure(
    meta_model: MetaModel,
    source: Weights,
    batches: Sequence[Batch],
    schemes: Mapping[str, Sequence[Scheme]],
    is_fitted: bool,
    folder: Path,
    seed: int,
    ranks: Communicator = ALONE,
) -> dict[str, list[float]]:
    """Return the KL of each of the source's matrices under each of its `schemes`, with `meta_model`'s as the others.

    The model is used up, and `folder` gets scratch files. Every rank takes the gradients, and tries its share of the
    matrices.
    """
    kinds: dict[Hashable, list[str]] = defaultdict(list)
    for name in schemes:
        kinds[_kind(source.matrices[name])].append(name)
    mine = ranks.mine(list(kinds.values()), lambda names: source.matrices[names[0]].shape[1])
    observer = Sensitivity(source, {name: schemes[name] for names in mine for name in names}, is_fitted)
    sample = list(_sample(batches))
    folder.mkdir(parents=True, exist_ok=True)
    sum_output_changes("Measuring sensitivity", meta_model, sample, observer, ActivationStore(0, folder), seed)
    count = sum(batch.tokens for batch in sample)
    parts = ranks.gather({name: (sums / (2 * count)).tolist() for name, sums in observer.sums.items()})
    losses = {name: of_matrix for part in parts for name, of_matrix in part.items()}
    return {name: losses[name] for name in schemes}


def _sample(batches: Sequence[Batch]) -> Iterator[Batch]:
    """Yield the beginnings of samples that are spread evenly through each task, and at least one of each task."""
    by_task: dict[str, list[dict[str, Tensor]]] = defaultdict(list)
    for batch in batches:
        rows = batch.inputs["input_ids"][:, :_LONGEST].split(1)
        by_task[batch.task] += [{"input_ids": row} for row in rows] if len(batch.inputs) == 1 else [batch.inputs]
    tokens = sum(sample["input_ids"].numel() for samples in by_task.values() for sample in samples)
    for task, samples in by_task.items():
        count = max(1, round(min(1.0, SENSITIVITY_TOKENS / tokens) * len(samples)))
        yield from stack(task, (samples[index * len(samples) // count] for index in range(count)), None)
