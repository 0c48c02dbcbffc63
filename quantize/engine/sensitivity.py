"""Measures how much KL some changes to each matrix would cause, to second order.

With g the gradient of the log-likelihood of a token drawn from the model's own prediction, and d the change in a
matrix's output, the KL is about half the mean of (g·d)².
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from calibrators.formats import Scheme
from quantize.data import Batch
from quantize.data.sampling.samples import batches as stack
from quantize.engine.backward import GradientObserver, sweep_backward
from quantize.engine.model.meta_model import MetaModel
from quantize.engine.ranks import ALONE, Communicator
from quantize.engine.store.activations import ActivationStore
from quantize.engine.store.kept_outputs import KeptOutputs
from quantize.errors import QuantizeError, some
from quantize.source.matrices import Matrix
from quantize.source.tensors import peak

SENSITIVITY_TOKENS, _LONGEST = 4096, 256
_DRAWN_AT_ONCE = 64


class Sensitivity(GradientObserver):
    """Sums (g·d)² for each scheme. Each output's term is squared alone: the same in the mean, with less noise."""

    def __init__(self, schemes: Mapping[str, Sequence[Scheme]]) -> None:
        self.matrices = self.schemes = schemes
        self.sums = {name: torch.zeros(len(options), dtype=torch.float64) for name, options in schemes.items()}

    def add_lookups(self, matrix: Matrix, table: Tensor, ids: Tensor, embedded: Tensor, gradient: Tensor) -> None:
        used, places = ids.to(table.device).unique(return_inverse=True)
        rows = table[used].to(gradient.device, torch.float32)
        gradient = gradient.float() * (embedded.float().norm() / rows[places].norm())
        for index, miss in enumerate(self._row_changes(matrix, rows, used)):
            self.sums[matrix.name][index] += miss[places].mul_(gradient).square_().sum().item()

    def add_product(self, matrix: Matrix, weight: Tensor, x: Tensor, gradient: Tensor) -> None:
        if not peak(x) < torch.inf:
            self.sums[matrix.name] += torch.nan
            return
        for index, change in enumerate(self._output_changes(matrix, weight.float(), x.float())):
            self.sums[matrix.name][index] += change.mul_(gradient.float()).square_().sum().item()

    def _row_changes(self, matrix: Matrix, rows: Tensor, used: Tensor) -> Iterator[Tensor]:
        return (scheme.plain(rows, peak(rows)).dequantize().sub_(rows) for scheme in self.schemes[matrix.name])

    def _output_changes(self, matrix: Matrix, weight: Tensor, x: Tensor) -> Iterator[Tensor]:
        exact = F.linear(x, weight) if self.schemes[matrix.name] else x
        for scheme in self.schemes[matrix.name]:
            scale = scheme.input_scale(peak(x)).item() if scheme.activations == "static" else None
            yield F.linear(scheme.simulate_input(x, scale), scheme.plain(weight, peak(weight)).dequantize()).sub_(exact)


def measure(
    meta_model: MetaModel,
    batches: Sequence[Batch],
    schemes: Mapping[str, Sequence[Scheme]],
    folder: Path,
    seed: int,
    ranks: Communicator = ALONE,
) -> dict[str, list[float]]:
    """Return each matrix's KL under each of its `schemes`. The model is used up, and `folder` gets scratch files.

    Every rank takes the gradients, and rounds and measures only its share of the matrices, which is most of the work.
    """
    matrices = meta_model.weights.matrices
    mine = ranks.mine(list(schemes), lambda name: math.prod(matrices[name].shape) * len(schemes[name]))
    observer, sample = Sensitivity({name: schemes[name] for name in mine}), list(_sample(batches))
    folder.mkdir(parents=True, exist_ok=True)
    sum_output_changes("Measuring sensitivity", meta_model, sample, observer, ActivationStore(0, folder), seed)
    count = sum(batch.tokens for batch in sample)
    parts = ranks.gather({name: (sums / (2 * count)).tolist() for name, sums in observer.sums.items()})
    losses = {name: of_matrix for part in parts for name, of_matrix in part.items()}
    return {name: losses[name] for name in schemes}


def sum_output_changes(
    title: str,
    meta_model: MetaModel,
    batches: Sequence[Batch],
    observer: Sensitivity,
    tape: ActivationStore,
    seed: int,
    counted: Sequence[Tensor] = (),
    known: KeptOutputs | None = None,
) -> None:
    """Fill the observer's sums. `counted` has a mask for each batch, of the positions whose predictions count."""
    draws = torch.Generator().manual_seed(seed)

    def sampled_likelihood(batch: int, logits: Tensor) -> Tensor:
        odds = logits.detach().float().softmax(-1).flatten(0, -2)
        if not odds.sum().isfinite():
            raise QuantizeError("The source's logits are not finite, so nothing's sensitivity is. Check that it runs.")
        parts = odds.add_(1e-30).split(_DRAWN_AT_ONCE)  # a draw makes a copy of its odds
        tokens = torch.cat([torch.multinomial(part.cpu(), 1, generator=draws) for part in parts]).to(odds.device)
        odds.scatter_add_(1, tokens, odds.new_full(tokens.shape, -1))  # now the loss's gradient, in the same memory
        if counted:
            odds.mul_(counted[batch].view(-1, 1).to(odds.device))
        return odds.view_as(logits).to(logits.dtype)

    sweep_backward(title, meta_model, batches, sampled_likelihood, observer, tape, known)
    if unsound := [name for name, sums in observer.sums.items() if not sums.isfinite().all()]:
        raise QuantizeError(f"The sensitivity of {some(unsound)} is not finite. Check that the source model runs.")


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
