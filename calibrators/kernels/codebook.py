"""Rounds to llama.cpp's codebooks. The reference is `formats/ggml/codebook_search.py`, whose sums run in another order.

A work item is 16 rows of the weight, one to a lane. Each lane loads the 16 entries near its own cell, and
one transposition then gives every lane its next entry. A *book* is (the signs, the vector's length, the number of
levels, their address, that of the near entries). A *metric* is (the addresses of the mixing
matrices and of the flips' costs, from the block's first column on).
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from calibrators.kernels.blocks import feed, keep_if_better, loss_of, put, store_block, vector_at
from calibrators.kernels.elements import KINDS, SIGN, at_most, floats_at, read, size_of, store_floats
from calibrators.kernels.lanes import (
    LANES,
    VECTOR_BYTES,
    Floats,
    Ints,
    any_lane,
    bits_of,
    float_at,
    floats,
    from_bits,
    int_at,
    ints,
    load32,
    look_up,
    square_roots,
    squares_on_stack,
    store32,
    to_floats,
    to_ints,
    transpose,
    where,
)
from calibrators.kernels.launch import Kernel, arguments, inlined
from calibrators.kernels.rule import SHIFT, Book, Metric, Signs

_EVEN, _SHIFTED_BLOCKS, _SHIFTED_VECTORS = int(Signs.EVEN), int(Signs.SHIFTED_BLOCKS), int(Signs.SHIFTED_VECTORS)
_SQUARE_BYTES = LANES * VECTOR_BYTES
_BLOCK_BYTES = 2 * _SQUARE_BYTES  # of the longest block
_COST = 16  # of a weight, in those of a simple kernel


def round_panel(
    book: Book, metric: Metric, panel: Tensor, factor: Tensor, units: Tensor, old: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Round a contiguous panel in place."""
    (width, rows), fed, steps = panel.shape, torch.empty_like(panel), units.new_empty(units.shape)
    scratch = panel.new_empty((-(-rows // LANES), width, LANES))
    tensors = panel, factor.T.contiguous(), units.contiguous(), 0 if old is None else old.contiguous(), scratch
    _round_panel(len(scratch), _COST * LANES * width, *_given(book, metric, len(units), rows), *tensors, fed, steps)
    return panel, fed, steps


def round_rows(book: Book, metric: Metric, weight: Tensor, units: Tensor, rounded: Tensor, steps: Tensor) -> None:
    """Round `[out, in]` with no feedback, under a diagonal metric. `units` and `steps` are `[out, blocks]`."""
    (rows, width), by_block = weight.shape, units.T.contiguous()
    tensors = weight.contiguous(), KINDS[weight.dtype], by_block, rounded
    _round_rows(-(-rows // LANES), _COST * LANES * width, *_given(book, metric, units.shape[1], rows), *tensors)
    steps.copy_(by_block.T)


def _given(book: Book, metric: Metric, blocks: int, rows: int) -> tuple[Tensor | int, ...]:
    levels, width = F.pad(book.levels, (0, LANES - len(book.levels))), len(metric.flips)
    of_book = int(book.signs), book.entries.shape[1], len(book.levels), levels, book.near_words
    return *of_book, *metric, len(metric.trials), width, width // blocks, rows


@inlined
def _signed(x: Floats, sign: Floats) -> Floats:
    return from_bits(bits_of(x) ^ bits_of(sign))


@inlined
def _misses(wanted: int, first: int, levels: Floats, word: Ints) -> tuple[Floats, Floats, Floats, Floats]:
    """Return how far four magnitudes are from an entry's levels."""
    return (
        vector_at(wanted, first) - look_up(levels, word),
        vector_at(wanted, first + 1) - look_up(levels, word >> 4),
        vector_at(wanted, first + 2) - look_up(levels, word >> 8),
        vector_at(wanted, first + 3) - look_up(levels, word >> 12),
    )


@inlined
def _with_signs(e: Any, signs: int, first: int) -> tuple[Floats, Floats, Floats, Floats]:
    return (
        _signed(e[0], vector_at(signs, first)),
        _signed(e[1], vector_at(signs, first + 1)),
        _signed(e[2], vector_at(signs, first + 2)),
        _signed(e[3], vector_at(signs, first + 3)),
    )


@inlined
def _column(e: Any, at: int, stride: int) -> Floats:
    first, second = e[0] * float_at(at) + e[1] * float_at(at + stride), e[2] * float_at(at + 2 * stride)
    return first + (second + e[3] * float_at(at + 3 * stride))


@inlined
def _triangle(e: Any, at: int, stride: int) -> tuple[Floats, Floats, Floats, Floats]:
    """Multiply four errors by an upper triangular matrix whose rows are `stride` bytes apart."""
    return (
        e[0] * float_at(at),
        e[0] * float_at(at + 4) + e[1] * float_at(at + stride + 4),
        e[0] * float_at(at + 8) + e[1] * float_at(at + stride + 8) + e[2] * float_at(at + 2 * stride + 8),
        _column(e, at + 12, stride),
    )


@inlined
def _squares(y: Any) -> Floats:
    return (y[0] * y[0] + y[1] * y[1]) + (y[2] * y[2] + y[3] * y[3])


@inlined
def _weighted_squares(e: Any, costs: int) -> Floats:
    first = e[0] * e[0] * float_at(costs) + e[1] * e[1] * float_at(costs + 4)
    return first + (e[2] * e[2] * float_at(costs + 8) + e[3] * e[3] * float_at(costs + 12))


@inlined
def _loss(length: int, is_mixed: bool, metric: Any, wanted: int, signs: int, levels: Floats, word: Ints) -> Floats:
    (mixing, costs), low = metric, _misses(wanted, 0, levels, word)
    if length == 4:
        return (
            _squares(_triangle(_with_signs(low, signs, 0), mixing, 16)) if is_mixed else _weighted_squares(low, costs)
        )
    high = _misses(wanted, 4, levels, word >> 16)
    if not is_mixed:
        return _weighted_squares(low, costs) + _weighted_squares(high, costs + 16)
    low = _with_signs(low, signs, 0)
    a, b, c, d = _triangle(_with_signs(high, signs, 4), mixing + 4 * 32 + 16, 32)
    a, b = a + _column(low, mixing + 16, 32), b + _column(low, mixing + 20, 32)
    c, d = c + _column(low, mixing + 24, 32), d + _column(low, mixing + 28, 32)
    return _squares(_triangle(low, mixing, 32)) + _squares((a, b, c, d))


@inlined
def _nearest(book: Any, is_mixed: bool, metric: Any, wanted: int, signs: int) -> tuple[Ints, Floats]:
    """Return the levels of the best entry among those near the `wanted` magnitudes, and its loss."""
    _, length, count, values, near = book
    levels, square, cell, digit = vector_at(values, 0), squares_on_stack(2), ints(0), 1
    for i in range(length):
        for level in range(1, count):
            midpoint = (float_at(values + 4 * level) + float_at(values + 4 * level - 4)) / 2
            cell = where(vector_at(wanted, i) > midpoint, cell + digit, cell)
        digit *= count
    cells = square + _SQUARE_BYTES
    store32(cells, LANES, cell)
    for lane in range(LANES):
        put(square, lane, vector_at(near, int_at(cells + 4 * lane)))
    transpose(square)
    best, least = load32(square, LANES), floats(math.inf)
    for index in range(LANES):
        word = load32(square + index * VECTOR_BYTES, LANES)
        loss = _loss(length, is_mixed, metric, wanted, signs, levels, word)
        best, least = where(loss < least, word, best), where(loss < least, loss, least)
    return best, least


@inlined
def _cheapest_flips(values: int, first: int, costs: int) -> tuple[Ints, Ints]:
    """Return the two columns whose signs cost least to flip, counted from `first`, or -1 where the eight is even."""
    end, parity = (first | 7) + 1, ints(0)
    for i in range(end - 8, end):
        parity = parity ^ bits_of(vector_at(values, i))
    best, second, least, next_least = ints(0), ints(1), floats(math.inf), floats(math.inf)
    for i in range(end - first):
        cost = size_of(vector_at(values, first + i)) * float_at(costs + 4 * i)
        second = where(cost < least, best, where(cost < next_least, i, second))
        next_least = where(cost < least, least, where(cost < next_least, cost, next_least))
        best, least = where(cost < least, i, best), where(cost < least, cost, least)
    return where(parity < 0, best, -1), where(parity < 0, second, -1)


@inlined
def _round_vector(book: Any, is_mixed: bool, metric: Any, values: int, first: int, step: Floats, into: int) -> None:
    """Put at `into` the best values for the vector that starts at column `first` of the block."""
    kind, length, levels, wanted = book[0], book[1], vector_at(book[3], 0), squares_on_stack(1)
    signs, size, least = wanted + 8 * VECTOR_BYTES, size_of(step), floats(math.inf)
    flips = _cheapest_flips(values, first, metric[1]) if kind == _EVEN else (ints(-1), ints(-1))
    shift, inverse = _signed(floats(SHIFT), from_bits(bits_of(step) & SIGN)), 1.0 / size
    shift = shift if kind >= _SHIFTED_BLOCKS else floats(0.0)
    for variant in range(2 if kind == _SHIFTED_VECTORS or (length == 8 and any_lane(flips[1] >= 0)) else 1):
        for i in range(length):
            x = vector_at(values, first + i) * inverse
            sign = bits_of(x) & SIGN if kind < _SHIFTED_BLOCKS else ints(0)
            put(signs, i, from_bits(where(flips[variant] == i, sign ^ SIGN, sign)))
            put(wanted, i, _signed(x, vector_at(signs, i)) - shift)
        word, loss = _nearest(book, is_mixed, metric, wanted, signs)
        for i in range(length):
            value = _signed((look_up(levels, word >> 4 * i) + shift) * size, vector_at(signs, i))
            put(into, i, where(loss < least, value, vector_at(into, i)) if variant else value)
        least, shift = loss, 0.0 - shift


@inlined
def _try(book: Any, is_mixed: bool, metric: Any, block: Any, step: Floats, values: int, errors: int) -> Floats:
    """Round the block under one step, into `values` and `errors`. Return the loss."""
    (size, source, factor, stride), length, rounded, loss = block, book[1], squares_on_stack(1), floats(0.0)
    for first in range(0, size, length):
        own, ahead = (metric[0] + 4 * first * length, metric[1] + 4 * first), (first | 7) + 1 - first
        for i in range(first, first + ahead):
            put(values, i, vector_at(source, i))
        if is_mixed:
            feed((ahead, values + first * VECTOR_BYTES, factor + first * (stride + 4), stride), errors, first)
        _round_vector(book, is_mixed, own, values, first, step, rounded)
        for j in range(length):
            error = floats(0.0)
            for i in range(0 if is_mixed else j, j + 1):
                miss = vector_at(values, first + i) - vector_at(rounded, i)
                error = error + miss * float_at(own[0] + 4 * (i * length + j))
            put(errors, first + j, error)
            loss = loss + error * error
        for i in range(length):
            put(values, first + i, vector_at(rounded, i))
    return loss


@inlined
def _round(words: Any, is_mixed: bool, block: Any, start: int, unit: Floats, errors: int) -> tuple[Floats, Floats]:
    """Round in place the block that begins at column `start`, and fill `errors`. Return the step and the loss."""
    book, (mixing, costs, emphasis, trials, top, choices), (size, source, _, _) = words[:5], words[5:11], block
    metric, total = (mixing + 4 * start * book[1], costs + 4 * start), floats(0.0)
    for i in range(size):
        square = vector_at(source, i) * vector_at(source, i)
        total = total + square * square * float_at(emphasis + 4 * (start + i))
    middle, values = square_roots(square_roots(total)) / size_of(unit) * 0.5 - 0.5, squares_on_stack(6)
    tried_errors, best_values = values + _BLOCK_BYTES, values + 2 * _BLOCK_BYTES
    best, least = floats(0.0), floats(math.inf)
    for index in range(choices):
        scale = middle + float_at(trials + 8 * index)
        scale = to_floats(to_ints(at_most(where(scale > 0.0, scale, 0.0), top)))
        step = (2.0 * scale + 1.0) * unit * float_at(trials + 8 * index + 4)
        loss = _try(book, is_mixed, metric, block, step, values, tried_errors)
        wins = loss < least if index else ints(0) == 0
        best, least = where(wins, step, best), where(wins, loss, least)
        for i in range(size):
            put(best_values, i, where(wins, vector_at(values, i), vector_at(best_values, i)))
            put(errors, i, where(wins, vector_at(tried_errors, i), vector_at(errors, i)))
    for i in range(size):
        put(source, i, vector_at(best_values, i))
    return best, least


@Kernel
def _round_panel(first: int, last: int, job: Any) -> None:
    words = arguments(job, 21)
    width, size, rows, panel, factor, units, old, scratch, all_fed, steps = words[11:]
    values, fed, stride = squares_on_stack(2), scratch + first * width * VECTOR_BYTES, 4 * rows
    for item in range(first, last):
        at, count = item * VECTOR_BYTES, rows - item * LANES
        for start in range(0, width, size):
            block, errors = (size, values, factor + 4 * start * (width + 1), 4 * width), fed + start * VECTOR_BYTES
            here, scale_at = start * stride + at, start // size * stride + at
            for i in range(size):
                put(values, i, floats_at(panel + here + i * stride, count))
            feed(block, fed, start)
            old_loss = loss_of(block, old + here, stride, count, errors) if old else floats(0.0)
            step, loss = _round(words, True, block, start, floats_at(units + scale_at, count), errors)
            if old:
                step = keep_if_better(block, old + here, stride, count, errors, loss < old_loss, step)
            store_block(block, errors, panel + here, all_fed + here, stride, count)
            store_floats(steps + scale_at, count, step)


@Kernel
def _round_rows(first: int, last: int, job: Any) -> None:
    words = arguments(job, 18)
    width, size, rows, weight, kind, steps, rounded = words[11:]
    values, errors = squares_on_stack(2), squares_on_stack(2)
    for item in range(first, last):
        row, count = item * LANES, min(rows - item * LANES, LANES)
        for start in range(0, width, size):
            for column in range(0, size, LANES):
                for lane in range(LANES):
                    at = (row + min(lane, count - 1)) * width + start + column
                    put(values, column + lane, read(weight, kind, at, LANES))
                transpose(values + column * VECTOR_BYTES)
            scale_at = steps + 4 * (start // size * rows + row)  # the block's unit, until its step replaces that
            step, _ = _round(words, False, (size, values, 0, 0), start, floats_at(scale_at, count), errors)
            store_floats(scale_at, count, step)
            for column in range(0, size, LANES):
                transpose(values + column * VECTOR_BYTES)
                for lane in range(count):
                    at = rounded + 4 * ((row + lane) * width + start + column)
                    store_floats(at, LANES, vector_at(values, column + lane))
