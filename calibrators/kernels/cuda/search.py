"""Works out a rule's steps, and picks among steps, on a GPU. The references are `formats/trials.py` and `search.py`.

A program holds some blocks under every trial, as `[wide, blocks]` tiles.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from calibrators.kernels import rule as rules
from calibrators.kernels.cuda.floats import EXACT, pick, read, round_to_grid
from calibrators.numerics import LEAST_SPREAD, Grid

_VALUES = 1024  # in a tile
_PEAK, _RANGE = tl.constexpr(rules.PEAK), tl.constexpr(rules.RANGE)
_FROM_ZERO, _WITH_ZERO_POINT = tl.constexpr(rules.RANGE_FROM_ZERO), tl.constexpr(rules.RANGE_WITH_ZERO_POINT)
_LEAST_SPREAD = tl.constexpr(LEAST_SPREAD)


def rule_settings(rule: rules.Rule, codes: Grid) -> tuple[object, ...]:
    """Return a rule, less its table, as a kernel's constants."""
    return len(rule.trials), rule.measure, codes, rule.steps, rule.offsets


def stored_steps(low: Tensor, high: Tensor, units: Tensor, *, rule: rules.Rule, codes: Grid) -> Tensor:
    result, count = low.new_empty((1 + rule.has_offsets, len(rule.trials), *low.shape)), low.numel()
    wide, blocks = _tile(len(rule.trials))
    tensors = low.contiguous(), high.contiguous(), units.contiguous(), rules.table(rule, low.device), result
    _stored_steps[(triton.cdiv(count, blocks),)](*tensors, count, *rule_settings(rule, codes), wide, blocks, **EXACT)
    return result


def best(
    weight: Tensor,
    energy: Tensor,
    steps: Tensor,
    offsets: Tensor | None,
    *,
    grid: Grid,
    size: int,
    choices: int,
    refits: int,
    stress: float,
) -> tuple[Tensor, Tensor, Tensor]:
    _, rows, across = steps.shape
    winners, fitted = steps.new_empty((rows, across), dtype=torch.int64), steps.new_empty(2, rows, across)
    wide, blocks = _tile(choices)
    given = weight.contiguous(), energy.contiguous(), steps.contiguous()
    tensors = *given, None if offsets is None else offsets.contiguous(), winners, fitted[0], fitted[1]
    settings = grid, size, choices, refits, stress, wide, blocks
    _best[(triton.cdiv(rows * across, blocks),)](*tensors, rows * across, across, *settings, **EXACT)
    return winners, fitted[0], fitted[1]


def nearest(tiles: Tensor, steps: Tensor, offsets: Tensor | None, *, grid: Grid) -> Tensor:
    result, count = tiles.new_empty(tiles.shape), tiles.numel()
    tensors = tiles.contiguous(), steps.contiguous(), None if offsets is None else offsets.contiguous(), result
    _nearest[(triton.cdiv(count, _VALUES),)](*tensors, count, tiles.shape[-1], grid, _VALUES, **EXACT)
    return result


def _tile(choices: int) -> tuple[int, int]:
    wide = triton.next_power_of_2(choices)
    return wide, max(_VALUES // wide, 1)


@triton.jit
def _moved(size: tl.tensor, move: tl.tensor, mantissa: tl.constexpr, normal: tl.constexpr) -> tl.tensor:
    lifted = (size + normal).to(tl.int32, bitcast=True) - (1 << 23)
    bits = tl.where(size < normal, lifted, size.to(tl.int32, bitcast=True)) + move * (1 << (23 - mantissa))
    size = bits.to(tl.float32, bitcast=True)
    return tl.where(size < normal, (bits + (1 << 23)).to(tl.float32, bitcast=True) - normal, size)


@triton.jit
def trials(
    low: tl.tensor,
    high: tl.tensor,
    units: tl.tensor,
    stride: tl.tensor,
    inside: tl.tensor,
    table: tl.tensor,
    choices: tl.constexpr,
    kind: tl.constexpr,
    codes: tl.constexpr,
    step_grid: tl.constexpr,
    offset_grid: tl.constexpr,
    wide: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return `[wide, blocks]` steps and offsets. `units` points at each block's first, and the next lie `stride` on."""
    entry = table + 3 * tl.minimum(tl.arange(0, wide), choices - 1)[:, None]
    unit, least = tl.load(units, inside, other=1.0)[None, :], tl.load(units + 2 * stride, inside, other=1.0)[None, :]
    if kind < _RANGE:
        measure = tl.where(-low > high, -low if kind == _PEAK else low, high)
    else:
        low = tl.minimum(low, 0.0) if kind >= _FROM_ZERO else low
        measure = (tl.maximum(high, 0.0) if kind == _WITH_ZERO_POINT else high) - low
    exact = tl.div_rn(measure[None, :], tl.load(entry))
    nearest = round_to_grid(tl.div_rn(exact, unit), step_grid)
    size = tl.abs(nearest)
    size = _moved(tl.where(size > least, size, least), tl.load(entry + 1).to(tl.int32), step_grid[0], step_grid[1])
    size = tl.where(size > least, size, least)
    step = round_to_grid(tl.where(nearest < 0.0, -size, size), step_grid) * unit
    offset = tl.zeros_like(step)
    if kind >= _RANGE:
        offset = low[None, :] + exact * tl.load(entry + 2) + (exact - step) * ((codes[3] - codes[2]) / 2)
        offset -= step * codes[2]
        offset_unit = -step if kind == _WITH_ZERO_POINT else tl.load(units + stride, inside, other=1.0)[None, :]
        offset = round_to_grid(tl.div_rn(offset, offset_unit), offset_grid) * offset_unit
        offset = tl.where(offset == 0.0, 0.0, offset)
    return step, offset


@triton.jit
def first_least(loss: tl.tensor, choices: tl.constexpr, wide: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the first place of the least of `[wide, blocks]`, and that loss. NaN counts as infinite."""
    choice = tl.arange(0, wide)[:, None]
    loss = tl.where((choice < choices) & (loss == loss), loss, float("inf"))
    least = tl.min(loss, 0)
    return tl.min(tl.where(loss == least[None, :], choice, wide), 0), least


@triton.jit(do_not_specialize=["count"])
def _stored_steps(
    lows: tl.tensor,
    highs: tl.tensor,
    units: tl.tensor,
    table: tl.tensor,
    result: tl.tensor,
    count: tl.tensor,
    choices: tl.constexpr,
    kind: tl.constexpr,
    codes: tl.constexpr,
    step_grid: tl.constexpr,
    offset_grid: tl.constexpr,
    wide: tl.constexpr,
    blocks: tl.constexpr,
) -> None:
    block, choice = tl.program_id(0) * blocks + tl.arange(0, blocks), tl.arange(0, wide)[:, None].to(tl.int64)
    low, high = tl.load(lows + block, block < count, other=0.0), tl.load(highs + block, block < count, other=0.0)
    step, offset = trials(
        low, high, units + block, count, block < count, table, choices, kind, codes, step_grid, offset_grid, wide
    )
    offered = (choice < choices) & (block < count)[None, :]
    tl.store(result + (choice * count + block[None, :]), step, offered)
    if kind >= _RANGE:
        tl.store(result + ((choice + choices) * count + block[None, :]), offset, offered)


@triton.jit(do_not_specialize=["count", "across"])
def _best(
    source: tl.tensor,
    energy: tl.tensor,
    steps: tl.tensor,
    offsets: tl.tensor,
    winners: tl.tensor,
    best_steps: tl.tensor,
    best_offsets: tl.tensor,
    count: tl.tensor,
    across: tl.tensor,
    grid: tl.constexpr,
    size: tl.constexpr,
    choices: tl.constexpr,
    refits: tl.constexpr,
    stress: tl.constexpr,
    wide: tl.constexpr,
    blocks: tl.constexpr,
) -> None:
    block, choice = tl.program_id(0).to(tl.int64) * blocks + tl.arange(0, blocks), tl.arange(0, wide)[:, None]
    inside = block < count
    at, offered = choice.to(tl.int64) * count + block[None, :], (choice < choices) & inside[None, :]
    step, unit = tl.load(steps + at, offered, other=1.0), tl.load(steps + block, inside, other=1.0)
    zero = tl.zeros_like(step)
    offset = zero if offsets is None else tl.load(offsets + at, offered, other=0.0)
    inverse = tl.div_rn(1.0, step)
    n, q, qq, m, mq, mm = zero, zero, zero, zero, zero, zero
    for i in range(size):
        x, importance = read(source + (block * size + i), inside), tl.load(energy + (block % across * size + i))
        if stress != 0.0:
            relative = tl.div_rn(x, unit)
            importance += relative * relative * stress
        scaled = (x[None, :] - offset) * inverse
        code = round_to_grid(scaled, grid)
        miss = scaled - code
        of_code, of_miss = importance[None, :] * code, importance[None, :] * miss
        n, q, qq = n + importance[None, :], q + of_code, qq + of_code * code
        m, mq, mm = m + of_miss, mq + of_miss * code, mm + of_miss * miss
    new_step, new_offset = step, offset
    if refits > 0:
        mean_q = tl.div_rn(q, n) if refits == 2 else zero
        mean_m = tl.div_rn(m, n) if refits == 2 else zero
        covariance, spread = mq - m * mean_q, qq - q * mean_q
        slope = tl.where(spread > n * _LEAST_SPREAD, tl.div_rn(covariance, spread), 0.0)
        mm = mm - m * mean_m - slope * covariance
        new_step, new_offset = step + step * slope, offset + step * (mean_m - slope * mean_q)
    ratio = tl.div_rn(step, unit[None, :])
    winner, least = first_least(mm * (ratio * ratio), choices, wide)
    won, is_finite = choice == winner[None, :], (least < float("inf"))[None, :]
    tl.store(winners + block, winner.to(tl.int64), inside)
    tl.store(best_steps + block, pick(tl.where(is_finite, new_step, step), won, 0), inside)
    tl.store(best_offsets + block, pick(tl.where(is_finite, new_offset, offset), won, 0), inside)


@triton.jit(do_not_specialize=["count", "size"])
def _nearest(
    source: tl.tensor,
    steps: tl.tensor,
    offsets: tl.tensor,
    target: tl.tensor,
    count: tl.tensor,
    size: tl.tensor,
    grid: tl.constexpr,
    values: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * values + tl.arange(0, values)
    x, step = tl.load(source + at, at < count, other=0.0), tl.load(steps + at // size, at < count, other=1.0)
    if offsets is None:
        rounded = round_to_grid(tl.div_rn(x, step), grid) * step
    else:
        offset = tl.load(offsets + at // size, at < count, other=0.0)
        rounded = round_to_grid(tl.div_rn(x - offset, step), grid) * step + offset
    tl.store(target + at, rounded, at < count)
