"""Smoothing: shrink the input channels that stand out, and let the weights carry them, so that inputs round better.

The factors are SmoothQuant's (Xiao et al., 2022), or a ratio of RMS. Their exponent is scored on a sample of tokens
that is rounded as the engine will round it.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor

from calibrators.kernels.magnitude import largest_magnitude
from calibrators.solvers.awq import Consumer, centred, floored, some_rows
from calibrators.solvers.calibrator import Calibrator

_STEPS = 10  # exponents 0.1, 0.2, ... 0.9
_TRIALS = 11  # about how many sets of factors `search` scores
_ROWS, TOKENS_SCORED = 256, 512
_LOUDEST = 3.0  # times the median token's length. A few tokens, such as the first, would drown out all the others


def search(
    consumers: Sequence[Consumer], tokens: Tensor, last: Calibrator, storable: Callable[[Tensor], Tensor] | None = None
) -> Tensor | None:
    """Return the factors `[in]` that leave the least output error on `tokens`, or None if no rescaling is best.

    `last` will pick the codes. `storable` moves a candidate to the nearest factors that the fold can hold exactly.
    """
    x, weights = tokens.float() * levels(tokens.float()), [some_rows(consumer.weight, _ROWS) for consumer in consumers]

    def error(factors: Tensor) -> float:
        total, smoothed, missed = 0.0, x / factors, {}
        for consumer, weight in zip(consumers, weights, strict=True):
            scheme, scaled = consumer.scheme, weight * factors
            if scheme.inputs not in missed:
                is_static = scheme.activations == "static"
                scale = scheme.input_scale(largest_magnitude(smoothed)).item() if is_static else None
                missed[scheme.inputs] = scheme.simulate_input(smoothed, scale) - smoothed
            miss = scheme.plain(scaled, largest_magnitude(scaled)).dequantize().sub_(scaled)
            of_inputs = (missed[scheme.inputs] @ scaled.T).square_().sum()
            of_weights = (smoothed @ miss.T).square_().sum()
            importance = consumer.importance * len(consumer.weight) / len(weight)
            total += importance * (of_inputs + last.leaves * of_weights).item()
        return total if math.isfinite(total) else math.inf

    stacked = torch.cat(weights)
    rms = [floored(side.square().mean(0).sqrt()) for side in (x, stacked)]
    peaks = [floored(side.abs().amax(0)) for side in (x, stacked)]
    trials: list[tuple[float, Tensor | None]] = [(error(torch.ones_like(x[0])), None)]
    for of_input, of_weight in (rms, peaks):

        @cache
        def tried(step: int, up: Tensor = of_input, down: Tensor = of_weight) -> tuple[float, Tensor]:
            factors = centred(up ** (step / _STEPS) / down ** min(step / _STEPS, 1 - step / _STEPS))
            factors = storable(factors) if storable else factors
            return error(factors), factors

        step = min((2, 5, 8), key=lambda step: tried(step)[0])
        trials += map(tried, (step, step - 1, step + 1))
    return min(trials, key=lambda trial: trial[0])[1]


def search_operations(rows: int, width: int) -> int:
    """Count the floating-point operations that `search` spends on one consumer. A trial takes two products."""
    return _TRIALS * 2 * 2 * TOKENS_SCORED * min(rows, _ROWS) * width


def search_values(width: int) -> int:
    """Count the values that `search` goes over outside those products. A trial takes about a dozen passes."""
    return _TRIALS * 12 * TOKENS_SCORED * width


def levels(x: Tensor, usual: Tensor | None = None) -> Tensor:
    """Return factors `[tokens, 1]` that shorten the longest tokens to a few times the `usual` length, or the median."""
    lengths = token_lengths(x)
    return (_LOUDEST * (lengths.median() if usual is None else usual) / lengths).clamp_(max=1)


def token_lengths(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=1, keepdim=True, dtype=torch.float32).clamp_(min=1e-30)
