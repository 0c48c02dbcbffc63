"""NVFP4 on a GPU. The reference is `formats/nvfp4.py`, and the search is bounded as in `kernels/nvfp4.py`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from calibrators.kernels.cuda.floats import (
    EXACT,
    decode_e4m3,
    encode_e4m3,
    peak,
    read,
    round_e4m3,
    round_signed,
    round_size,
    write,
)

_BLOCKS = 128  # to a program: one for each thread of its four warps
_LARGEST_CODE = tl.constexpr(126)
_LAST_CODE_WITHOUT_A_HALF = tl.constexpr(15)  # above it, half of a scale is an allowed scale too


def search(weight: Tensor, tensor_scale: Tensor, *, lowest_code: int) -> Tensor:
    """Return the E4M3 block scales `[out, in / 16]` of least squared error."""
    codes = weight.new_empty((len(weight), weight.shape[1] // 16), dtype=torch.uint8)
    programs = (triton.cdiv(codes.numel(), _BLOCKS),)
    _search[programs](weight.contiguous(), tensor_scale, codes, codes.numel(), lowest_code, _BLOCKS, **EXACT)
    return codes.view(torch.float8_e4m3fn)


def weighted_search(weight: Tensor, energy: Tensor, tensor_scale: Tensor, *, lowest_code: int, moves: range) -> Tensor:
    """Return the scales within `moves` codes of the peak's with the least squared error, weighted by `energy`."""
    codes = weight.new_empty((len(weight), weight.shape[1] // 16), dtype=torch.uint8)
    programs = (triton.cdiv(codes.numel(), _BLOCKS),)
    tensors = weight.contiguous(), energy.contiguous(), tensor_scale, codes
    settings = lowest_code, moves.start, moves.stop, _BLOCKS
    _weighted_search[programs](*tensors, codes.numel(), codes.shape[1], *settings, **EXACT)
    return codes.view(torch.float8_e4m3fn)


def simulate(x: Tensor, input_scale: float) -> Tensor:
    """Quantize `[tokens, in]` activations and decode them again."""
    result, count = x.new_empty(x.shape), x.numel() // 16
    _simulate[(triton.cdiv(count, _BLOCKS),)](x.contiguous(), input_scale, result, count, _BLOCKS, **EXACT)
    return result


@triton.jit
def _error(sizes: tl.tensor, importances: tl.tensor, code: tl.tensor, blocks: tl.constexpr) -> tl.tensor:
    """Return the squared error of each column of `[16, blocks]`, added up in the order of `ordered_sum`."""
    scale = decode_e4m3(code)
    x = sizes * tl.div_rn(1.0, scale)[None, :]
    miss = x - round_size(x, 1, 1.0, 6.0)
    squares = tl.reshape(miss * miss * importances, (2, 2, 2, 2, blocks))
    return tl.sum(tl.sum(tl.sum(tl.sum(squares, 0), 0), 0), 0) * (scale * scale)


@triton.jit(do_not_specialize=["count"])
def _search(
    source: tl.tensor,
    scale_at: tl.tensor,
    target: tl.tensor,
    count: tl.tensor,
    lowest_code: tl.constexpr,
    blocks: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(tl.int64) * blocks + tl.arange(0, blocks)
    # Hiding that a block is contiguous keeps it in one thread's registers, so that no sum crosses threads.
    within = tl.max_contiguous(tl.arange(0, 16), 1)
    sizes = tl.abs(read(source + (block[None, :] * 16 + within[:, None]), (block < count)[None, :]))
    tensor_scale = tl.load(scale_at)
    peaks = peak(sizes, 0)
    wanted = tl.div_rn(peaks, 6.0 * tensor_scale)
    start = tl.maximum(encode_e4m3(tl.where(wanted == 0.0, 1.0, wanted)), lowest_code)
    sizes = tl.div_rn(sizes, tensor_scale)
    peaks = tl.div_rn(peaks, tensor_scale)
    searched = peaks * (512.0 / lowest_code) > 0.25  # others are zero under every scale
    best = start
    least = tl.full((blocks,), float("inf"), tl.float32)

    # Blocks walk together, as far as any needs to. One that is done tries more scales, which cannot mislead it.
    # The lengths are worked out first: Triton 3.7 fails to compile these as `while` loops.
    # Upward: once the peak maps below 3.5, half the scale offers every grid point that the block uses, and more.
    top = tl.maximum(tl.maximum(encode_e4m3(peaks * (1 / 3.5)), _LAST_CODE_WITHOUT_A_HALF), start)
    for move in range(tl.max(tl.where(searched, top - start, 0), 0) + 1):
        code = tl.minimum(start + move, _LARGEST_CODE)
        error = _error(sizes, 1.0, code, blocks)
        best = tl.where(error < least, code, best)
        least = tl.minimum(error, least)

    # Downward: no further than where clipping the peak alone costs more than the best error so far.
    bottom = tl.maximum(encode_e4m3(tl.maximum(peaks - tl.sqrt_rn(least), 0.0) * (1 / 6)), lowest_code)
    for move in range(tl.max(tl.where(searched, start - bottom, 0), 0)):
        code = tl.maximum(start - 1 - move, lowest_code)
        error = _error(sizes, 1.0, code, blocks)
        best = tl.where(error <= least, code, best)
        least = tl.minimum(error, least)
    tl.store(target + block, tl.where(searched, best, start).to(tl.uint8), block < count)


@triton.jit(do_not_specialize=["count", "across"])
def _weighted_search(
    source: tl.tensor,
    energy: tl.tensor,
    scale_at: tl.tensor,
    target: tl.tensor,
    count: tl.tensor,
    across: tl.tensor,
    lowest_code: tl.constexpr,
    first: tl.constexpr,
    stop: tl.constexpr,
    blocks: tl.constexpr,
) -> None:
    block = tl.program_id(0).to(tl.int64) * blocks + tl.arange(0, blocks)
    within = tl.max_contiguous(tl.arange(0, 16), 1)
    sizes = tl.abs(read(source + (block[None, :] * 16 + within[:, None]), (block < count)[None, :]))
    importances = tl.load(energy + ((block % across)[None, :] * 16 + within[:, None]))
    tensor_scale = tl.load(scale_at)
    wanted = tl.div_rn(peak(sizes, 0), 6.0 * tensor_scale)
    start = tl.maximum(encode_e4m3(tl.where(wanted == 0.0, 1.0, wanted)), lowest_code)
    sizes = tl.div_rn(sizes, tensor_scale)
    best = start
    least = tl.full((blocks,), float("inf"), tl.float32)
    for move in range(first, stop):
        code = tl.maximum(tl.minimum(start + move, _LARGEST_CODE), lowest_code)
        error = _error(sizes, importances, code, blocks)
        best = tl.where(error < least, code, best)
        least = tl.minimum(error, least)
    tl.store(target + block, best.to(tl.uint8), block < count)


@triton.jit(do_not_specialize=["count"])
def _simulate(
    source: tl.tensor, input_scale: tl.tensor, target: tl.tensor, count: tl.tensor, blocks: tl.constexpr
) -> None:
    block = (tl.program_id(0).to(tl.int64) * blocks + tl.arange(0, blocks))[:, None]
    at = block * 16 + tl.arange(0, 16)[None, :]
    x = read(source + at, block < count)
    scale = tl.full((blocks,), input_scale, tl.float32)
    steps = (round_e4m3(tl.div_rn(peak(x, 1), 6.0 * scale)) * scale)[:, None]
    rounded = round_signed(tl.div_rn(x, tl.where(steps == 0.0, 1.0, steps)), 1, 1.0, 6.0)
    write(target + at, rounded * steps, block < count)
