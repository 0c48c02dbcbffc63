"""Rounding to, encoding and decoding small float formats, 16 lanes at a time. The reference is in `formats`."""

import math
from typing import Any

import torch

from calibrators.kernels import lanes
from calibrators.kernels.lanes import Floats, Ints, bits_of, floats, from_bits, load32, store32, to_floats, where
from calibrators.kernels.launch import inlined
from calibrators.numerics import IQ4_VALUES

# How kernels are told a tensor's dtype.
_FLOAT32, _BFLOAT16, _FLOAT16 = range(3)
KINDS = {torch.float32: _FLOAT32, torch.bfloat16: _BFLOAT16, torch.float16: _FLOAT16}

# (mantissa bits, smallest normal value, largest value). float16 is let round up to 2**16, its infinity.
Format = tuple[int, float, float]
E2M1: Format = (1, 1.0, 6.0)
E4M3: Format = (3, 2.0**-6, 448.0)
_E5M10: Format = (10, 2.0**-14, 2.0**16)

ROUNDER = 1.5 * 2**23  # added to a small float32, it leaves the nearest integer in the low bits
MAGNITUDE = 0x7FFFFFFF
SIGN = -0x80000000
_EXPONENT = 0x7F800000
_NAN = 0x7FC00000


@inlined
def floats_at(address: int, count: int) -> Floats:
    return from_bits(load32(address, count))


@inlined
def store_floats(address: int, count: int, x: Floats) -> None:
    store32(address, count, bits_of(x))


@inlined
def size_of(x: Floats) -> Floats:
    return from_bits(bits_of(x) & MAGNITUDE)


@inlined
def larger(a: Ints, b: Ints) -> Ints:
    return where(a > b, a, b)


@inlined
def at_most(x: Floats, limit: float) -> Floats:
    """Clamp from above. NaN stays NaN."""
    return where(x > limit, limit, x)


@inlined
def at_least(x: Floats, limit: float) -> Floats:
    """Clamp from below. NaN stays NaN."""
    return where(x < limit, limit, x)


@inlined
def _magic(size: Floats, form: Format) -> Floats:
    """Return the power of two whose last place is the grid's spacing at `size`."""
    return from_bits(larger(bits_of(size) & _EXPONENT, bits_of(form[1])) + ((23 - form[0]) << 23))


@inlined
def round_size(size: Floats, form: Format) -> Floats:
    """Return the grid value nearest to a magnitude."""
    size = at_most(size, form[2])
    magic = _magic(size, form)
    return (size + magic) - magic


@inlined
def round_signed(x: Floats, form: Format) -> Floats:
    return from_bits(bits_of(round_size(size_of(x), form)) | (bits_of(x) & SIGN))


@inlined
def round_to_grid(x: Floats, grid: Any) -> Floats:
    if grid[0] >= 0:
        return round_signed(at_most(at_least(x, grid[2]), grid[3]), (grid[0], grid[1], math.inf))
    nearest = floats(IQ4_VALUES[0])
    for i in range(1, len(IQ4_VALUES)):
        nearest = where(x > (IQ4_VALUES[i - 1] + IQ4_VALUES[i]) / 2, IQ4_VALUES[i], nearest)
    return nearest


@inlined
def encode_size(size: Floats, form: Format) -> Ints:
    """Return the code of the grid value nearest to a magnitude."""
    size = at_most(size, form[2])
    magic = _magic(size, form)
    binades = bits_of(magic) - bits_of(_magic(floats(0.0), form))
    return bits_of(size + magic) - bits_of(magic) + (binades >> (23 - form[0]))


@inlined
def decode_size(code: Ints, form: Format) -> Floats:
    """Return the magnitude of a code that has no sign bit."""
    first_normal = 1 << form[0]
    normal = from_bits(((code - first_normal) << (23 - form[0])) + bits_of(form[1]))
    return where(code < first_normal, to_floats(code) * (form[1] / first_normal), normal)


@inlined
def encode_e2m1(x: Floats) -> Ints:
    code = encode_size(size_of(x), E2M1)
    return where(x < 0.0, code | 8, code)


@inlined
def decode_e2m1(code: Ints) -> Floats:
    # Adding zero turns -0 into +0.
    return from_bits(bits_of(decode_size(code & 7, E2M1)) | ((code & 8) << 28)) + 0.0


@inlined
def encode_e4m3(x: Floats) -> Ints:
    return encode_size(size_of(x), E4M3) | ((bits_of(x) >> 24) & 0x80)


@inlined
def decode_e4m3(code: Ints) -> Floats:
    size = where((code & 0x7F) == 0x7F, _NAN, bits_of(decode_size(code & 0x7F, E4M3)))
    return from_bits(size | ((code & 0x80) << 24))


@inlined
def read(tensor: int, kind: int, index: int, count: int) -> Floats:
    """Load up to 16 of the `count` elements from `index` on, as float32. Lanes past them are zero."""
    if kind == _FLOAT32:
        return floats_at(tensor + 4 * index, count)
    half = lanes.load16(tensor + 2 * index, count)
    if kind == _BFLOAT16:
        return from_bits(half << 16)
    code = half & 0x7FFF
    size = where(code >= 0x7C00, (code << 13) | _EXPONENT, bits_of(decode_size(code, _E5M10)))
    return from_bits(size | ((half & 0x8000) << 16))


@inlined
def write(tensor: int, kind: int, index: int, count: int, x: Floats) -> None:
    """Store what `read` would load, rounding to nearest even."""
    bits = bits_of(x)
    if kind == _FLOAT32:
        store32(tensor + 4 * index, count, bits)
        return
    if kind == _BFLOAT16:
        half = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    else:
        half = encode_size(size_of(x), _E5M10) | ((bits >> 16) & 0x8000)
    lanes.store16(tensor + 2 * index, count, where((bits & MAGNITUDE) > _EXPONENT, 0x7FFF, half))
