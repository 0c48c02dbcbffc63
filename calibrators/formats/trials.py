"""Works out the steps and offsets that a `Rule` tries for each block, in torch or by a kernel."""

import math
from functools import partial

import torch
from torch import Tensor

from calibrators import kernels
from calibrators.formats.elements import round_minifloat
from calibrators.kernels import gpu
from calibrators.kernels.rule import PEAK, RANGE_FROM_ZERO, RANGE_WITH_ZERO_POINT, SIGNED_PEAK, Rule, table
from calibrators.numerics import Grid, has_kernels

# Rounding adds a far larger power of two, which has to be finite. It also costs float32 its last bit.
LARGEST_STEP = 2.0**100
_FINEST_MANTISSA = 22
_BINADE = 1 << 23  # a factor of two, in a float32's bits


def float_grid(dtype: torch.dtype) -> Grid:
    """Return a grid of values that `dtype` holds exactly."""
    info = torch.finfo(dtype)
    largest = min(info.max, LARGEST_STEP)
    return min(round(-math.log2(info.eps)), _FINEST_MANTISSA), info.smallest_normal, -largest, largest


def least_step(grid: Grid) -> float:
    """Return the grid's smallest positive value that has a finite reciprocal."""
    return max(grid[1] / 2 ** grid[0], torch.finfo(torch.float32).smallest_normal)


def exact_steps(rule: Rule, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Return each trial's step and the start of its range, `[trials, *low]`, before they are rounded to be stored."""
    divisors, _, trims = _columns(rule, low)
    if rule.measure == PEAK:
        measure = torch.maximum(-low, high)
    elif rule.measure == SIGNED_PEAK:
        measure = torch.where(-low > high, low, high)
    else:
        low = low.clamp(max=0) if rule.measure >= RANGE_FROM_ZERO else low
        measure = (high.clamp(min=0) if rule.measure == RANGE_WITH_ZERO_POINT else high) - low
    steps = measure / divisors
    return steps, low + steps * trims if rule.has_offsets else steps.new_zeros(()).expand_as(steps)


def stored_steps(rule: Rule, codes: Grid, low: Tensor, high: Tensor, units: Tensor) -> Tensor:
    """Return the steps, and any offsets, for blocks with these least and greatest values: `[1 or 2, trials, *low]`.

    `codes` is the grid of the weights, and `units` is `[3, *low]`.
    """
    if has_kernels(low):
        return kernels.trials.stored_steps(low, high, units, rule, codes)
    return gpu.stored_steps(partial(stored_steps_by_torch, rule, codes), low, high, units, rule=rule, codes=codes)


def stored_steps_by_torch(rule: Rule, codes: Grid, low: Tensor, high: Tensor, units: Tensor) -> Tensor:
    (exact, start), (unit, offset_unit, least) = exact_steps(rule, low, high), units
    nearest = _round(exact / unit, rule.steps)
    size = nearest.abs()
    size = _moved(torch.where(size > least, size, least), _columns(rule, low)[1].int(), rule.steps)
    size = torch.where(size > least, size, least)
    steps = _round(torch.where(nearest < 0, -size, size), rule.steps) * unit
    if not rule.has_offsets:
        return steps[None]
    # The middle of the range stays where it was, though the step has been rounded.
    offsets = start + (exact - steps) * ((codes[3] - codes[2]) / 2) - steps * codes[2]
    offset_unit = -steps if rule.measure == RANGE_WITH_ZERO_POINT else offset_unit
    return torch.stack((steps, _round(offsets / offset_unit, rule.offsets) * offset_unit + 0.0))  # no -0


def _moved(size: Tensor, moves: Tensor, grid: Grid) -> Tensor:
    """Move magnitudes along a grid, by counting in their bits. Subnormals are counted in the binade above them."""
    mantissa, normal, _, _ = grid
    bits = torch.where(size < normal, (size + normal).view(torch.int32) - _BINADE, size.view(torch.int32))
    bits = bits + (moves << (23 - mantissa))
    size = bits.view(torch.float32)
    return torch.where(size < normal, (bits + _BINADE).view(torch.float32) - normal, size)


def _columns(rule: Rule, like: Tensor) -> Tensor:
    return table(rule, like.device).T.reshape(3, -1, *[1] * like.ndim)


def _round(x: Tensor, grid: Grid) -> Tensor:
    return round_minifloat(x.clamp(grid[2], grid[3]), grid[0], grid[1], math.inf)
