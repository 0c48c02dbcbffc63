"""AWQ: scale up the weights of the input channels that matter, so that rounding harms them less.

The exponent is scored on the inputs' second moments, tr(ΔW·H·ΔWᵀ), so no candidate needs a forward pass.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from calibrators.formats import Scheme
from calibrators.formats.scheme import Quantized
from calibrators.kernels.magnitude import largest_magnitude
from calibrators.solvers.calibrator import Calibrator
from calibrators.solvers.max import Max
from calibrators.solvers.moments import Moments
from calibrators.solvers.mse import Mse

_STEPS = 20  # exponents 0, 0.05, ... 1
# Folded factors must not push a 16-bit norm weight out of range, whatever a dead channel suggests.
_WIDEST = 2.0**6
# Rows are independent, so a sample of each matrix's ranks the candidates, and a larger one the finalists.
_ROWS_SEARCHED, _ROWS_JUDGED = 128, 1024
_CANDIDATES, _FINALISTS = 18, 3  # how many `search` scores on each of those samples


@dataclass(frozen=True, eq=False)
class Consumer:
    """A consumer is a matrix that reads the rescaled input. `importance` says how much its error counts."""

    weight: Tensor
    scheme: Scheme
    importance: float = 1.0


@dataclass(frozen=True, eq=False)
class Rescaled(Quantized):
    """The codes stand for `weight * factors`, which is right for an input that was divided by them."""

    factors: Tensor | None = None

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        assert self.factors is not None
        return (super().dequantize() / self.factors).to(dtype)


def search(
    consumers: Sequence[Consumer], inputs: Moments, last: Calibrator, storable: Callable[[Tensor], Tensor] | None = None
) -> Tensor | None:
    """Return the column factors `[in]` that leave the least output error, or None if no rescaling is best.

    `last` will pick the codes. `storable` moves a candidate to the nearest factors that the fold can hold exactly.
    """
    few = [some_rows(consumer.weight, _ROWS_SEARCHED) for consumer in consumers]
    many = [some_rows(consumer.weight, _ROWS_JUDGED) for consumer in consumers]

    def error(factors: Tensor | None, rounding: Calibrator, samples: list[Tensor]) -> float:
        total = 0.0
        for consumer, weight in zip(consumers, samples, strict=True):
            scaled = weight if factors is None else weight * factors
            decoded = rounding.apply(scaled, consumer.scheme, largest_magnitude(scaled), None).dequantize()
            miss = (decoded if factors is None else decoded.div_(factors)).sub_(weight)
            total += consumer.importance * inputs.output_error(miss) * len(consumer.weight) / len(weight)
        return total if math.isfinite(total) else math.inf

    finalists: list[Tensor | None] = [None]
    for family in _families(inputs, many, consumers[0].scheme.block):

        @cache
        def tried(step: int, family: Callable[[float], Tensor] = family) -> tuple[float, Tensor]:
            factors = centred(family(step / _STEPS))
            factors = storable(factors) if storable else factors
            return error(factors, Max(), few), factors

        # The error is close to convex in the exponent: look coarsely, then around the best.
        step = min(range(2, _STEPS, 4), key=lambda step: tried(step)[0])
        for reach in (2, 1):
            near = (other for other in (step, step - reach, step + reach) if 0 <= other <= _STEPS)
            step = min(near, key=lambda step: tried(step)[0])
        finalists.append(tried(step)[1])
    # Scales are searched only for the finalists: it costs more, and moves all candidates much alike.
    return min(finalists, key=lambda factors: error(factors, Max() if isinstance(last, Max) else Mse(), many))


def weights_tried(rows: int, width: int) -> int:
    """Count the weights of one consumer that `search` rounds, over all of its trials."""
    return (_CANDIDATES * min(rows, _ROWS_SEARCHED) + _FINALISTS * min(rows, _ROWS_JUDGED)) * width


def some_rows(weight: Tensor, count: int) -> Tensor:
    return weight[:: -(-len(weight) // count)].float()


def _families(inputs: Moments, weights: Sequence[Tensor], block: int) -> list[Callable[[float], Tensor]]:
    """Return two maps from an exponent to factors: the paper's, and the ratio of the input's RMS to the weight's."""
    stacked = torch.cat(list(weights))
    groups = stacked.abs().unflatten(1, (-1, block if block > 1 else stacked.shape[1]))
    relative = floored((groups / groups.amax(-1, keepdim=True).clamp_(min=1e-30)).flatten(1).mean(0))
    mean_abs = floored(inputs.mean_abs)
    ratio = floored(inputs.energy.sqrt()) / floored(stacked.square().mean(0).sqrt())
    return [lambda alpha: mean_abs**alpha / relative ** (1 - alpha), lambda alpha: ratio**alpha]


def floored(sizes: Tensor) -> Tensor:
    """Divide sizes by their mean, and lift dead channels off zero."""
    return (sizes / sizes.mean().clamp(min=1e-30)).clamp_(min=1e-4)


def centred(factors: Tensor) -> Tensor:
    return (factors / factors.log().mean().exp()).clamp_(1 / _WIDEST, _WIDEST)
