"""NVFP4 kernels. The reference is `formats/nvfp4.py`.

A work item is 16 consecutive blocks. Transposed, they give vectors that hold one value of each block, so scales
are chosen for 16 blocks at once with no work across lanes.
"""

import math
from typing import Any

import torch
from torch import Tensor

from calibrators.kernels import elements, lanes
from calibrators.kernels.elements import E2M1, E4M3, KINDS, at_least, floats_at, larger, read, store_floats, write
from calibrators.kernels.lanes import LANES, VECTOR_BYTES, Floats, Ints, float_at, floats, from_bits, ints, where
from calibrators.kernels.launch import Kernel, arguments, inlined, real
from calibrators.kernels.search import by_lane

_BLOCK = 16
_LARGEST_CODE = 126
_FIRST_CODE_WITH_A_HALF = 16  # from here up, half of a scale is an allowed scale too, floor or no floor


def choose_scales(weight: Tensor, tensor_scale: float, lowest_code: int, *, search: bool) -> Tensor:
    """Return E4M3 scales `[out, in / 16]`: from each block's peak, or with `search` those of least squared error."""
    scales = weight.new_empty((len(weight), weight.shape[1] // _BLOCK), dtype=torch.float8_e4m3fn)
    source = weight.contiguous(), KINDS[weight.dtype]
    _over_blocks(_choose_scales, weight, *source, tensor_scale, lowest_code, search, scales)
    return scales


def weighted_scales(weight: Tensor, energy: Tensor, tensor_scale: float, lowest_code: int, moves: range) -> Tensor:
    """Return the scales within `moves` codes of the peak's with the least squared error, weighted by `energy`."""
    scales = weight.new_empty((len(weight), weight.shape[1] // _BLOCK), dtype=torch.float8_e4m3fn)
    source = weight.contiguous(), KINDS[weight.dtype], by_lane(energy, _BLOCK), scales.shape[1]
    _over_blocks(_weighted_scales, weight, *source, tensor_scale, lowest_code, moves.start, moves.stop, scales)
    return scales


def pack(weight: Tensor, scales: Tensor, tensor_scale: float, codes: Tensor) -> None:
    """Fill `codes`, uint8 `[out, in / 2]`."""
    _over_blocks(_pack, weight, weight.contiguous(), KINDS[weight.dtype], scales.contiguous(), tensor_scale, codes)


def decode(codes: Tensor, scales: Tensor, tensor_scale: float, weight: Tensor) -> None:
    """Fill `weight`, `[out, in]`."""
    _over_blocks(_decode, weight, codes.contiguous(), scales.contiguous(), tensor_scale, weight, KINDS[weight.dtype])


def simulate(x: Tensor, input_scale: float) -> Tensor:
    """Quantize `[tokens, in]` activations and decode them again."""
    result = x.new_empty(x.shape)
    _over_blocks(_simulate, x, x.contiguous(), KINDS[x.dtype], input_scale, result)
    return result


def _over_blocks(kernel: Kernel, matrix: Tensor, *rest: Tensor | int | float) -> None:
    blocks = matrix.numel() // _BLOCK
    kernel(-(-blocks // LANES), LANES * _BLOCK, blocks, *rest)


@inlined
def _load_sizes(source: int, kind: int, block: int, count: int, square: int) -> Floats:
    """Fill `square` with the magnitudes of `count` blocks, a lane for each, and return their peaks."""
    for i in range(LANES):
        sizes = elements.size_of(read(source, kind, (block + i) * _BLOCK, LANES)) if i < count else floats(0.0)
        store_floats(square + i * VECTOR_BYTES, LANES, sizes)
    lanes.transpose(square)
    peaks = ints(0)
    for i in range(_BLOCK):
        peaks = larger(peaks, lanes.load32(square + i * VECTOR_BYTES, LANES))
    return from_bits(peaks)


@inlined
def _miss(square: int, energy: Any, i: int, inverse: Floats) -> Floats:
    """Return the squared error of value `i` of each block. `energy` is None, or its weights' address and stride."""
    x = floats_at(square + i * VECTOR_BYTES, LANES) * inverse
    miss = x - elements.round_size(x, E2M1)
    if energy is None:
        return miss * miss
    return miss * miss * floats_at(energy[0] + i * energy[1], LANES)


@inlined
def _four_misses(square: int, energy: Any, i: int, inverse: Floats) -> Floats:
    first = _miss(square, energy, i, inverse) + _miss(square, energy, i + 8, inverse)
    return first + (_miss(square, energy, i + 4, inverse) + _miss(square, energy, i + 12, inverse))


@inlined
def _error(square: int, energy: Any, scale: Floats, inverse: Floats) -> Floats:
    """Return each block's squared error under its scale, added up in the order of `ordered_sum`."""
    even = _four_misses(square, energy, 0, inverse) + _four_misses(square, energy, 2, inverse)
    odd = _four_misses(square, energy, 1, inverse) + _four_misses(square, energy, 3, inverse)
    return (even + odd) * (scale * scale)


@inlined
def _search(square: int, peaks: Floats, start: Ints, lowest_code: int) -> Ints:
    """Return the codes that trying every scale would pick. `square` and `peaks` are in units of the tensor scale.

    Lanes walk together until none can improve. A lane that is done tries more scales, which cannot mislead it.
    """
    searched = peaks * (1.0 / elements.decode_size(ints(lowest_code), E4M3)) > 0.25  # others are zero under every scale
    best, least = start, floats(math.inf)

    # Upward: once the peak maps below 3.5, half the scale offers every grid point that the block uses, and more.
    code = start
    while True:
        tried = where(code > _LARGEST_CODE, _LARGEST_CODE, code)
        scale = elements.decode_size(tried, E4M3)
        inverse = 1.0 / scale
        hopeful = (peaks * inverse >= 3.5) | (code < _FIRST_CODE_WITH_A_HALF) | (code == start)
        if not lanes.any_lane(searched & hopeful & (code <= _LARGEST_CODE)):
            break
        error = _error(square, None, scale, inverse)
        best, least = where(error < least, tried, best), where(error < least, error, least)
        code = code + 1

    # Downward: the cost of clipping the peak only grows, so stop when it alone passes the best error.
    code = start - 1
    while True:
        tried = larger(code, ints(lowest_code))
        scale = elements.decode_size(tried, E4M3)
        inverse = 1.0 / scale
        clipped = at_least(peaks * inverse - 6.0, 0.0)
        if not lanes.any_lane(searched & (clipped * clipped * (scale * scale) <= least) & (code >= lowest_code)):
            break
        error = _error(square, None, scale, inverse)
        best, least = where(error <= least, tried, best), where(error < least, error, least)
        code = code - 1
    return where(searched, best, start)


@Kernel
def _choose_scales(first: int, last: int, job: Any) -> None:
    blocks, source, kind, scale_word, lowest_code, search, scales = arguments(job, 7)
    tensor_scale = floats(real(scale_word))
    square = lanes.squares_on_stack(1)
    for block in range(first * LANES, last * LANES, LANES):
        peaks = _load_sizes(source, kind, block, blocks - block, square)
        wanted = peaks / (6.0 * tensor_scale)
        empty = 1.0 if lowest_code else 0.0  # the scale of an all-zero block
        codes = larger(elements.encode_size(where(wanted == 0.0, empty, wanted), E4M3), ints(lowest_code))
        if search:
            for row in range(square, square + _BLOCK * VECTOR_BYTES, VECTOR_BYTES):
                store_floats(row, LANES, floats_at(row, LANES) / tensor_scale)
            codes = _search(square, peaks / tensor_scale, codes, lowest_code)
        lanes.store8(scales + block, blocks - block, codes)


@Kernel
def _weighted_scales(first: int, last: int, job: Any) -> None:
    blocks, source, kind, energies, across, scale_word, lowest_code, start, stop, scales = arguments(job, 10)
    tensor_scale, square = floats(real(scale_word)), lanes.squares_on_stack(1)
    for block in range(first * LANES, last * LANES, LANES):
        wanted = _load_sizes(source, kind, block, blocks - block, square) / (6.0 * tensor_scale)
        peak_code = larger(elements.encode_size(where(wanted == 0.0, 1.0, wanted), E4M3), ints(lowest_code))
        for row in range(square, square + _BLOCK * VECTOR_BYTES, VECTOR_BYTES):
            store_floats(row, LANES, floats_at(row, LANES) / tensor_scale)
        best, least, energy = peak_code, floats(math.inf), (energies + 4 * (block % across), 4 * (across + LANES))
        for move in range(start, stop):
            code = larger(where(peak_code + move > _LARGEST_CODE, _LARGEST_CODE, peak_code + move), ints(lowest_code))
            scale = elements.decode_size(code, E4M3)
            error = _error(square, energy, scale, 1.0 / scale)
            best, least = where(error < least, code, best), where(error < least, error, least)
        lanes.store8(scales + block, blocks - block, best)


@Kernel
def _pack(first: int, last: int, job: Any) -> None:
    blocks, source, kind, scales, scale_word, codes = arguments(job, 6)
    steps = lanes.squares_on_stack(1)
    for block in range(first * LANES, last * LANES, LANES):
        store_floats(steps, LANES, elements.decode_e4m3(lanes.load8(scales + block, blocks - block)) * real(scale_word))
        for i in range(min(LANES, blocks - block)):
            x = read(source, kind, (block + i) * _BLOCK, LANES)
            lanes.store4(codes + (block + i) * 8, LANES, elements.encode_e2m1(x / float_at(steps + 4 * i)))


@Kernel
def _decode(first: int, last: int, job: Any) -> None:
    blocks, codes, scales, scale_word, target, kind = arguments(job, 6)
    steps = lanes.squares_on_stack(1)
    for block in range(first * LANES, last * LANES, LANES):
        store_floats(steps, LANES, elements.decode_e4m3(lanes.load8(scales + block, blocks - block)) * real(scale_word))
        for i in range(min(LANES, blocks - block)):
            values = elements.decode_e2m1(lanes.load4(codes + (block + i) * 8, LANES))
            write(target, kind, (block + i) * _BLOCK, LANES, values * float_at(steps + 4 * i))


@Kernel
def _simulate(first: int, last: int, job: Any) -> None:
    blocks, source, kind, scale_word, target = arguments(job, 5)
    input_scale = floats(real(scale_word))
    square = lanes.squares_on_stack(1)
    for block in range(first * LANES, last * LANES, LANES):
        peaks = _load_sizes(source, kind, block, blocks - block, square)
        store_floats(square, LANES, elements.round_size(peaks / (6.0 * input_scale), E4M3) * input_scale)
        for i in range(min(LANES, blocks - block)):
            step = floats(float_at(square + 4 * i))
            x = read(source, kind, (block + i) * _BLOCK, LANES)
            rounded = elements.round_signed(x / where(step == 0.0, 1.0, step), E2M1) * step
            write(target, kind, (block + i) * _BLOCK, LANES, rounded)
