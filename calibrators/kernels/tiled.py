"""Kernels for any scheme with 4- or 8-bit codes and a float32 step a tile. The reference is `formats/weights.py`.

A work item is one row. `tile` is the (rows, columns) that share a step; edge tiles may be ragged.
"""

import math
from typing import Any

import torch
from torch import Tensor

from calibrators.kernels import elements, lanes
from calibrators.kernels.elements import KINDS, ROUNDER, at_least, at_most, larger, read, size_of, store_floats, write
from calibrators.kernels.lanes import LANES, Floats, Ints, bits_of, float_at, floats, from_bits, ints, to_floats, where
from calibrators.kernels.launch import Kernel, arguments, inlined, real
from calibrators.numerics import Grid

_E4M3, _E2M1, _INT8, _INT4 = range(4)
GRIDS: dict[Grid, int] = {
    (3, 2.0**-6, -448.0, 448.0): _E4M3,
    (1, 1.0, -6.0, 6.0): _E2M1,
    (8, 256.0, -128.0, 127.0): _INT8,
    (8, 256.0, -8.0, 7.0): _INT4,
}

# Where an activation's step comes from: the given scale, its group's peak, or the power of two above that.
STATIC, PEAK, POWER_OF_TWO = range(3)


def peaks(x: Tensor, columns: int) -> Tensor:
    """Return the largest magnitude in each run of a row, float32 `[rows, ceil(in / columns)]`. NaN wins."""
    result = x.new_empty((len(x), -(-x.shape[1] // columns)), dtype=torch.float32)
    _over_rows(_peaks, x.contiguous(), columns, result)
    return result


def pack(weight: Tensor, steps: Tensor, tile: tuple[int, int], grid: Grid, codes: Tensor) -> None:
    """Round `weight` under its tiles' steps, and fill `codes`."""
    _over_rows(_pack, weight.contiguous(), steps.contiguous(), *tile, GRIDS[grid], codes)


def decode(codes: Tensor, steps: Tensor, tile: tuple[int, int], grid: Grid, weight: Tensor) -> None:
    """Fill `weight`, `[out, in]`."""
    _over_rows(_decode, weight, steps.contiguous(), *tile, GRIDS[grid], codes.contiguous())


def errors(weight: Tensor, steps: Tensor, tile: tuple[int, int], grid: Grid) -> Tensor:
    """Return the squared rounding error, in steps, of each row of each tile: float32 `[out, tiles across]`."""
    result = weight.new_empty((len(weight), steps.shape[1]), dtype=torch.float32)
    _over_rows(_errors, weight.contiguous(), steps.contiguous(), *tile, GRIDS[grid], result)
    return result


def simulate(x: Tensor, grid: Grid, group: int, rule: int, scale: float = 0.0) -> Tensor:
    """Quantize `[tokens, in]` activations and decode them. Under `PEAK`, `scale` is the smallest peak allowed."""
    result = x.new_empty(x.shape)
    _over_rows(_simulate, x.contiguous(), *grid[:2], grid[3], group, rule, scale, result)
    return result


def _over_rows(kernel: Kernel, matrix: Tensor, *rest: Tensor | int | float) -> None:
    rows, width = matrix.shape
    kernel(rows, width, matrix, KINDS[matrix.dtype], width, *rest)


@inlined
def _peak(source: int, kind: int, start: int, stop: int) -> Floats:
    # Magnitudes order as their bits do, with NaN above infinity.
    peak = ints(0)
    for i in range(start, stop, LANES):
        peak = larger(peak, bits_of(read(source, kind, i, stop - i)) & elements.MAGNITUDE)
    return from_bits(lanes.largest_lane(peak))


@inlined
def _encode_integer(x: Floats, bias: int) -> Ints:
    return bits_of(at_most(at_least(x, 0.0 - bias), bias - 1.0) + ROUNDER) - bits_of(ROUNDER) + bias


@Kernel
def _peaks(first: int, last: int, job: Any) -> None:
    source, kind, width, columns, target = arguments(job, 5)
    target += 4 * first * -(-width // columns)
    for row in range(first, last):
        end = (row + 1) * width
        for start in range(row * width, end, columns):
            store_floats(target, 1, _peak(source, kind, start, min(start + columns, end)))
            target += 4


@Kernel
def _pack(first: int, last: int, job: Any) -> None:
    source, kind, width, steps, tile_rows, columns, grid, codes = arguments(job, 8)
    for row in range(first, last):
        end, step = (row + 1) * width, steps + 4 * (row // tile_rows) * -(-width // columns)
        for start in range(row * width, end, columns):
            stop = min(start + columns, end)
            for i in range(start, stop, LANES):
                x = read(source, kind, i, stop - i) / float_at(step)
                if grid == _E4M3:
                    lanes.store8(codes + i, stop - i, elements.encode_e4m3(x))
                elif grid == _INT8:
                    lanes.store8(codes + i, stop - i, _encode_integer(x, 128))
                else:
                    nibbles = elements.encode_e2m1(x) if grid == _E2M1 else _encode_integer(x, 8)
                    lanes.store4(codes + (i >> 1), stop - i, nibbles)
            step += 4


@Kernel
def _decode(first: int, last: int, job: Any) -> None:
    target, kind, width, steps, tile_rows, columns, grid, codes = arguments(job, 8)
    for row in range(first, last):
        end, step = (row + 1) * width, steps + 4 * (row // tile_rows) * -(-width // columns)
        for start in range(row * width, end, columns):
            stop = min(start + columns, end)
            for i in range(start, stop, LANES):
                if grid == _E4M3:
                    values = elements.decode_e4m3(lanes.load8(codes + i, stop - i))
                elif grid == _INT8:
                    values = to_floats(lanes.load8(codes + i, stop - i) - 128)
                else:
                    nibbles = lanes.load4(codes + (i >> 1), stop - i)
                    values = elements.decode_e2m1(nibbles) if grid == _E2M1 else to_floats(nibbles - 8)
                write(target, kind, i, stop - i, values * float_at(step))
            step += 4


@Kernel
def _errors(first: int, last: int, job: Any) -> None:
    source, kind, width, steps, tile_rows, columns, grid, target = arguments(job, 8)
    target += 4 * first * -(-width // columns)
    bias = 128 if grid == _INT8 else 8
    for row in range(first, last):
        end, step = (row + 1) * width, steps + 4 * (row // tile_rows) * -(-width // columns)
        for start in range(row * width, end, columns):
            stop, total = min(start + columns, end), floats(0.0)
            for i in range(start, stop, LANES):
                x = read(source, kind, i, stop - i) / float_at(step)
                if grid == _E4M3:
                    miss = size_of(x) - elements.round_size(size_of(x), elements.E4M3)
                elif grid == _E2M1:
                    miss = size_of(x) - elements.round_size(size_of(x), elements.E2M1)
                else:
                    miss = x - to_floats(_encode_integer(x, bias) - bias)
                total = total + miss * miss
            store_floats(target, 1, lanes.sum_of_lanes(total))
            step, target = step + 4, target + 4


@Kernel
def _simulate(first: int, last: int, job: Any) -> None:
    source, kind, width, mantissa, normal, largest, group, rule, scale_word, target = arguments(job, 10)
    form = mantissa, real(normal), real(largest)
    for row in range(first, last):
        end = (row + 1) * width
        for start in range(row * width, end, group):
            stop = min(start + group, end)
            step = floats(real(scale_word))
            if rule != STATIC:
                step = at_least(_peak(source, kind, start, stop), real(scale_word)) / form[2]
            if rule == POWER_OF_TWO:
                bits = bits_of(step)
                power = where(bits <= 1 << 22, 1 << 22, (((bits - 1) >> 23) + 1) << 23)
                step = where(step < math.inf, from_bits(power), math.inf)
            for i in range(start, stop, LANES):
                rounded = elements.round_signed(read(source, kind, i, stop - i) / step, form)
                write(target, kind, i, stop - i, rounded * step)
