"""The inner loop of GPTQ on a GPU. The reference is `solvers/feedback.py`.

A program holds a few rows of the weight under every candidate, as one `[size, choices, rows]` tile in registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from calibrators.kernels.cuda.floats import EXACT, decode_e4m3, encode_e4m3, peak, round_signed
from calibrators.numerics import Grid

_VALUES_A_WARP = 1024
_WARPS, _MOST_WARPS = 4, 32
_PANEL_ROWS = 16


def round_block(
    block: Tensor, factor: Tensor, steps: Tensor, offsets: Tensor, *, grid: Grid, size: int, choices: int
) -> tuple[Tensor, Tensor, Tensor]:
    count = block.shape[1]
    best = block.new_empty(count, dtype=torch.int64)
    rounded, errors = block.new_empty(size, count), block.new_empty(size, count)
    tall, wide = triton.next_power_of_2(size), triton.next_power_of_2(choices)
    warps = min(max(tall * wide // _VALUES_A_WARP, _WARPS), _MOST_WARPS)
    rows = max(warps * _VALUES_A_WARP // (tall * wide), 1)
    tensors = (*(tensor.contiguous() for tensor in (block, factor, steps, offsets)), best, rounded, errors)
    _round_block[(triton.cdiv(count, rows),)](
        *tensors, count, size, choices, tall, wide, rows, *grid, num_warps=warps, **EXACT
    )
    return best, rounded, errors


def round_nvfp4_panel(
    panel: Tensor, factor: Tensor, tensor_scale: Tensor, *, lowest_code: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Round a panel in one launch. `panel` must be contiguous, and so must each row of `factor`."""
    blocks, count = len(panel) // 16, panel.shape[1]
    errors, codes = torch.empty_like(panel), panel.new_empty((blocks, count), dtype=torch.uint8)
    sizes = count, blocks, factor.stride(0), lowest_code, _PANEL_ROWS
    _round_nvfp4_panel[(triton.cdiv(count, _PANEL_ROWS),)](panel, factor, tensor_scale, errors, codes, *sizes, **EXACT)
    return panel, errors, codes.view(torch.float8_e4m3fn)


@triton.jit
def _pick(x: tl.tensor, chosen: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Return the value along `axis` that is `chosen`, bit for bit, since registers cannot be indexed."""
    return tl.sum(tl.where(chosen, x.to(tl.int32, bitcast=True), 0), axis).to(tl.float32, bitcast=True)


@triton.jit
def _round(
    x: tl.tensor, mantissa: tl.constexpr, normal: tl.constexpr, low: tl.constexpr, high: tl.constexpr
) -> tl.tensor:
    # Only unsigned integers take NaN to a code.
    x = tl.where(x > 0.0, x, 0.0) if low == 0.0 else tl.where(x < low, low, x)
    return round_signed(tl.where(x > high, high, x), mantissa, normal, high - low)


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
    size: tl.constexpr,
    choices: tl.constexpr,
    tall: tl.constexpr,
    wide: tl.constexpr,
    rows: tl.constexpr,
    mantissa: tl.constexpr,
    normal: tl.constexpr,
    low: tl.constexpr,
    high: tl.constexpr,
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
    best, values, misses = _best(
        x, factor, size, step, offset, size, choices, tall, wide, rows, mantissa, normal, low, high
    )
    tl.store(winners + row, best.to(tl.int64), row < count)
    tl.store(rounded + at, values, inside)
    tl.store(errors + at, misses, inside)


@triton.jit(do_not_specialize=["count", "blocks", "stride"])
def _round_nvfp4_panel(
    panel: tl.tensor,
    factor: tl.tensor,
    scale_at: tl.tensor,
    errors: tl.tensor,
    codes: tl.tensor,
    count: tl.tensor,
    blocks: tl.tensor,
    stride: tl.tensor,
    lowest_code: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    row = tl.program_id(0) * rows + tl.arange(0, rows)
    place = tl.arange(0, 16)
    choice = tl.arange(0, 16)[:, None]
    moves = tl.where(choice < 8, choice, 7 - choice)  # the 14 of `Nvfp4.nearby`
    tensor_scale = tl.load(scale_at)
    offset = tl.full((16, rows), 0.0, tl.float32)
    for block in range(blocks):
        at = (block * 16 + place[:, None]) * count + row[None, :]
        x = tl.load(panel + at, (row < count)[None, :], other=0.0)
        for earlier in range(block):
            for i in tl.static_range(16):
                pull = tl.load(factor + ((earlier * 16 + i) * stride + block * 16 + place))
                error = tl.load(errors + ((earlier * 16 + i) * count + row), row < count, other=0.0)
                x -= pull[:, None] * error[None, :]
        wanted = tl.div_rn(peak(x, 0), 6.0 * tensor_scale)
        start = tl.maximum(encode_e4m3(tl.where(wanted == 0.0, 1.0, wanted)), lowest_code)
        offered = tl.minimum(tl.maximum(start[None, :] + moves, lowest_code), 126)
        step, block_factor = decode_e4m3(offered) * tensor_scale, factor + block * 16 * (stride + 1)
        best, values, misses = _best(x, block_factor, stride, step, offset, 16, 14, 16, 16, rows, 1, 1.0, -6.0, 6.0)
        code = tl.sum(tl.where(choice == best[None, :], offered, 0), 0)
        tl.store(codes + (block * count + row), code.to(tl.uint8), row < count)
        tl.store(panel + at, values, (row < count)[None, :])
        tl.store(errors + at, misses, (row < count)[None, :])
        tl.debug_barrier()  # the next block reads errors that other threads have written


@triton.jit
def _best(
    block: tl.tensor,
    factor: tl.tensor,
    stride: tl.tensor,
    step: tl.tensor,
    offset: tl.tensor,
    size: tl.constexpr,
    choices: tl.constexpr,
    tall: tl.constexpr,
    wide: tl.constexpr,
    rows: tl.constexpr,
    mantissa: tl.constexpr,
    normal: tl.constexpr,
    low: tl.constexpr,
    high: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Try `[wide, rows]` candidates on `[tall, rows]` values. Return the winners, rounded values and scaled errors."""
    place = tl.arange(0, tall)
    choice = tl.arange(0, wide)[:, None]
    inverse = tl.div_rn(1.0, step)

    # Each place of `x` ends up as it was just before it was rounded.
    x = tl.broadcast_to(block[:, None, :], (tall, wide, rows))
    loss = tl.full((wide, rows), 0.0, tl.float32)
    for i in range(size):
        column = _pick(x, (place == i)[:, None, None], 0)
        nearest = _round((column - offset) * inverse, mantissa, normal, low, high) * step + offset
        error = (column - nearest) * tl.div_rn(1.0, tl.load(factor + i * (stride + 1)))
        pull = tl.load(factor + (i * stride + place), place < size, other=0.0)
        x = tl.where((place > i)[:, None, None], x - pull[:, None, None] * error[None, :, :], x)
        loss += error * error

    loss = tl.where((choice < choices) & (loss == loss), loss, float("inf"))
    best = tl.min(tl.where(loss == tl.min(loss, 0)[None, :], choice, wide), 0)
    won = choice == best[None, :]
    kept = _pick(x, won[None, :, :], 1)
    kept_step = _pick(step, won, 0)[None, :]
    kept_offset = _pick(offset, won, 0)[None, :]
    values = _round((kept - kept_offset) * tl.div_rn(1.0, kept_step), mantissa, normal, low, high)
    values = values * kept_step + kept_offset
    weights = tl.div_rn(1.0, tl.load(factor + place * (stride + 1), place < size, other=1.0))
    return best, values, (kept - values) * weights[:, None]
