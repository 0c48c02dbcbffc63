"""Reading, writing and rounding inside a kernel, with torch's results on any GPU and in Triton's interpreter.

Hence `tl.div_rn` throughout, since Triton's `/` is approximate, and integer arithmetic for bfloat16 and E4M3: the
interpreter rounds both wrongly, and GPUs before Ada have no E4M3.
"""

import triton
import triton.language as tl

from calibrators.numerics import IQ4_VALUES

# For every launch. A fused multiply-add rounds once where torch rounds twice.
EXACT = {"enable_fp_fusion": False}
_IQ4 = tl.constexpr(IQ4_VALUES)


@triton.jit
def read(address: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load values as float32, with zero where `mask` is false."""
    if address.dtype.element_ty == tl.bfloat16:
        bits = tl.load(address.to(tl.pointer_type(tl.int16)), mask, other=0)
        x = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        x = tl.load(address, mask, other=0.0).to(tl.float32)
    return x


@triton.jit
def write(address: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    if address.dtype.element_ty == tl.bfloat16:
        bits = tl.where(x == x, x.to(tl.int32, bitcast=True), 0x7FC00000)
        rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
        tl.store(address.to(tl.pointer_type(tl.int16)), rounded.to(tl.int16), mask)
    else:
        tl.store(address, x.to(address.dtype.element_ty), mask)


@triton.jit
def peak(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Return the largest magnitude. The values are compared as integers, so that NaN wins."""
    return tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, axis).to(tl.float32, bitcast=True)


@triton.jit
def round_size(size: tl.tensor, mantissa: tl.constexpr, normal: tl.constexpr, largest: tl.constexpr) -> tl.tensor:
    """Round a magnitude to a grid, as `elements.round_minifloat` does. NaN stays NaN."""
    size = tl.minimum(size, largest, propagate_nan=tl.PropagateNan.ALL)
    binade = (size.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    magic = tl.maximum(binade, normal) * (1 << (23 - mantissa))
    return (size + magic) - magic


@triton.jit
def round_signed(x: tl.tensor, mantissa: tl.constexpr, normal: tl.constexpr, largest: tl.constexpr) -> tl.tensor:
    sign = (x.to(tl.int32, bitcast=True) >> 31) << 31
    size = round_size(tl.abs(x), mantissa, normal, largest)
    return (size.to(tl.int32, bitcast=True) | sign).to(tl.float32, bitcast=True)


@triton.jit
def round_to_grid(x: tl.tensor, grid: tl.constexpr) -> tl.tensor:
    """Round to a `Grid`, as its `Element` does."""
    mantissa: tl.constexpr = grid[0]
    low: tl.constexpr = grid[2]
    high: tl.constexpr = grid[3]
    if mantissa < 0:
        nearest = tl.full(x.shape, low, tl.float32)
        for i in tl.static_range(1, 16):
            nearest = tl.where(x > (_IQ4[i - 1] + _IQ4[i]) / 2, _IQ4[i], nearest)
    else:
        # Only unsigned integers take NaN to a code.
        x = tl.where(x > 0.0, x, 0.0) if low == 0.0 else tl.where(x < low, low, x)
        nearest = round_signed(tl.where(x > high, high, x), mantissa, grid[1], high - low)
    return nearest


@triton.jit
def pick(x: tl.tensor, chosen: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Return the value along `axis` that is `chosen`, bit for bit, since registers cannot be indexed."""
    return tl.sum(tl.where(chosen, x.to(tl.int32, bitcast=True), 0), axis).to(tl.float32, bitcast=True)


@triton.jit
def round_e4m3(size: tl.tensor) -> tl.tensor:
    return round_size(size, 3, 2.0**-6, 448.0)


@triton.jit
def encode_e4m3(size: tl.tensor) -> tl.tensor:
    """Return the E4M3 byte of a finite magnitude, as int32."""
    size = round_e4m3(size)
    return tl.where(size < 2.0**-6, (size * 512.0).to(tl.int32), (size.to(tl.int32, bitcast=True) >> 20) - (120 << 3))


@triton.jit
def decode_e4m3(code: tl.tensor) -> tl.tensor:
    """Return the value of an E4M3 byte from 0 to 126."""
    return tl.where(code < 8, code.to(tl.float32) * 2.0**-9, ((code + (120 << 3)) << 20).to(tl.float32, bitcast=True))
