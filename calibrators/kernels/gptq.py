"""The inner loop of GPTQ. The reference is `solvers/feedback.py`.

A work item is 16 rows of the weight, one to a lane. Each step waits for the one before, so four candidates go at once.
A block's values are followed by room for the errors of four candidates.
"""

import math
from typing import Any

import torch
from torch import Tensor

from calibrators.kernels.blocks import fed_value, feed, keep_if_better, loss_of, put, store_block, vector_at, weight_of
from calibrators.kernels.elements import floats_at, round_to_grid, store_floats
from calibrators.kernels.lanes import LANES, VECTOR_BYTES, Floats, Ints, float_at, floats, ints, store32, where
from calibrators.kernels.launch import Kernel, arguments, inlined
from calibrators.kernels.rule import Rule
from calibrators.kernels.trials import read_grid, read_rule, read_units, rule_arguments, trial
from calibrators.numerics import Grid

_AT_ONCE = 4
_PAIR_BYTES = 2 * VECTOR_BYTES  # a candidate's step and offset


def round_block(
    block: Tensor, factor: Tensor, steps: Tensor, offsets: Tensor, grid: Grid
) -> tuple[Tensor, Tensor, Tensor]:
    size, rows = block.shape
    best, (rounded, errors) = block.new_empty(rows, dtype=torch.int32), block.new_empty(2, size, rows)
    tensors = (tensor.contiguous() for tensor in (block, factor.T, steps, offsets))
    scratch = _scratch(block, size, len(steps))
    sizes = size, rows, len(steps), scratch.stride(0) * 4
    _round_block(len(scratch), LANES * size * len(steps), *grid, *sizes, *tensors, scratch, best, rounded, errors)
    return best.long(), rounded, errors


def round_panel(
    panel: Tensor, factor: Tensor, units: Tensor, old: Tensor | None, rule: Rule, codes: Grid, size: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Round a contiguous panel in place."""
    (width, rows), choices = panel.shape, len(rule.trials)
    fed, chosen = torch.empty_like(panel), panel.new_empty((2, width // size, rows))
    scratch = _scratch(panel, size, choices)
    sizes = width, size, rows, scratch.stride(0) * 4
    tensors = panel, factor.T.contiguous(), units.contiguous(), 0 if old is None else old.contiguous(), scratch
    given = *rule_arguments(rule, codes, panel), *sizes, *tensors, fed, chosen[0], chosen[1]
    _round_panel(len(scratch), LANES * width * choices, *given)
    return panel, fed, chosen


def _scratch(columns: Tensor, size: int, choices: int) -> Tensor:
    """Make room for a block, the candidates and what the columns feed forward. A run of items uses its first's room."""
    return columns.new_empty((-(-columns.shape[1] // LANES), (1 + _AT_ONCE) * size + 2 * choices + len(columns), LANES))


@inlined
def _candidate(candidates: int, index: int) -> tuple[Floats, Floats, Floats]:
    step = vector_at(candidates, 2 * index)
    return step, 1.0 / step, vector_at(candidates, 2 * index + 1)


@inlined
def _nearest(x: Floats, candidate: Any, grid: Any) -> Floats:
    step, inverse, offset = candidate
    return round_to_grid((x - offset) * inverse, grid) * step + offset


@inlined
def _losses(block: Any, grid: Any, a: Any, b: Any, c: Any, d: Any) -> tuple[Floats, Floats, Floats, Floats]:
    size, values, factor, stride = block
    errors = values + size * VECTOR_BYTES
    loss_a = loss_b = loss_c = loss_d = floats(0.0)
    for i in range(size):
        x_a = x_b = x_c = x_d = vector_at(values, i)
        for j in range(i):
            pull = float_at(factor + i * stride + 4 * j)
            x_a, x_b = x_a - vector_at(errors, 4 * j) * pull, x_b - vector_at(errors, 4 * j + 1) * pull
            x_c, x_d = x_c - vector_at(errors, 4 * j + 2) * pull, x_d - vector_at(errors, 4 * j + 3) * pull
        weight = weight_of(block, i)
        x_a, x_b = (x_a - _nearest(x_a, a, grid)) * weight, (x_b - _nearest(x_b, b, grid)) * weight
        x_c, x_d = (x_c - _nearest(x_c, c, grid)) * weight, (x_d - _nearest(x_d, d, grid)) * weight
        put(errors, 4 * i, x_a)
        put(errors, 4 * i + 1, x_b)
        put(errors, 4 * i + 2, x_c)
        put(errors, 4 * i + 3, x_d)
        loss_a, loss_b, loss_c, loss_d = loss_a + x_a * x_a, loss_b + x_b * x_b, loss_c + x_c * x_c, loss_d + x_d * x_d
    return loss_a, loss_b, loss_c, loss_d


@inlined
def _best(block: Any, grid: Any, candidates: int, choices: int) -> tuple[Ints, Floats, Floats]:
    """Return the index, step and offset of the candidate of least loss."""
    winner, least, last = ints(0), floats(math.inf), choices - 1
    step, offset = vector_at(candidates, 0), vector_at(candidates, 1)
    for first in range(0, choices if last else 0, _AT_ONCE):
        a, b = _candidate(candidates, first), _candidate(candidates, min(first + 1, last))
        c, d = _candidate(candidates, min(first + 2, last)), _candidate(candidates, min(first + 3, last))
        losses = _losses(block, grid, a, b, c, d)
        for index in range(first, min(first + _AT_ONCE, choices)):
            wins = losses[index - first] < least
            winner, least = where(wins, index, winner), where(wins, losses[index - first], least)
            step = where(wins, vector_at(candidates, 2 * index), step)
            offset = where(wins, vector_at(candidates, 2 * index + 1), offset)
    return winner, step, offset


@inlined
def _round(block: Any, grid: Any, step: Floats, offset: Floats, errors: int) -> Floats:
    """Round the block's values in place, fill `errors`, and return the loss."""
    candidate, loss = (step, 1.0 / step, offset), floats(0.0)
    for i in range(block[0]):
        x = fed_value(block, errors, i)
        nearest = _nearest(x, candidate, grid)
        error = (x - nearest) * weight_of(block, i)
        put(block[1], i, nearest)
        put(errors, i, error)
        loss = loss + error * error
    return loss


@Kernel
def _round_block(first: int, last: int, job: Any) -> None:
    words = arguments(job, 16)
    grid, (size, rows, choices, room, source, factor, steps, offsets) = read_grid(words), words[4:12]
    scratch, best, rounded, errors = words[12:]
    values, stride = scratch + first * room, 4 * rows
    candidates = values + (1 + _AT_ONCE) * size * VECTOR_BYTES
    block, fed = (size, values, factor, 4 * size), candidates + choices * _PAIR_BYTES
    for item in range(first, last):
        at, count = item * VECTOR_BYTES, rows - item * LANES
        for i in range(size):
            put(values, i, floats_at(source + i * stride + at, count))
        for index in range(choices):
            put(candidates, 2 * index, floats_at(steps + index * stride + at, count))
            put(candidates, 2 * index + 1, floats_at(offsets + index * stride + at, count))
        winner, step, offset = _best(block, grid, candidates, choices)
        _round(block, grid, step, offset, fed)
        store32(best + at, count, winner)
        for i in range(size):
            store_floats(rounded + i * stride + at, count, vector_at(values, i))
            store_floats(errors + i * stride + at, count, vector_at(fed, i))


@Kernel
def _round_panel(first: int, last: int, job: Any) -> None:
    words = arguments(job, 27)
    rule, (width, size, rows, room) = read_rule(words), words[15:19]
    panel, factor, all_units, old, scratch, all_fed, steps, offsets = words[19:]
    choices, grid, values, stride = rule[0], rule[3], scratch + first * room, 4 * rows
    candidates = values + (1 + _AT_ONCE) * size * VECTOR_BYTES
    fed = candidates + choices * _PAIR_BYTES
    for item in range(first, last):
        at, count = item * VECTOR_BYTES, rows - item * LANES
        for start in range(0, width, size):
            block, errors = (size, values, factor + 4 * start * (width + 1), 4 * width), fed + start * VECTOR_BYTES
            here, scale_at = start * stride + at, start // size * stride + at
            for i in range(size):
                put(values, i, floats_at(panel + here + i * stride, count))
            feed(block, fed, start)
            low = high = vector_at(values, 0)
            for i in range(size):
                x = vector_at(values, i)
                low, high = where(x < low, x, low), where(x > high, x, high)
            units = read_units(all_units + scale_at, width // size * stride, count)
            for index in range(choices):
                step, offset = trial(rule, index, low, high, units)
                put(candidates, 2 * index, step)
                put(candidates, 2 * index + 1, offset)
            _, step, offset = _best(block, grid, candidates, choices)
            old_loss = loss_of(block, old + here, stride, count, errors) if old else floats(0.0)
            loss = _round(block, grid, step, offset, errors)
            if old:
                step = keep_if_better(block, old + here, stride, count, errors, loss < old_loss, step)
            store_block(block, errors, panel + here, all_fed + here, stride, count)
            store_floats(steps + scale_at, count, step)
            store_floats(offsets + scale_at, count, offset)
