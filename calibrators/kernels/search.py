"""Tries given steps and offsets on every block. The reference is `formats/search.py`.

A work item is 16 consecutive blocks, a lane for each, so that no sum crosses lanes.
"""

import math
from typing import Any

import torch
from torch import Tensor

from calibrators.kernels.affine import load_groups
from calibrators.kernels.elements import KINDS, floats_at, round_to_grid, store_floats
from calibrators.kernels.lanes import (
    LANES,
    VECTOR_BYTES,
    Floats,
    float_at,
    floats,
    ints,
    squares_on_stack,
    store32,
    where,
)
from calibrators.kernels.launch import Kernel, arguments, inlined, real
from calibrators.kernels.trials import read_grid
from calibrators.numerics import LEAST_SPREAD, Grid

SIZES = range(LANES, 8 * LANES + 1, LANES)  # of the blocks that fit on the stack


def by_lane(energy: Tensor, size: int) -> Tensor:
    """Lay `[in]` out as `[size, blocks + 16]`: a column for each block, and then the first 16 blocks again."""
    blocks = energy.float().view(-1, size)
    return blocks[torch.arange(len(blocks) + LANES) % len(blocks)].T.contiguous()


def best(
    weight: Tensor, energy: Tensor, steps: Tensor, offsets: Tensor | None, grid: Grid, refits: int, stress: float
) -> tuple[Tensor, Tensor, Tensor]:
    choices, rows, across = steps.shape
    blocks, size = rows * across, weight.shape[1] // across
    winners, fitted = steps.new_empty((rows, across), dtype=torch.int32), steps.new_empty(2, rows, across)
    source = weight.contiguous(), KINDS[weight.dtype], by_lane(energy, size)
    tried = choices, steps.contiguous(), 0 if offsets is None else offsets.contiguous()
    results = winners, fitted[0], fitted[1]
    sizes, options = (blocks, across, size), (*grid, refits, stress)
    _best(-(-blocks // LANES), LANES * size * choices, *sizes, *source, *tried, *options, *results)
    return winners.long(), fitted[0], fitted[1]


def nearest(tiles: Tensor, steps: Tensor, offsets: Tensor | None, grid: Grid) -> Tensor:
    result, size = tiles.new_empty(tiles.shape), tiles.shape[-1]
    given = tiles.contiguous(), steps.contiguous(), 0 if offsets is None else offsets.contiguous()
    _nearest(steps.numel(), size, *grid, size, *given, result)
    return result


@inlined
def _error(columns: int, importances: int, size: int, grid: Any, inverse: Floats, offset: Floats) -> Floats:
    total = floats(0.0)
    for i in range(size):
        scaled = (floats_at(columns + i * VECTOR_BYTES, LANES) - offset) * inverse
        miss = scaled - round_to_grid(scaled, grid)
        total = total + floats_at(importances + i * VECTOR_BYTES, LANES) * miss * miss
    return total


@inlined
def _sums(columns: int, importances: int, size: int, grid: Any, inverse: Floats, offset: Floats) -> tuple[Floats, ...]:
    n = q = qq = m = mq = mm = floats(0.0)
    for i in range(size):
        scaled = (floats_at(columns + i * VECTOR_BYTES, LANES) - offset) * inverse
        code, importance = round_to_grid(scaled, grid), floats_at(importances + i * VECTOR_BYTES, LANES)
        miss = scaled - code
        of_code, of_miss = importance * code, importance * miss
        n, q, qq = n + importance, q + of_code, qq + of_code * code
        m, mq, mm = m + of_miss, mq + of_miss * code, mm + of_miss * miss
    return n, q, qq, m, mq, mm


@Kernel
def _best(first: int, last: int, job: Any) -> None:
    words = arguments(job, 18)
    blocks, across, size, source, kind, energies, choices, steps, offsets = words[:9]
    mantissa, normal, low, high, refits, stress, winners, best_steps, best_offsets = words[9:]
    grid, columns = (mantissa, real(normal), real(low), real(high)), squares_on_stack(8)
    importances = squares_on_stack(8)
    for at in range(first * LANES, last * LANES, LANES):
        count = blocks - at
        load_groups(source, kind, at, count, size, columns)
        unit = best_step = floats_at(steps + 4 * at, count)
        best_offset = floats_at(offsets + 4 * at, count) if offsets else floats(0.0)
        for i in range(size):
            x = floats_at(columns + i * VECTOR_BYTES, LANES) / unit
            energy = floats_at(energies + 4 * (at % across + i * (across + LANES)), LANES)
            store_floats(importances + i * VECTOR_BYTES, LANES, energy + x * x * real(stress) if stress else energy)
        winner, least = ints(0), floats(math.inf)
        for choice in range(choices):
            step = floats_at(steps + 4 * (choice * blocks + at), count)
            offset = floats_at(offsets + 4 * (choice * blocks + at), count) if offsets else floats(0.0)
            ratio = step / unit
            if refits:
                n, q, qq, m, mq, mm = _sums(columns, importances, size, grid, 1.0 / step, offset)
                mean_q, mean_m = (q / n, m / n) if refits == 2 else (floats(0.0), floats(0.0))
                covariance, spread = mq - m * mean_q, qq - q * mean_q
                slope = where(spread > n * LEAST_SPREAD, covariance / spread, 0.0)
                error = mm - m * mean_m - slope * covariance
                step, offset = step + step * slope, offset + step * (mean_m - slope * mean_q)
            else:
                error = _error(columns, importances, size, grid, 1.0 / step, offset)
            error = error * (ratio * ratio)
            wins = error < least
            winner, least = where(wins, choice, winner), where(wins, error, least)
            best_step, best_offset = where(wins, step, best_step), where(wins, offset, best_offset)
        store32(winners + 4 * at, count, winner)
        store_floats(best_steps + 4 * at, count, best_step)
        store_floats(best_offsets + 4 * at, count, best_offset)


@Kernel
def _nearest(first: int, last: int, job: Any) -> None:
    """Round under given scales. Here a work item is one block."""
    words = arguments(job, 9)
    grid, (size, source, steps, offsets, target) = read_grid(words), words[4:]
    for block in range(first, last):
        step, end = float_at(steps + 4 * block), (block + 1) * size
        offset = floats(float_at(offsets + 4 * block)) if offsets else floats(0.0)
        for i in range(block * size, end, LANES):
            rounded = round_to_grid((floats_at(source + 4 * i, end - i) - offset) / step, grid) * step
            store_floats(target + 4 * i, end - i, rounded + offset if offsets else rounded)
