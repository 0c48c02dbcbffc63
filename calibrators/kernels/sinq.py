"""Kernels for SINQ. The references are `solvers/sinq.py` and `formats/sinq.py`.

Rounding and decoding give their references' values. Balancing and the kurtosis add up in another order, and so differ
from theirs by float rounding. Weights are contiguous float32 `[out, in]`, and a group is a whole number of vectors.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from calibrators.kernels import elements, lanes
from calibrators.kernels.elements import KINDS, ROUNDER, at_least, at_most, floats_at, store_floats, write
from calibrators.kernels.lanes import LANES, VECTOR_BYTES, Floats, bits_of, float_at, floats, from_bits, load32, where
from calibrators.kernels.launch import Kernel, arguments, inlined, real


def central_moments(weight: Tensor) -> tuple[float, float]:
    """Return the second and the fourth central moment of the whole matrix."""
    height, width = weight.shape
    sums = weight.new_empty(height, 2)
    _power_sums(height, width, weight, width, float(weight.numpy().mean()), sums)
    second, fourth = sums.numpy().sum(0, dtype=np.float64) / weight.numel()
    return second, fourth


def balance(weight: Tensor, band: int, group: int, passes: int, limits: tuple[float, ...]) -> tuple[Tensor, Tensor]:
    """Return the factors of the groups, `[out, groups across]`, and those of the columns, `[bands, in]`."""
    height, width = weight.shape
    rows, columns = weight.new_ones(height, width // group), weight.new_ones(height // band, width)
    _balance(columns.numel() // group, band * group, weight, width, band, group, passes, rows, columns, *limits)
    return rows, columns


def round_groups(
    weight: Tensor, rows: Tensor, columns: Tensor, top: int, reach: int, narrowest: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the codes, and each group's scale and zero."""
    height, width = weight.shape
    results = weight.new_empty(weight.shape, dtype=torch.uint8), rows.new_empty(rows.shape), rows.new_empty(rows.shape)
    sources = weight.contiguous(), rows.contiguous(), columns.contiguous()
    geometry = width, height // len(columns), width // rows.shape[1]
    _round_groups(height, width, *sources, *geometry, top, reach, narrowest, *results)
    return results


def decode(
    words: Tensor, bits: int, count: int, scales: Tensor, zeros: Tensor, columns: Tensor, weight: Tensor
) -> None:
    """Fill `weight` from words of `count` codes."""
    height, width = weight.shape
    packing = words.contiguous(), words.itemsize, len(words), words.shape[1], bits, count
    target = weight, KINDS[weight.dtype], width, height // len(columns)
    _decode(height, width, *packing, scales, zeros, columns.contiguous(), *target)


@inlined
def _get(address: int) -> Floats:
    return floats_at(address, LANES)


@inlined
def _put(address: int, x: Floats) -> None:
    store_floats(address, LANES, x)


@inlined
def _highest(x: Floats) -> Floats:
    """Put the largest lane's value in every lane."""
    size = bits_of(x) & elements.MAGNITUDE
    rank = lanes.largest_lane(where(x < 0.0, 0 - size, size))
    return from_bits(rank if rank >= 0 else -rank | elements.SIGN)


@Kernel
def _power_sums(first: int, last: int, job: Any) -> None:
    source, width, mean, target = arguments(job, 4)
    for row in range(first, last):
        second, fourth = floats(0.0), floats(0.0)
        for i in range(row * width, (row + 1) * width, LANES):
            x = _get(source + 4 * i) - real(mean)
            square = x * x
            second, fourth = second + square, fourth + square * square
        store_floats(target + 8 * row, 1, lanes.sum_of_lanes(second))
        store_floats(target + 8 * row + 4, 1, lanes.sum_of_lanes(fourth))


@inlined
def _gather(corner: int, width: int, band: int, group: int, tile: int) -> None:
    """Copy a tile so that a vector holds one column of 16 rows. Rows past the end are zero."""
    for top in range(0, band, LANES):
        for left in range(0, group, LANES):
            for i in range(LANES):
                x = _get(corner + 4 * ((top + i) * width + left)) if top + i < band else floats(0.0)
                _put(tile + i * VECTOR_BYTES, x)
            lanes.transpose(tile)
            tile += LANES * VECTOR_BYTES


@inlined
def _variances(tile: int, band: int, group: int, inverses: int, sums: int, target: int) -> None:
    """Compute each column's variance, then each row's, before its own factor. `sums` holds two vectors a column."""
    for i in range(2 * group):
        _put(sums + i * VECTOR_BYTES, floats(0.0))
    for top in range(group, group + band, LANES):
        of_rows, total, squares = _get(inverses + 4 * top), floats(0.0), floats(0.0)
        for column in range(group):
            x, column_sums = _get(tile), sums + 2 * column * VECTOR_BYTES
            along, down = x * float_at(inverses + 4 * column), x * of_rows
            total, squares = total + along, squares + along * along
            _put(column_sums, _get(column_sums) + down)
            _put(column_sums + VECTOR_BYTES, _get(column_sums + VECTOR_BYTES) + down * down)
            tile += VECTOR_BYTES
        _put(target + 4 * top, at_least(squares - total * total / group, 0.0) / (group - 1))
    for column in range(group):
        column_sums = sums + 2 * column * VECTOR_BYTES
        total = floats(lanes.sum_of_lanes(_get(column_sums)))
        squares = floats(lanes.sum_of_lanes(_get(column_sums + VECTOR_BYTES)))
        store_floats(target + 4 * column, 1, at_least(squares - total * total / band, 0.0) / (band - 1))


@Kernel
def _balance(first: int, last: int, job: Any) -> None:
    """Balance one tile for each work item. Its column factors and row factors lie end to end in one array."""
    source, width, band, group, passes, rows, columns, a, b, c, d, e, f, margin, tiniest = arguments(job, 15)
    min_std, max_std, min_step, max_step, min_factor, max_factor = real(a), real(b), real(c), real(d), real(e), real(f)
    across, count, padded = width // group, group + band, group + -(-band // LANES) * LANES
    workspace = np.empty(4 * padded + LANES + (2 * LANES + padded - group) * group, np.float32)
    factors, inverses = workspace[:padded], workspace[padded : 2 * padded]
    spreads, best = workspace[2 * padded : 3 * padded], workspace[3 * padded : 4 * padded]
    start = np.int64(workspace.ctypes.data)
    sums = (start + 16 * padded + VECTOR_BYTES) & -VECTOR_BYTES
    tile = sums + 2 * group * VECTOR_BYTES
    for item in range(first, last):
        top, left = item // across * band, item % across
        _gather(source + 4 * (top * width + left * group), width, band, group, tile)
        for i in range(padded):
            factors[i] = inverses[i] = best[i] = 1
        goal, least = np.float32(0), np.float32(math.inf)
        for step in range(passes):
            _variances(tile, band, group, start + 4 * padded, sums, start + 8 * padded)
            for i in range(count):
                spreads[i] = np.sqrt(spreads[i]) * inverses[i]
            low = high = spreads[0]
            for i in range(count):
                low, high = min(low, spreads[i]), max(high, spreads[i])
            imbalance = high / max(low, real(tiniest))
            if not imbalance <= least:
                break
            least = imbalance
            if step == 0:
                goal = min(max(low, min_std), max_std) + real(margin)
            for i in range(count):
                best[i] = factors[i]
                change = min(max(min(max(spreads[i], min_std), max_std) / goal, min_step), max_step)
                factors[i] = min(max(factors[i] * change, min_factor), max_factor)
                inverses[i] = np.float32(1) / factors[i]
        for i in range(group):
            store_floats(columns + 4 * (item * group + i), 1, best[i])
        for i in range(band):
            store_floats(rows + 4 * ((top + i) * across + left), 1, best[group + i])


@Kernel
def _round_groups(first: int, last: int, job: Any) -> None:
    source, rows, columns, width, band, group, top, reach, narrowest, codes, scales, zeros = arguments(job, 12)
    for row in range(first, last):
        values, divisors = source + 4 * row * width, columns + 4 * (row // band) * width
        for left in range(0, width, group):
            group_at = 4 * ((row * width + left) // group)
            factor, low, high = float_at(rows + group_at), floats(math.inf), floats(-math.inf)
            for i in range(left, left + group, LANES):
                x = _get(values + 4 * i) / _get(divisors + 4 * i) / factor
                low, high = where(x < low, x, low), where(x > high, x, high)
            low, high = 0.0 - _highest(0.0 - low), _highest(high)
            position = low / (at_least(high - low, real(narrowest)) / top)
            low, high = where(position > reach, 0.0, low), where(position < -top - reach, 0.0, high)
            step = at_least(high - low, real(narrowest)) / top
            zero = ROUNDER - (low / step + ROUNDER)
            store_floats(scales + group_at, 1, step * factor)
            store_floats(zeros + group_at, 1, zero)
            for i in range(left, left + group, LANES):
                x = _get(values + 4 * i) / _get(divisors + 4 * i) / factor / step + zero
                lanes.store8(codes + row * width + i, LANES, bits_of(at_most(at_least(x, 0.0), top) + ROUNDER))


@Kernel
def _decode(first: int, last: int, job: Any) -> None:
    words, size, slab, group, bits, count, scales, zeros, columns, target, kind, width, band = arguments(job, 13)
    for row in range(first, last):
        factors, index = columns + 4 * (row // band) * width, row * width // group
        shift, place = bits * (count - 1 - index // slab), index % slab
        for left in range(0, width, group):
            scale, zero = float_at(scales + 4 * index), float_at(zeros + 4 * index)
            for i in range(0, group, LANES):
                address = words + size * (place * group + i)
                packed = lanes.load8(address, LANES) if size == 1 else load32(address, LANES)
                x = (lanes.to_floats((packed >> shift) & ((1 << bits) - 1)) - zero) * scale
                write(target, kind, row * width + left + i, LANES, x * _get(factors + 4 * (left + i)))
            index, place = index + 1, place + 1
            if place == slab:
                shift, place = shift - bits, 0
