"""Solves the matrices of a fused group: the scales that they share, their split over ranks, and the held-out check."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from calibrators import Quantized
from calibrators.api import pick
from calibrators.solvers.calibrator import Calibrator
from calibrators.solvers.max import Max
from calibrators.solvers.moments import Guide, Guided, Moments, row_sample
from calibrators.solvers.mse import Mse
from calibrators.solvers.shrinkage import without_shrinkage
from quantize.engine.ranks import ALONE, Communicator
from quantize.engine.store.input_stats import FEWEST_TOKENS, InputStats
from quantize.errors import QuantizeError
from quantize.planning.plan import Choice, Plan
from quantize.source.matrices import Matrix
from quantize.source.tensors import peak

_NO_MOMENTS = "it saw too few tokens, or inputs too large to measure"
_ONE_SCALE = "it shares its one scale with the rest of its fused group"
_NO_BETTER = "it did no better than {} on tokens kept out of the fit"
_STANDARD_ERRORS = 4


@dataclass(frozen=True)
class Measured:
    """Holds what calibration has shown of one fused group."""

    stats: InputStats | None = None
    guides: Mapping[Matrix, Guide] = field(default_factory=dict)


class Rounded(NamedTuple):
    quantized: Quantized
    calibrator: Calibrator
    amax: float
    refusal: str | None = None  # why that is not quite what the rule asked for


def solve_group(
    plan: Plan, weights: Mapping[Matrix, Tensor], measured: Measured, factors: Tensor | None, ranks: Communicator
) -> Iterator[tuple[Matrix, Rounded]]:
    """Yield each matrix's result, in order. The group's input will be divided by `factors`, if there are any."""
    choices = {matrix: plan.choices[matrix.name] for matrix in weights}
    amax, moments = _ranges(weights, choices), _usable_moments(measured.stats, factors)
    sharing = [m for m in weights if choices[m].scheme.weights.has_one_scale and plan.recipe.share_fp8_scales]
    amax |= dict.fromkeys(sharing, max((amax[m] for m in sharing), default=0))
    # A fit leaves the one scale where `amax` puts it, but `mse` searches for it over the whole group.
    as_one = {m: weights[m] for m in sharing} if any(isinstance(choices[m].chain.last, Mse) for m in sharing) else {}

    def solve(matrix: Matrix) -> dict[Matrix, Rounded]:
        if matrix in as_one:
            return _round_as_one(as_one, choices, amax[matrix])
        choice, guide = choices[matrix], measured.guides.get(matrix)
        # A GPU pays by the launch. On a CPU stacking gains little, and could change the last bits.
        can_stack = choice.scheme.weights.shares_tensor_scale and not weights[matrix].is_cpu and not guide
        stack = [m for m in weights if choices[m] == choice] if can_stack else [matrix]
        results = _round_stack([weights[m] for m in stack], choice, amax[matrix], *moments, ranks, guide)
        return dict(zip(stack, results, strict=True))

    solved: dict[Matrix, Rounded] = {}
    for matrix in weights:
        try:
            solved |= {} if matrix in solved else solve(matrix)
        except ValueError as error:
            raise QuantizeError(f"{matrix.name}: {error}.") from error
        rounded, (_, held_out) = solved.pop(matrix), moments
        # A dense layer gains nothing by this: its last matrix makes up for the error of the residual stream.
        if held_out and matrix.expert and choices[matrix].chain.last.has_feedback:
            rounded = rounded._replace(quantized=without_shrinkage(rounded.quantized, weights[matrix], held_out))
        yield matrix, rounded


def _ranges(weights: Mapping[Matrix, Tensor], choices: Mapping[Matrix, Choice]) -> dict[Matrix, float]:
    """Return the magnitude that each matrix's scales must cover. Engines keep one tensor scale for a fused matrix."""
    peaks = {matrix: peak(weight) for matrix, weight in weights.items()}
    sharing = [matrix for matrix in weights if choices[matrix].scheme.weights.shares_tensor_scale]
    shared = max((peaks[matrix] * choices[matrix].chain.last.headroom for matrix in sharing), default=0)
    return peaks | dict.fromkeys(sharing, shared)


def _usable_moments(stats: InputStats | None, factors: Tensor | None) -> tuple[Moments | None, Moments | None]:
    """Return the moments to fit on and those to check on, for the input divided by any `factors`."""
    if not (stats and stats.moments) or (stats.holds_out and not (stats.held_out and stats.held_out.tokens)):
        return None, None
    parts = filter(None, (stats.moments, stats.held_out))
    if stats.moments.tokens < FEWEST_TOKENS or not all(part.is_finite for part in parts):
        return None, None
    if factors is None:
        return stats.moments, stats.held_out
    moments, held_out = stats.moments, stats.held_out
    if stats.is_shared:  # dividing takes over their memory
        moments, held_out = copy.deepcopy((moments, held_out))
    return moments.divided(factors), held_out and held_out.divided(factors)


def _round_stack(
    weights: Sequence[Tensor],
    choice: Choice,
    amax: float,
    moments: Moments | None,
    held_out: Moments | None,
    ranks: Communicator,
    guide: Guide | None = None,
) -> list[Rounded]:
    """Round matrices with one input and tensor scale. Each keeps its fit only if it beats `mse` on held-out tokens."""
    last, scheme = choice.chain.last, choice.scheme
    if not last.needs_data or (last.reads_diagonal and moments):  # a diagonal is too little to overfit
        wanted = choice.chain.reads_moments
        given, refusal = moments if wanted else None, _NO_MOMENTS if wanted and not moments else None
        return [Rounded(pick(weight, scheme, last, amax, given), last, amax, refusal) for weight in weights]
    simple = Max() if scheme.weights.has_one_scale else Mse()  # which would move a scale that the group shares
    plain = partial(pick, scheme=scheme, calibrator=simple, amax=amax, moments=None)
    if moments is None or held_out is None:
        return [Rounded(plain(weight), simple, amax, _NO_MOMENTS) for weight in weights]
    by_row = last.rows_are_independent and scheme.weights.tile_rows == 1
    if not by_row and len(weights) > 1:
        return [_round_stack([weight], choice, amax, moments, held_out, ranks)[0] for weight in weights]
    if not by_row or min(map(len, weights)) < ranks.size or (guide and not guide.can_split(ranks.size)):
        ranks = ALONE
    local = [weight.tensor_split(ranks.size)[ranks.rank] for weight in weights]
    rows, sizes = torch.cat(local) if len(local) > 1 else local[0], [len(part) for part in local]
    first = sum(map(len, weights[0].tensor_split(ranks.size)[: ranks.rank]))
    moments, held_out = (part.of_rows(slice(first, first + sizes[0])) for part in (moments, held_out))
    guide, refusal = guide and guide.part(ranks.rank, ranks.size), _NO_BETTER.format(simple.name)
    try:
        fits = _split(pick(rows, scheme, last, amax, Guided.by(guide, moments, held_out) if guide else moments), sizes)
        excess = [_excess(*pair, plain, held_out, guide, by_row) for pair in zip(fits, local, strict=True)]
    except ValueError as error:
        fits, excess, refusal = [], [math.nan] * len(sizes), str(error)
    totals = map(sum, zip(*ranks.gather(excess), strict=True))
    return [
        Rounded(_all_rows(fits[index], ranks), last, amax)
        if total < 0
        else Rounded(_all_rows(plain(local[index]), ranks), simple, amax, refusal)
        for index, total in enumerate(totals)
    ]


def _excess(
    fitted: Quantized,
    weight: Tensor,
    plain: Callable[[Tensor], Quantized],
    held_out: Moments,
    guide: Guide | None,
    can_sample: bool,
) -> float:
    """Return a fit's held-out error less that of plain rounding.

    All rows are fitted to the same tokens, so they overfit together. If a sample of them clearly gains, that is enough.
    """

    def by_row(rows: slice) -> Tensor:
        ours, exact = _rows_of(fitted, rows).dequantize(), weight[rows].contiguous()
        baseline = plain(exact).dequantize()
        losses = held_out.of_rows(rows).excess_error(ours, baseline, exact.float())
        return (losses - guide.gain(ours.sub_(baseline), rows) if guide else losses).cpu()

    sample = row_sample(len(weight))
    if can_sample and sample.step > 1:
        losses = by_row(sample)
        if losses.mean() < -_STANDARD_ERRORS * losses.std() / math.sqrt(len(losses)):
            return losses.mean().item() * len(weight)
    return by_row(slice(None)).sum().item()


def _rows_of(whole: Quantized, rows: slice) -> Quantized:
    """Return a copy of some of the rows, or the matrix itself if that is all of them."""
    if (count := len(range(whole.shape[0])[rows])) == whole.shape[0]:
        return whole
    tensors = {name: tensor[rows] if tensor.ndim else tensor for name, tensor in whole.tensors.items()}
    copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    return Quantized(whole.scheme, (count, whole.shape[1]), **copies)


def _split(whole: Quantized, sizes: list[int]) -> list[Quantized]:
    return [_rows_of(whole, rows) for rows in map(slice, accumulate(sizes, initial=0), accumulate(sizes))]


def _all_rows(local: Quantized, ranks: Communicator) -> Quantized:
    """Join the rows that each rank has solved."""
    if ranks.size == 1:
        return local
    # As bytes: not every dtype can be pickled.
    parts = ranks.gather({name: rows.cpu().view(torch.uint8) for name, rows in local.tensors.items() if rows.ndim})
    joined = {name: torch.cat([part[name] for part in parts]).view(local.tensors[name].dtype) for name in parts[0]}
    shape = len(joined["codes"]), local.shape[1]
    return Quantized(local.scheme, shape, **local.tensors | joined).to(local.codes.device)


def _round_as_one(
    weights: Mapping[Matrix, Tensor], choices: Mapping[Matrix, Choice], amax: float
) -> dict[Matrix, Rounded]:
    """Round the parts of a fused matrix under the one scale that `mse` finds for them all."""
    last, results = Mse(), {}
    whole = pick(torch.cat(list(weights.values())), choices[next(iter(weights))].scheme, last, amax, None)
    for matrix, codes in zip(weights, whole.codes.split([len(weight) for weight in weights.values()]), strict=True):
        refusal = None if choices[matrix].chain.last == last else _ONE_SCALE
        results[matrix] = Rounded(replace(whole, shape=codes.shape, codes=codes), last, amax, refusal)
    return results
