"""Kernels for affine integers. The reference is `formats/affine.py`.

A work item is 16 groups. The search gives each group a lane, so that it needs no sum across lanes.
"""

import math
from typing import Any

import torch
from torch import Tensor

from calibrators.kernels import lanes
from calibrators.kernels.elements import KINDS, at_least, at_most, floats_at, read, size_of, store_floats, write
from calibrators.kernels.lanes import LANES, VECTOR_BYTES, Floats, bits_of, float_at, floats, ints, where
from calibrators.kernels.launch import Kernel, arguments, inlined, real

_WHOLE = 2.0**23  # from here on every float32 is an integer
_PAIR_BYTES = 8


def choose_scales(
    weight: Tensor, group: int, bits: int, rule: tuple[float, tuple[float, ...], int], *, search: bool
) -> Tensor:
    """Return (step, offset) as float32 `[out, in / group, 2]`: MLX's, unrounded, or with `search` storable ones.

    `rule` is the smallest step, the trims to try and the number of refits.
    """
    both = weight.new_empty((2, len(weight), weight.shape[1] // group), dtype=torch.float32)
    smallest, trims, refits = rule
    settings = smallest, torch.tensor(trims, dtype=torch.float32), len(trims), refits
    _over_groups(_choose_scales, weight, group, bits, weight.contiguous(), search, *settings, both[0], both[1])
    return torch.stack(tuple(both), -1)


def pack(weight: Tensor, scales: Tensor, group: int, bits: int, codes: Tensor) -> None:
    """Fill `codes` under float32 `scales`, whose last axis is (step, offset)."""
    _over_groups(_pack, weight, group, bits, weight.contiguous(), scales.contiguous(), codes)


def decode(codes: Tensor, scales: Tensor, group: int, bits: int, weight: Tensor) -> None:
    """Fill `weight`, `[out, in]`."""
    _over_groups(_decode, weight, group, bits, weight, scales.contiguous(), codes.contiguous())


def _over_groups(kernel: Kernel, matrix: Tensor, group: int, bits: int, *rest: Tensor | int | float) -> None:
    groups = matrix.numel() // group
    kernel(-(-groups // LANES), LANES * group, groups, group, bits, KINDS[matrix.dtype], *rest)


@inlined
def _nearest_code(x: Floats, top: int) -> Floats:
    """Round to a code from 0 to `top`. NaN gives 0."""
    return (at_most(where(x > 0.0, x, 0.0), top) + _WHOLE) - _WHOLE


@inlined
def _stored(x: Floats, kind: int, scratch: int) -> Floats:
    write(scratch, kind, 0, LANES, x)
    return read(scratch, kind, 0, LANES)


@inlined
def load_groups(source: int, kind: int, first: int, count: int, group: int, columns: int) -> tuple[Floats, Floats]:
    """Fill `columns` with the values of `count` groups, a lane for each, and return their least and greatest."""
    for start in range(0, group, LANES):
        square = columns + start * VECTOR_BYTES
        for i in range(LANES):
            values = read(source, kind, (first + i) * group + start, LANES) if i < count else floats(0.0)
            store_floats(square + i * VECTOR_BYTES, LANES, values)
        lanes.transpose(square)
    low, high = floats(math.inf), floats(-math.inf)
    for i in range(group):
        x = floats_at(columns + i * VECTOR_BYTES, LANES)
        low, high = where(x < low, x, low), where(x > high, x, high)
    return low, high


@inlined
def _anchored(low: Floats, high: Floats, top: int, smallest: float) -> tuple[Floats, Floats]:
    step = at_least((high - low) / top, smallest)
    from_low = size_of(low) > size_of(high)
    anchor, step = where(from_low, low, high), where(from_low, step, 0.0 - step)
    ratio = anchor / step
    size = size_of(ratio)
    size = where(size < _WHOLE, (size + _WHOLE) - _WHOLE, size)
    count = where(ratio < 0.0, 0.0 - size, size)
    return where(size == 0.0, step, anchor / count), where(size == 0.0, 0.0, anchor)


@inlined
def _sums(columns: int, group: int, top: int, step: Floats, offset: Floats) -> tuple[Floats, ...]:
    inverse = 1.0 / step
    q = qq = m = mq = mm = floats(0.0)
    for i in range(group):
        scaled = (floats_at(columns + i * VECTOR_BYTES, LANES) - offset) * inverse
        code = _nearest_code(scaled, top)
        miss = scaled - code
        q, qq, m, mq, mm = q + code, qq + code * code, m + miss, mq + miss * code, mm + miss * miss
    return q, qq, m, mq, mm


@Kernel
def _choose_scales(first: int, last: int, job: Any) -> None:
    groups, group, bits, kind, source, search, smallest, trims, cuts, refits, steps, offsets = arguments(job, 12)
    top, columns, scratch = (1 << bits) - 1, lanes.squares_on_stack(8), lanes.squares_on_stack(1)
    for at in range(first * LANES, last * LANES, LANES):
        low, high = load_groups(source, kind, at, groups - at, group, columns)
        unit, anchor = _anchored(low, high, top, real(smallest))
        best_step, best_offset = unit, anchor
        if search:
            best_step, best_offset = _stored(unit, kind, scratch), _stored(anchor, kind, scratch)
            hope_step, hope_offset = best_step, best_offset
            least = hoped = floats(math.inf)
            for turn in range(-1, cuts * cuts + refits):
                step, offset = hope_step, hope_offset
                if 0 <= turn < cuts * cuts:
                    cut = floats(float_at(trims + 4 * (turn // cuts)))
                    step = (high - low) / ((cut + float_at(trims + 4 * (turn % cuts))) + top)
                    step, offset = _stored(step, kind, scratch), _stored(low + step * cut, kind, scratch)
                q, qq, m, mq, mm = _sums(columns, group, top, step, offset)
                mean_q, mean_m = q / group, m / group
                covariance = mq - m * mean_q
                slope = covariance / (qq - q * mean_q)
                new_step = _stored(step + step * slope, kind, scratch)
                new_offset = _stored(offset + (step * mean_m + (step - new_step) * mean_q), kind, scratch)
                size = (step / unit) * (step / unit)
                error, promised = mm * size, (mm - m * mean_m - slope * covariance) * size
                better = error < least
                best_step, best_offset = where(better, step, best_step), where(better, offset, best_offset)
                least = where(better, error, least)
                follow = (promised < hoped) | (ints(turn) >= cuts * cuts)
                hope_step, hope_offset = where(follow, new_step, hope_step), where(follow, new_offset, hope_offset)
                hoped = where(follow, promised, hoped)
        store_floats(steps + 4 * at, groups - at, best_step)
        store_floats(offsets + 4 * at, groups - at, best_offset)


@Kernel
def _pack(first: int, last: int, job: Any) -> None:
    groups, group, bits, kind, source, scales, codes = arguments(job, 7)
    for at in range(first * LANES, min(last * LANES, groups)):
        step, offset = float_at(scales + _PAIR_BYTES * at), float_at(scales + _PAIR_BYTES * at + 4)
        for i in range(at * group, (at + 1) * group, LANES):
            code = _nearest_code((read(source, kind, i, LANES) - offset) / step, (1 << bits) - 1)
            lanes.store_codes(codes + (i * bits >> 3), bits, bits_of(code + _WHOLE) & 0xFF)


@Kernel
def _decode(first: int, last: int, job: Any) -> None:
    groups, group, bits, kind, target, scales, codes = arguments(job, 7)
    for at in range(first * LANES, min(last * LANES, groups)):
        step, offset = float_at(scales + _PAIR_BYTES * at), float_at(scales + _PAIR_BYTES * at + 4)
        for i in range(at * group, (at + 1) * group, LANES):
            values = lanes.to_floats(lanes.load_codes(codes + (i * bits >> 3), bits))
            write(target, kind, i, LANES, values * step + offset)
