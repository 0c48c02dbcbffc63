"""The inner loop of GPTQ. The reference is `solvers/feedback.py`.

A work item is 16 rows of the weight, one to a lane. Each step waits for the one before, so four candidates go at once.
A *block* here is (its size, the address of its values, that of its part of the transposed factor, the bytes in a row
of that). Its values are followed by room for the errors of four candidates.
"""

import math
from typing import Any

import torch
from torch import Tensor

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
def _vector(address: int, index: int) -> Floats:
    return floats_at(address + index * VECTOR_BYTES, LANES)


@inlined
def _put(address: int, index: int, x: Floats) -> None:
    store_floats(address + index * VECTOR_BYTES, LANES, x)


@inlined
def _candidate(candidates: int, index: int) -> tuple[Floats, Floats, Floats]:
    step = _vector(candidates, 2 * index)
    return step, 1.0 / step, _vector(candidates, 2 * index + 1)


@inlined
def _nearest(x: Floats, candidate: Any, grid: Any) -> Floats:
    step, inverse, offset = candidate
    return round_to_grid((x - offset) * inverse, grid) * step + offset


@inlined
def _weight(block: Any, i: int) -> Floats:
    return floats(floats(1.0) / float_at(block[2] + i * (block[3] + 4)))


@inlined
def _losses(block: Any, grid: Any, a: Any, b: Any, c: Any, d: Any) -> tuple[Floats, Floats, Floats, Floats]:
    size, values, factor, stride = block
    errors = values + size * VECTOR_BYTES
    loss_a = loss_b = loss_c = loss_d = floats(0.0)
    for i in range(size):
        x_a = x_b = x_c = x_d = _vector(values, i)
        for j in range(i):
            pull = float_at(factor + i * stride + 4 * j)
            x_a, x_b = x_a - _vector(errors, 4 * j) * pull, x_b - _vector(errors, 4 * j + 1) * pull
            x_c, x_d = x_c - _vector(errors, 4 * j + 2) * pull, x_d - _vector(errors, 4 * j + 3) * pull
        weight = _weight(block, i)
        x_a, x_b = (x_a - _nearest(x_a, a, grid)) * weight, (x_b - _nearest(x_b, b, grid)) * weight
        x_c, x_d = (x_c - _nearest(x_c, c, grid)) * weight, (x_d - _nearest(x_d, d, grid)) * weight
        _put(errors, 4 * i, x_a)
        _put(errors, 4 * i + 1, x_b)
        _put(errors, 4 * i + 2, x_c)
        _put(errors, 4 * i + 3, x_d)
        loss_a, loss_b, loss_c, loss_d = loss_a + x_a * x_a, loss_b + x_b * x_b, loss_c + x_c * x_c, loss_d + x_d * x_d
    return loss_a, loss_b, loss_c, loss_d


@inlined
def _best(block: Any, grid: Any, candidates: int, choices: int) -> tuple[Ints, Floats, Floats]:
    """Return the index, step and offset of the candidate of least loss."""
    winner, least, last = ints(0), floats(math.inf), choices - 1
    step, offset = _vector(candidates, 0), _vector(candidates, 1)
    for first in range(0, choices if last else 0, _AT_ONCE):
        a, b = _candidate(candidates, first), _candidate(candidates, min(first + 1, last))
        c, d = _candidate(candidates, min(first + 2, last)), _candidate(candidates, min(first + 3, last))
        losses = _losses(block, grid, a, b, c, d)
        for index in range(first, min(first + _AT_ONCE, choices)):
            wins = losses[index - first] < least
            winner, least = where(wins, index, winner), where(wins, losses[index - first], least)
            step = where(wins, _vector(candidates, 2 * index), step)
            offset = where(wins, _vector(candidates, 2 * index + 1), offset)
    return winner, step, offset


@inlined
def _fed(block: Any, errors: int, i: int) -> Floats:
    """Return value `i` of the block, once it has made up for the errors of those before it."""
    x = _vector(block[1], i)
    for j in range(i):
        x = x - _vector(errors, j) * float_at(block[2] + i * block[3] + 4 * j)
    return x


@inlined
def _round(block: Any, grid: Any, step: Floats, offset: Floats, errors: int) -> Floats:
    """Round the block's values in place, fill `errors`, and return the loss."""
    candidate, loss = (step, 1.0 / step, offset), floats(0.0)
    for i in range(block[0]):
        x = _fed(block, errors, i)
        nearest = _nearest(x, candidate, grid)
        error = (x - nearest) * _weight(block, i)
        _put(block[1], i, nearest)
        _put(errors, i, error)
        loss = loss + error * error
    return loss


@inlined
def _loss_of(block: Any, old: int, stride: int, count: int, errors: int) -> Floats:
    """Return the loss of rounding the block to the values at `old`."""
    loss = floats(0.0)
    for i in range(block[0]):
        error = (_fed(block, errors, i) - floats_at(old + i * stride, count)) * _weight(block, i)
        _put(errors, i, error)
        loss = loss + error * error
    return loss


@inlined
def _feed(block: Any, fed: int, earlier: int) -> None:
    """Take from the block's values what the panel's `earlier` columns feed forward."""
    size, values, factor, stride = block
    pulls = factor - 4 * earlier
    for a in range(0, size, _AT_ONCE):
        b, c, d = min(a + 1, size - 1), min(a + 2, size - 1), min(a + 3, size - 1)
        x_a, x_b, x_c, x_d = _vector(values, a), _vector(values, b), _vector(values, c), _vector(values, d)
        for j in range(earlier):
            error, at = _vector(fed, j), pulls + 4 * j
            x_a, x_b = x_a - error * float_at(at + a * stride), x_b - error * float_at(at + b * stride)
            x_c, x_d = x_c - error * float_at(at + c * stride), x_d - error * float_at(at + d * stride)
        _put(values, a, x_a)
        _put(values, b, x_b)
        _put(values, c, x_c)
        _put(values, d, x_d)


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
            _put(values, i, floats_at(source + i * stride + at, count))
        for index in range(choices):
            _put(candidates, 2 * index, floats_at(steps + index * stride + at, count))
            _put(candidates, 2 * index + 1, floats_at(offsets + index * stride + at, count))
        winner, step, offset = _best(block, grid, candidates, choices)
        _round(block, grid, step, offset, fed)
        store32(best + at, count, winner)
        for i in range(size):
            store_floats(rounded + i * stride + at, count, _vector(values, i))
            store_floats(errors + i * stride + at, count, _vector(fed, i))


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
                _put(values, i, floats_at(panel + here + i * stride, count))
            _feed(block, fed, start)
            low = high = _vector(values, 0)
            for i in range(size):
                x = _vector(values, i)
                low, high = where(x < low, x, low), where(x > high, x, high)
            units = read_units(all_units + scale_at, width // size * stride, count)
            for index in range(choices):
                step, offset = trial(rule, index, low, high, units)
                _put(candidates, 2 * index, step)
                _put(candidates, 2 * index + 1, offset)
            _, step, offset = _best(block, grid, candidates, choices)
            old_loss = _loss_of(block, old + here, stride, count, errors) if old else floats(0.0)
            loss = _round(block, grid, step, offset, errors)
            if old:
                step = where(loss < old_loss, step, 0.0)
                for i in range(size):
                    kept = floats_at(old + here + i * stride, count)
                    _put(values, i, where(loss < old_loss, _vector(values, i), kept))
                    _put(errors, i, _vector(values, i) - kept)
            for i in range(size):
                store_floats(panel + here + i * stride, count, _vector(values, i))
                store_floats(all_fed + here + i * stride, count, _vector(errors, i))
            store_floats(steps + scale_at, count, step)
            store_floats(offsets + scale_at, count, offset)
