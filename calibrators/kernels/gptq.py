"""The inner loop of GPTQ. The reference is `solvers/feedback.py`.

A work item is 16 rows of the weight, one to a lane. Each step waits for the one before, so two candidates go at once.
"""

import math
from typing import Any

import torch
from torch import Tensor

from calibrators.kernels.elements import floats_at, round_to_grid, store_floats
from calibrators.kernels.lanes import LANES, VECTOR_BYTES, Floats, float_at, floats, ints, store32, where
from calibrators.kernels.launch import Kernel, arguments, inlined, real
from calibrators.numerics import Grid


def round_block(
    block: Tensor, factor: Tensor, steps: Tensor, offsets: Tensor, grid: Grid
) -> tuple[Tensor, Tensor, Tensor]:
    size, rows = block.shape
    items = -(-rows // LANES)
    best = block.new_empty(rows, dtype=torch.int32)
    rounded, errors = block.new_empty(2, size, rows)
    scratch = block.new_empty(items, 2, size, LANES)
    tensors = (tensor.contiguous() for tensor in (block, factor.T, steps, offsets))
    _round_block(
        items, LANES * size * len(steps), size, rows, len(steps), *grid, *tensors, scratch, best, rounded, errors
    )
    return best.long(), rounded, errors


@inlined
def _nearest(x: Floats, step: Floats, inverse: Floats, offset: Floats, grid: Any) -> Floats:
    return round_to_grid((x - offset) * inverse, grid) * step + offset


@inlined
def _two_losses(shape: Any, grid: Any, block: int, factor: int, a: Any, b: Any, scratch: int) -> tuple[Floats, Floats]:
    """Return the losses of candidates `a` and `b`, each (step, offset), and leave their errors in `scratch`."""
    size, rows, count = shape
    other = scratch + size * VECTOR_BYTES
    inverse_a, inverse_b = 1.0 / a[0], 1.0 / b[0]
    loss_a = loss_b = floats(0.0)
    for i in range(size):
        x_a = x_b = floats_at(block + 4 * i * rows, count)
        for j in range(i):
            pull = float_at(factor + 4 * (i * size + j))
            x_a = x_a - floats_at(scratch + j * VECTOR_BYTES, LANES) * pull
            x_b = x_b - floats_at(other + j * VECTOR_BYTES, LANES) * pull
        weight = 1.0 / floats(float_at(factor + 4 * (i * size + i)))
        error_a = (x_a - _nearest(x_a, a[0], inverse_a, a[1], grid)) * weight
        error_b = (x_b - _nearest(x_b, b[0], inverse_b, b[1], grid)) * weight
        store_floats(scratch + i * VECTOR_BYTES, LANES, error_a)
        store_floats(other + i * VECTOR_BYTES, LANES, error_b)
        loss_a, loss_b = loss_a + error_a * error_a, loss_b + error_b * error_b
    return loss_a, loss_b


@Kernel
def _round_block(first: int, last: int, job: Any) -> None:
    words = arguments(job, 15)
    size, rows, choices, mantissa, normal, low, high = words[:7]
    block, factor, steps, offsets, workspace, best, rounded, errors = words[7:]
    grid = (mantissa, real(normal), real(low), real(high))
    for item in range(first, last):
        at, count, scratch = item * VECTOR_BYTES, rows - item * LANES, workspace + 2 * item * size * VECTOR_BYTES
        shape = (size, rows, count)
        winner, least = ints(0), floats(math.inf)
        step, offset = floats_at(steps + at, count), floats_at(offsets + at, count)
        for index_a in range(0, choices, 2):
            index_b = min(index_a + 1, choices - 1)
            a = (floats_at(steps + 4 * index_a * rows + at, count), floats_at(offsets + 4 * index_a * rows + at, count))
            b = (floats_at(steps + 4 * index_b * rows + at, count), floats_at(offsets + 4 * index_b * rows + at, count))
            loss_a, loss_b = _two_losses(shape, grid, block + at, factor, a, b, scratch)
            for index, candidate, loss in ((index_a, a, loss_a), (index_b, b, loss_b)):
                wins = loss < least
                winner, least = where(wins, index, winner), where(wins, loss, least)
                step, offset = where(wins, candidate[0], step), where(wins, candidate[1], offset)
        store32(best + at, count, winner)

        inverse = 1.0 / step
        for i in range(size):
            x = floats_at(block + 4 * i * rows + at, count)
            for j in range(i):
                x = x - floats_at(scratch + j * VECTOR_BYTES, LANES) * float_at(factor + 4 * (i * size + j))
            nearest = _nearest(x, step, inverse, offset, grid)
            error = (x - nearest) * (1.0 / floats(float_at(factor + 4 * (i * size + i))))
            store_floats(scratch + i * VECTOR_BYTES, LANES, error)
            store_floats(errors + 4 * i * rows + at, count, error)
            store_floats(rounded + 4 * i * rows + at, count, nearest)
