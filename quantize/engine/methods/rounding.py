"""Gives each fused group to the calibrator that its rule names, with the moments of its input if that reads them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from calibrators import Quantized
from calibrators.api import pick
from calibrators.formats.carrying import covered_range
from calibrators.registry import Chain
from calibrators.solvers.calibrator import Calibrator
from calibrators.solvers.guided import Guide, Guided
from calibrators.solvers.moments import Moments
from calibrators.solvers.mse import Mse
from quantize.engine.methods.keeping import kept_codes
from quantize.engine.methods.method import Method
from quantize.engine.ranks import ALONE, Communicator
from quantize.engine.record import KEPT, NOT_KEPT, ModuleRecord
from quantize.engine.replay.input_stats import FEWEST_TOKENS, InputStats
from quantize.engine.replay.layer import Calibration, Group, Layer, Need, Stage
from quantize.engine.replay.stages import ExpertStage, PairedStage
from quantize.errors import QuantizeError
from quantize.planning.plan import Choice
from quantize.source.matrices import Matrix
from quantize.source.tensors import peak

_ROWS_MEASURED, _GPU_ROWS_MEASURED = 256, 8192
_NO_MOMENTS = "it saw too few tokens, or inputs too large to measure"
_ONE_SCALE = "it shares its one scale with the rest of its fused group"
_NO_BETTER = "it did no better than mse on tokens kept out of the fit"


@dataclass(frozen=True)
class Seen:
    """What calibration showed of one fused group."""

    stats: InputStats | None = None
    guides: Mapping[Matrix, Guide] = field(default_factory=dict)


class _Rounded(NamedTuple):
    quantized: Quantized
    calibrator: Calibrator
    amax: float
    refusal: str | None = None  # why that is not quite what the rule asked for


class Rounding(Method[Layer]):
    def __init__(self, run: Calibration) -> None:
        self._run, self._choices = run, run.plan.choices
        if any(c.chain.reads_moments and not c.chain.last.reads_diagonal for c in set(self._choices.values())):
            self.needs |= {Need.INPUTS}

    def watch(self, layer: Layer) -> None:
        """Experts that come one at a time give their inputs in their stages: only their diagonals would fit."""
        for group in filter(self._reads_moments, layer.groups.values()):
            if (is_diagonal := self._reads_diagonal(group)) or not (group[0].expert and layer.block):
                self._run.observers.watch(self, group[0].name, InputStats(not is_diagonal, diagonal=is_diagonal))

    def fit(self, stage: Stage) -> None:
        work = [(group, self._see(stage, group) if self._reads_moments(group) else Seen()) for group in stage.groups]
        for watched in (seen.stats for _, seen in work if seen.stats):
            watched.pool(stage.ranks, self._run.compute.device)
        if isinstance(stage, PairedStage):  # the next stage waits for this one group, so all ranks solve it
            self._round(stage, *work[0], stage.ranks)
            return
        for group, seen in stage.ranks.mine(work, lambda one: sum(math.prod(matrix.shape) for matrix in one[0])):
            self._round(stage, group, seen, ALONE)

    def _reads_moments(self, group: Group) -> bool:
        return any(self._choices[matrix.name].chain.reads_moments for matrix in group)

    def _readers(self, group: Group) -> list[Calibrator]:
        """The calibrators that share the group's moments."""
        chains = (self._choices[matrix.name].chain for matrix in group)
        return [chain.last for chain in chains if chain.reads_moments]

    def _reads_diagonal(self, group: Group) -> bool:
        return all(last.reads_diagonal for last in self._readers(group))

    def _see(self, stage: Stage, group: Group) -> Seen:
        if not isinstance(stage, ExpertStage) or self._reads_diagonal(group):
            return Seen(self._run.observers.take(self, group[0].name))
        stats = InputStats(holds_out=True, by_sample=self._run.observers.by_sample)
        for x in stage.inputs(group):
            stats.add(x)
        return Seen(stats)

    def _round(self, stage: Stage, group: Group, seen: Seen, ranks: Communicator) -> None:
        """With `ranks`, which all have the moments."""
        if self._keep(stage, group, ranks):
            return
        choices = {matrix: self._choices[matrix.name] for matrix in group}
        weights = {matrix: self._as_stored(matrix, stage.weight(matrix)) for matrix in group}
        peaks = {matrix: peak(weight) for matrix, weight in weights.items()}
        # Engines keep one scale for a fused matrix. They do not rescale its parts to it, or else round them again.
        sharing = [matrix for matrix in group if choices[matrix].scheme.weights.shares_tensor_scale]
        shared = max((peaks[matrix] * choices[matrix].chain.last.headroom for matrix in sharing), default=0)
        as_one = {m: weights[m] for m in group if choices[m].scheme.weights.has_one_scale}
        moments = _usable(seen.stats, stage.layer.rescaling.columns.get(group[0].name))
        done: dict[Matrix, _Rounded] = {}
        for matrix, weight in weights.items():
            try:
                if matrix in as_one and len(as_one) > 1 and self._run.plan.recipe.share_fp8_scales:
                    done |= (
                        {} if matrix in done else _round_as_one(as_one, choices, max(map(peaks.__getitem__, as_one)))
                    )
                elif matrix not in done:
                    amax = shared if matrix in sharing else peaks[matrix]
                    stack = [m for m in sharing if choices[m] == choices[matrix]] if matrix in sharing else []
                    guide = seen.guides.get(matrix)
                    # A GPU pays by the launch. On a CPU stacking gains little, and could change the last bits.
                    stack = [matrix] if weight.is_cpu or guide or not stack else stack
                    found = _round_stack([weights[m] for m in stack], choices[matrix], amax, *moments, ranks, guide)
                    done |= zip(stack, found, strict=True)
            except ValueError as error:
                raise QuantizeError(f"{matrix.name}: {error}.") from error
            rounded = done.pop(matrix)
            if ranks.is_main:
                record = _record(rounded, weight, choices[matrix].chain, stage.layer.skipped.get(matrix.name, {}))
                stage.layer.set(matrix, rounded.quantized, record)

    def _keep(self, stage: Stage, group: Group, ranks: Communicator) -> bool:
        try:
            kept = kept_codes(stage.layer, group)
        except ValueError as reason:
            kept = []
            for matrix in group:
                stage.layer.skip(matrix, KEPT, f"{NOT_KEPT}{reason}")
        for matrix, (quantized, rounded) in zip(group, kept if ranks.is_main else (), strict=False):
            error = relative_error(quantized, stage.weight(matrix).to(self._run.compute.device)) if rounded else 0.0
            amax = covered_range(quantized) or peak(quantized.dequantize())
            stage.layer.set(matrix, quantized, ModuleRecord(KEPT, amax, error, rounded_blocks=rounded))
        return bool(kept)

    def _as_stored(self, matrix: Matrix, weight: Tensor) -> Tensor:
        """Some scales take the weight's dtype, which for a quantized source is that of the rest of the output."""
        follows = self._choices[matrix.name].scheme.weights.scales_in_weight_dtype
        dtype = self._run.plan.source.tensors[matrix.tensor].dtype if follows else weight.dtype
        return weight.to(self._run.compute.device, torch.float32 if dtype == torch.float64 else dtype)


def _record(rounded: _Rounded, weight: Tensor, chain: Chain, skipped: Mapping[str, str]) -> ModuleRecord:
    left_out = {*skipped, *(chain.absorbed if rounded.refusal else ())}
    label = Chain(tuple(name for name in chain.methods if name not in left_out), rounded.calibrator).label
    fallback = "; ".join(filter(None, (*skipped.values(), rounded.refusal))) or None
    return ModuleRecord(label, rounded.amax, relative_error(rounded.quantized, weight), fallback=fallback)


def _usable(stats: InputStats | None, factors: Tensor | None) -> tuple[Moments | None, Moments | None]:
    """The moments to fit on and those to check on, for the input as any rescaling leaves it."""
    if not (stats and stats.moments) or (stats.holds_out and not (stats.held_out and stats.held_out.tokens)):
        return None, None
    if stats.moments.tokens < FEWEST_TOKENS or not all(one.is_finite for one in (stats.moments, stats.held_out) if one):
        return None, None
    if factors is None:
        return stats.moments, stats.held_out
    return stats.moments.divided(factors), stats.held_out and stats.held_out.divided(factors)


def _round_stack(
    weights: Sequence[Tensor],
    choice: Choice,
    amax: float,
    moments: Moments | None,
    held_out: Moments | None,
    ranks: Communicator,
    guide: Guide | None = None,
) -> list[_Rounded]:
    """Matrices with one input and one tensor scale. Each keeps its fit only if that beats `mse` on held-out tokens."""
    last, scheme = choice.chain.last, choice.scheme
    if not last.needs_data or (last.reads_diagonal and moments):  # a diagonal is too little to overfit
        wanted = choice.chain.reads_moments
        given, refusal = moments if wanted else None, _NO_MOMENTS if wanted and not moments else None
        return [_Rounded(pick(weight, scheme, last, amax, given), last, amax, refusal) for weight in weights]
    if moments is None or held_out is None:
        return [_Rounded(pick(weight, scheme, Mse(), amax, None), Mse(), amax, _NO_MOMENTS) for weight in weights]
    by_row = last.rows_are_independent and scheme.weights.tile_rows == 1
    if not by_row and len(weights) > 1:
        return [_round_stack([weight], choice, amax, moments, held_out, ranks)[0] for weight in weights]
    if not by_row or min(map(len, weights)) < ranks.size or (guide and not guide.can_split(ranks.size)):
        ranks = ALONE
    own = [weight.tensor_split(ranks.size)[ranks.rank] for weight in weights]
    rows, sizes = torch.cat(own) if len(own) > 1 else own[0], [len(part) for part in own]
    plain = fitted = pick(rows, scheme, Mse(), amax, None)
    try:
        inputs = Guided.by(guide.part(ranks.rank, ranks.size), moments, held_out) if guide else moments
        fitted = pick(rows, scheme, last, amax, inputs)
        ours, baseline = fitted.dequantize(), plain.dequantize()
        losses = held_out.excess_error(ours, baseline, rows.float()).cpu()
        if isinstance(inputs, Guided):
            losses -= inputs.guide.gain(ours.sub_(baseline)).cpu()
        excess, refusal = [part.sum().item() for part in losses.split(sizes)], _NO_BETTER
    except ValueError as error:
        excess, refusal = [math.nan] * len(sizes), str(error)
    totals = map(sum, zip(*ranks.gather(excess), strict=True))
    return [
        _Rounded(_all_rows(better, ranks), last, amax)
        if total < 0
        else _Rounded(_all_rows(fallback, ranks), Mse(), amax, refusal)
        for total, better, fallback in zip(totals, _split(fitted, sizes), _split(plain, sizes), strict=True)
    ]


def _split(whole: Quantized, sizes: list[int]) -> list[Quantized]:
    if len(sizes) == 1:
        return [whole]
    parts = {name: one.split(sizes) if one.ndim else [one] * len(sizes) for name, one in whole.tensors.items()}
    return [
        Quantized(whole.scheme, (size, whole.shape[1]), **{name: one[index].clone() for name, one in parts.items()})
        for index, size in enumerate(sizes)
    ]


def _all_rows(own: Quantized, ranks: Communicator) -> Quantized:
    if ranks.size == 1:
        return own
    # As bytes: not every dtype can be pickled.
    parts = ranks.gather({name: one.cpu().view(torch.uint8) for name, one in own.tensors.items() if one.ndim})
    joined = {name: torch.cat([part[name] for part in parts]).view(own.tensors[name].dtype) for name in parts[0]}
    return Quantized(own.scheme, (len(joined["codes"]), own.shape[1]), **own.tensors | joined).to(own.codes.device)


def _round_as_one(
    weights: Mapping[Matrix, Tensor], choices: Mapping[Matrix, Choice], amax: float
) -> dict[Matrix, _Rounded]:
    """The parts of a fused matrix under one scale, which is searched for if any part's rule asks for that."""
    asked = {matrix: choices[matrix].chain.last for matrix in weights}
    last = next((one for one in asked.values() if isinstance(one, Mse)), next(iter(asked.values())))
    whole = pick(torch.cat(list(weights.values())), choices[next(iter(weights))].scheme, last, amax, None)
    parts = whole.codes.split([len(weight) for weight in weights.values()])
    return {
        matrix: _Rounded(
            replace(whole, shape=codes.shape, codes=codes), last, amax, None if asked[matrix] == last else _ONE_SCALE
        )
        for matrix, codes in zip(weights, parts, strict=True)
    }


def relative_error(quantized: Quantized, weight: Tensor) -> float:
    size = miss = 0.0
    rows = _ROWS_MEASURED if weight.is_cpu else _GPU_ROWS_MEASURED
    for ours, theirs in zip(quantized.dequantize().split(rows), weight.split(rows), strict=True):
        exact = theirs.float()
        size += torch.linalg.vector_norm(exact).item() ** 2
        miss += torch.linalg.vector_norm(ours.sub_(exact)).item() ** 2
    return round(math.sqrt(miss / size), 6) if size else 0.0
