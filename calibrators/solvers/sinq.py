"""Calibrator `sinq`: even out the spread of each tile's rows and columns by Sinkhorn's iteration, then round.

The torch code follows the arithmetic of sinq 0.2.0 and gives its bytes. After `awq` it is A-SINQ.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from calibrators import kernels
from calibrators.formats import Scheme
from calibrators.formats.integer import AsymmetricInt
from calibrators.formats.scheme import Quantized
from calibrators.formats.sinq import WORDS, SinqInt, by_columns
from calibrators.kernels.magnitude import largest_magnitude
from calibrators.solvers.awq import floored
from calibrators.solvers.calibrator import Calibrator
from calibrators.solvers.moments import Moments

_PASSES = 16
_STD = (1e-3, 1e3)
_STEP = (0.7, 2.0)
_LOG_FACTOR = (-0.3, 10.0)
_MARGIN, _TINIEST_STD = 1e-6, 1e-12
# A matrix with heavier tails than this is rounded as it is.
_KURTOSIS, _LEAST_VARIANCE = 5.0, 1e-6
_LARGEST = torch.finfo(torch.float16).max

_EXPONENTS = 20  # A-SINQ tries twentieths
_WIDEST_RESCALING = 2.0**5
_ROWS_SCORED = 256


@dataclass(frozen=True)
class Sinq(Calibrator):
    tiling: str = "1D"
    aux: bool = True

    name = "sinq"
    absorbs_awq = True

    def refusal(self, scheme: Scheme) -> str | None:
        fits = scheme.name == "int" and scheme.bits in WORDS and not isinstance(scheme.weights, AsymmetricInt)
        return None if fits else f"it writes integers of {', '.join(map(str, WORDS))} bits, in a layout of its own"

    def adapt(self, scheme: Scheme) -> Scheme:
        return replace(scheme, weights=SinqInt(scheme.bits, scheme.block, self.tiling, self.aux))

    def encode(self, weight: Tensor, scheme: Scheme, amax: float, inputs: Moments | None) -> Quantized:
        layout = scheme.weights
        assert isinstance(layout, SinqInt)
        if amax > _LARGEST and (top := largest_magnitude(weight)) > _LARGEST:
            raise ValueError(
                f"SINQ works in float16, which ends at {_LARGEST:.0f}, and the weight holds a value of size {top:.3g}. "
                "Leave this matrix unquantized"
            )
        weight = weight.half().float().contiguous()
        if _is_heavy_tailed(weight, layout):
            rows, columns = layout.unit_factors(weight)
            if not layout.has_kernels(weight):
                weight = _there_and_back(weight, layout)
        else:
            rows, columns = balance(weight, layout)
        plain = Quantized(scheme, weight.shape, **layout.store(layout.round(weight, rows, columns), columns))
        if inputs is None:
            return plain
        columns = _rescaled(weight, layout, rows, columns, inputs)
        rescaled = Quantized(scheme, weight.shape, **layout.store(layout.round(weight, rows, columns), columns))
        # Scored on every row, as stored. An overflow scores NaN, and loses.
        before, after = (inputs.output_error(result.dequantize().sub_(weight)) for result in (plain, rescaled))
        return rescaled if after < before else plain


def balance(weight: Tensor, layout: SinqInt) -> tuple[Tensor, Tensor]:
    """Return the divisors of a float32 weight: by group, `[out, groups across]`, and by column, `[bands, in]`."""
    (height, width), band, group = weight.shape, layout.band(weight.shape), layout.block
    if band == 1:  # its columns have no spread
        return torch.ones_like(weight[:, ::group]), torch.ones_like(weight)
    if layout.has_kernels(weight):
        limits = (*_STD, *_STEP, *map(math.exp, _LOG_FACTOR), _MARGIN, _TINIEST_STD)
        return kernels.sinq.balance(weight, band, group, _PASSES, limits)
    tiles = weight.view(-1, band, width // group, group).transpose(1, 2).reshape(-1, band, group)
    rows, columns = _sinkhorn(tiles.contiguous())
    return rows.view(-1, width // group, band).mT.reshape(height, -1), columns.view(-1, width)


def _sinkhorn(tiles: Tensor) -> tuple[Tensor, Tensor]:
    """Return the factors `[tiles, rows, 1]` and `[tiles, 1, columns]` that balance `[tiles, rows, columns]` best."""
    logs = [torch.zeros_like(tiles[:, :, :1]), torch.zeros_like(tiles[:, :1])]
    best = [log.exp() for log in logs]
    least = torch.full_like(tiles[:, :1, :1], math.inf)
    improving = torch.ones_like(least, dtype=torch.bool)
    for step in range(_PASSES):
        factors = [log.exp() for log in logs]
        scaled = (tiles / factors[1]).div_(factors[0])
        spreads = [scaled.std(2, keepdim=True), scaled.std(1, keepdim=True)]
        low, high = torch.cat([spreads[0], spreads[1].mT], 1).aminmax(dim=1, keepdim=True)
        if step == 0:
            goal = low.clamp(*_STD) + _MARGIN
        imbalance = high / low.clamp(min=_TINIEST_STD)
        improving &= imbalance <= least
        if not improving.any():
            break
        least = imbalance
        best = [new.where(improving, old) for new, old in zip(factors, best, strict=True)]
        changes = [(spread.clamp(*_STD) / goal).clamp(*_STEP).log() for spread in spreads]
        logs = [(log + change).clamp(*_LOG_FACTOR) for log, change in zip(logs, changes, strict=True)]
    return best[0], best[1]


def _is_heavy_tailed(weight: Tensor, layout: SinqInt) -> bool:
    if layout.has_kernels(weight):
        second, fourth = kernels.sinq.central_moments(weight)
    else:
        squares = (weight - weight.mean()).square_()
        second, fourth = squares.mean().item(), squares.square_().mean().item()
    return fourth / max(second, _LEAST_VARIANCE) ** 2 > _KURTOSIS


def _there_and_back(weight: Tensor, layout: SinqInt) -> Tensor:
    """Stock SINQ balances a heavy-tailed matrix too, then undoes it. That moves last bits, which decide ties."""
    rows, columns = balance(weight, layout)
    balanced = (layout.tiles(by_columns(weight, columns, Tensor.div)) / rows[..., None]).flatten(1)
    return (layout.tiles(by_columns(balanced, columns, Tensor.mul)) * rows[..., None]).flatten(1)


def _rescaled(weight: Tensor, layout: SinqInt, rows: Tensor, columns: Tensor, inputs: Moments) -> Tensor:
    """Return A-SINQ's column factors: those that leave the least output error on a sample of the rows."""
    picked = torch.arange(0, len(weight), -(-len(weight) // _ROWS_SCORED), device=weight.device)
    sample, sample_rows = weight[picked], rows[picked]
    bands = picked // layout.band(weight.shape) if len(columns) > 1 else picked[:1]

    # The paper's rule, and one that follows what the error grows with: the RMS of the input and of the weight.
    mean_input, mean_weight = floored(inputs.mean_abs), floored(weight.abs().mean(0))
    ratio = floored(inputs.second.diagonal().sqrt()) * columns.square() / floored(weight.square().mean(0).sqrt())
    rules: list[Callable[[float], Tensor]] = [lambda a: mean_input**a / mean_weight ** (1 - a), lambda a: ratio**a]

    def candidate(rule: int, step: int) -> Tensor:
        # Only the proportions within a group matter; the rest would merely strain the 8-bit scales.
        factors = rules[rule](step / _EXPONENTS).unflatten(-1, (-1, layout.block))
        factors = factors / factors.log().mean(-1, keepdim=True).exp()
        return columns / factors.clamp_(1 / _WIDEST_RESCALING, _WIDEST_RESCALING).flatten(-2)

    @cache
    def error(choice: tuple[int, int]) -> float:
        factors = candidate(*choice)[bands]
        total = inputs.output_error(layout.expand(layout.round(sample, sample_rows, factors), factors).sub_(sample))
        return total if math.isfinite(total) else math.inf

    # The error is close to convex in the exponent: look coarsely, then around the best.
    rule, step = min(((rule, step) for rule in range(len(rules)) for step in (4, 10, 16)), key=error)
    for reach in (3, 1):
        rule, step = min(((rule, step + move) for move in (0, -reach, reach)), key=error)
    return candidate(rule, step)
