"""The inner loop of GPTQ on a GPU. The reference is `solvers/feedback.py`.

A program holds a few rows of the weight under every candidate, as one `[tall, wide, rows]` tile in registers: a block's
size and the number of candidates, each rounded up to a power of two.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from calibrators.kernels.cuda.floats import EXACT, pick, round_to_grid
from calibrators.kernels.cuda.search import first_least, rule_settings, trials
from calibrators.kernels.rule import Rule, table
from calibrators.numerics import Grid

_VALUES_A_WARP = 1024
_WARPS, _MOST_WARPS = 4, 32
_MOST_ROWS = 32  # so that a matrix gives every multiprocessor a program
_UNROLLED = 16  # columns whose errors are fetched together


def round_block(
    block: Tensor, factor: Tensor, steps: Tensor, offsets: Tensor, *, grid: Grid, size: int, choices: int
) -> tuple[Tensor, Tensor, Tensor]:
    count, (tall, wide, rows, warps) = block.shape[1], _tile(size, choices)
    best = block.new_empty(count, dtype=torch.int64)
    rounded, errors = block.new_empty(size, count), block.new_empty(size, count)
    tensors = (*(tensor.contiguous() for tensor in (block, factor, steps, offsets)), best, rounded, errors)
    _round_block[(triton.cdiv(count, rows),)](
        *tensors, count, grid, size, choices, tall, wide, rows, num_warps=warps, **EXACT
    )
    return best, rounded, errors


def round_panel(
    panel: Tensor, factor: Tensor, units: Tensor, old: Tensor | None, *, rule: Rule, codes: Grid, size: int, again: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Round a contiguous panel in place, in one launch."""
    (width, count), (tall, wide, rows, warps) = panel.shape, _tile(size, len(rule.trials))
    fed, chosen = torch.empty_like(panel), panel.new_empty((2, width // size, count))
    given = panel, factor.contiguous(), units.contiguous(), None if old is None else old.contiguous()
    settings = *rule_settings(rule, codes), size, again, math.gcd(size, _UNROLLED), tall, wide, rows
    _round_panel[(triton.cdiv(count, rows),)](
        *given, table(rule, panel.device), fed, chosen, count, width, *settings, num_warps=warps, **EXACT
    )
    return panel, fed, chosen


def _tile(size: int, choices: int) -> tuple[int, int, int, int]:
    """Return the tile's three sides, and the number of warps that hold it."""
    tall, wide = triton.next_power_of_2(size), triton.next_power_of_2(choices)
    warps = min(max(tall * wide // _VALUES_A_WARP, _WARPS), _MOST_WARPS)
    return tall, wide, min(max(warps * _VALUES_A_WARP // (tall * wide), 1), _MOST_ROWS), warps


@triton.jit(do_not_specialize=["count"])
def _round_block(
    block: tl.tensor,
    factor: tl.tensor,
    steps: tl.tensor,
    offsets: tl.tensor,
    winners: tl.tensor,
    rounded: tl.tensor,
    errors: tl.tensor,
    count: tl.tensor,
    grid: tl.constexpr,
    size: tl.constexpr,
    choices: tl.constexpr,
    tall: tl.constexpr,
    wide: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    row = tl.program_id(0) * rows + tl.arange(0, rows)
    place = tl.arange(0, tall)
    choice = tl.arange(0, wide)[:, None]
    at = place[:, None].to(tl.int64) * count + row[None, :]
    inside = (place < size)[:, None] & (row < count)[None, :]
    offered = (choice < choices) & (row < count)[None, :]
    step = tl.load(steps + (choice * count + row[None, :]), offered, other=1.0)
    offset = tl.load(offsets + (choice * count + row[None, :]), offered, other=0.0)
    x = tl.load(block + at, inside, other=0.0)
    best, _, values, misses = _best(x, factor, size, step, offset, grid, size, choices, tall, wide, rows)
    tl.store(winners + row, best.to(tl.int64), row < count)
    tl.store(rounded + at, values, inside)
    tl.store(errors + at, misses, inside)


@triton.jit(do_not_specialize=["count", "width"])
def _round_panel(
    panel: tl.tensor,
    factor: tl.tensor,
    units: tl.tensor,
    old: tl.tensor,
    table: tl.tensor,
    fed: tl.tensor,
    chosen: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    choices: tl.constexpr,
    kind: tl.constexpr,
    codes: tl.constexpr,
    step_grid: tl.constexpr,
    offset_grid: tl.constexpr,
    size: tl.constexpr,
    again: tl.constexpr,
    unrolled: tl.constexpr,
    tall: tl.constexpr,
    wide: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * rows + tl.arange(0, rows)
    place = tl.arange(0, tall)
    count = count.to(tl.int64)
    inside, scales = (place < size)[:, None] & (row < count)[None, :], width // size * count
    for start in range(0, width, size):
        at, scale_at = (start + place[:, None]) * count + row[None, :], start // size * count + row
        x = tl.load(panel + at, inside, other=0.0)
        for earlier in range(0, start, unrolled):
            for i in tl.static_range(unrolled):
                pull = tl.load(factor + ((earlier + i) * width + start + place), place < size, other=0.0)
                error = tl.load(fed + ((earlier + i) * count + row), row < count, other=0.0)
                x -= pull[:, None] * error[None, :]
        low = tl.min(tl.where((place < size)[:, None], x, float("inf")), 0)
        high = tl.max(tl.where((place < size)[:, None], x, -float("inf")), 0)
        steps, offsets = trials(
            low, high, units + scale_at, scales, row < count, table, choices, kind, codes, step_grid, offset_grid, wide
        )
        own = factor + start * (width + 1)
        best, loss, values, misses = _best(x, own, width, steps, offsets, codes, size, choices, tall, wide, rows)
        won = tl.arange(0, wide)[:, None] == best[None, :]
        step = pick(steps, won, 0)
        if again:
            kept = tl.load(old + at, inside, other=0.0)
            is_better = loss < _loss_of(x, kept, own, width, size, tall, rows)
            values, step = tl.where(is_better[None, :], values, kept), tl.where(is_better, step, 0.0)
            misses = values - kept
        tl.store(chosen + scale_at, step, row < count)
        tl.store(chosen + (scales + scale_at), pick(offsets, won, 0), row < count)
        tl.store(panel + at, values, inside)
        tl.store(fed + at, misses, inside)
        tl.debug_barrier()  # the next block reads errors that other threads have written


@triton.jit
def _best(
    block: tl.tensor,
    factor: tl.tensor,
    stride: tl.tensor,
    step: tl.tensor,
    offset: tl.tensor,
    grid: tl.constexpr,
    size: tl.constexpr,
    choices: tl.constexpr,
    tall: tl.constexpr,
    wide: tl.constexpr,
    rows: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Try `[wide, rows]` candidates on `[tall, rows]` values. Return the winners, their loss, values and errors."""
    place = tl.arange(0, tall)
    inverse = tl.div_rn(1.0, step)

    # Each place of `x` ends up as it was just before it was rounded.
    x = tl.broadcast_to(block[:, None, :], (tall, wide, rows))
    loss = tl.full((wide, rows), 0.0, tl.float32)
    for i in range(size):
        column = pick(x, (place == i)[:, None, None], 0)
        nearest = round_to_grid((column - offset) * inverse, grid) * step + offset
        error = (column - nearest) * tl.div_rn(1.0, tl.load(factor + i * (stride + 1)))
        pull = tl.load(factor + (i * stride + place), place < size, other=0.0)
        x = tl.where((place > i)[:, None, None], x - pull[:, None, None] * error[None, :, :], x)
        loss += error * error

    best, least = first_least(loss, choices, wide)
    won = tl.arange(0, wide)[:, None] == best[None, :]
    kept = pick(x, won[None, :, :], 1)
    kept_step = pick(step, won, 0)[None, :]
    kept_offset = pick(offset, won, 0)[None, :]
    values = round_to_grid((kept - kept_offset) * tl.div_rn(1.0, kept_step), grid) * kept_step + kept_offset
    weights = tl.div_rn(1.0, tl.load(factor + place * (stride + 1), place < size, other=1.0))
    return best, least, values, (kept - values) * weights[:, None]


@triton.jit
def _loss_of(
    x: tl.tensor,
    old: tl.tensor,
    factor: tl.tensor,
    stride: tl.tensor,
    size: tl.constexpr,
    tall: tl.constexpr,
    rows: tl.constexpr,
) -> tl.tensor:
    """Return the loss of rounding `[tall, rows]` values to `old`."""
    place = tl.arange(0, tall)
    loss = tl.full((rows,), 0.0, tl.float32)
    for i in range(size):
        error = pick(x - old, (place == i)[:, None], 0) * tl.div_rn(1.0, tl.load(factor + i * (stride + 1)))
        x -= tl.load(factor + (i * stride + place), place < size, other=0.0)[:, None] * error[None, :]
        loss += error * error
    return loss
