"""The number formats: stored weights to float32, and activations rounded as the kernels round them."""

import torch

E4M3_MAX, E2M1_MAX = 448.0, 6.0
_E2M1 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
_E4M3 = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
_FLOAT32_EXPONENT = 0x7F800000


def _nearest(x, mantissa_bits, smallest_normal, largest):
    """Round to a small float format. Ties go to the even neighbour, and anything too large saturates."""
    x = x.clamp(-largest, largest)
    binade = (x.view(torch.int32) & _FLOAT32_EXPONENT).view(torch.float32)
    step = binade.clamp_(min=smallest_normal).mul_(2.0**-mantissa_bits)
    return x.div_(step).round_().mul_(step)


def nearest_e4m3(x):
    return _nearest(x, 3, 2.0**-6, E4M3_MAX)


def to_e4m3(x):
    return x.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)


def from_e4m3(codes):
    return _look_up(_E4M3, codes)


def _look_up(table, codes):
    return table.index_select(0, codes.view(torch.uint8).flatten().int()).view(codes.shape)


def _nibbles(table, packed):
    """Unpack [..., n] bytes to [..., 2n] values of `table`, the low half of each byte first."""
    byte = torch.arange(256)
    pairs = torch.stack([table[byte & 15], table[byte >> 4]], dim=1)
    packed = packed.clone(memory_format=torch.contiguous_format).view(torch.uint8)  # an axis of 1 needs a stride of 1
    return pairs.index_select(0, packed.flatten().int()).view(*packed.shape[:-1], -1)


def _by_group(values, scales):
    """Multiply values [..., in] by their groups' scales [..., groups]."""
    return (values.unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]).flatten(-2)


def _from_e8m0(exponents):
    return torch.exp2(exponents.view(torch.uint8).float() - 127)


# Weights are [out, in], or [experts, out, in]. A scale for a whole matrix is a scalar, or [experts].


def fp8_weight(codes, scale):
    """Decode FP8 weights with one scale for the matrix, or one for each row."""
    return from_e4m3(codes) * scale.view(*codes.shape[:-2], -1, 1)


def int8_weight(codes, scales):
    return codes.float() * scales.view(*codes.shape[:-1], 1)


def fp8_block_weight(codes, scales):
    return _by_group(from_e4m3(codes), scales.repeat_interleave(128, dim=-2)[..., : codes.shape[-2], :])


def mxfp8_weight(codes, exponents):
    return _by_group(from_e4m3(codes), _from_e8m0(exponents))


def mxfp4_weight(packed, exponents):
    return _by_group(_nibbles(_E2M1, packed), _from_e8m0(exponents))


def nvfp4_weight(packed, scales, global_scale):
    return _by_group(_nibbles(_E2M1, packed), fp8_weight(scales, global_scale))


def int4_weight(packed, scales, zero_points=None):
    """Decode 4-bit integer weights. Zero points are packed down the columns."""
    values = _nibbles(torch.arange(16.0), packed).unflatten(-1, (scales.shape[-1], -1))
    zeros = 8 if zero_points is None else _nibbles(torch.arange(16.0), zero_points.mT).mT[..., None]
    return _by_group((values - zeros).flatten(-2), scales.float())


# Activations are [..., in].


def fp8_input(x, scale):
    return nearest_e4m3(x / scale).mul_(scale)


def fp8_token_input(x):
    return fp8_input(x, (_peaks(x) / E4M3_MAX).clamp_(min=1 / (E4M3_MAX * 512)))


def int8_token_input(x):
    peaks = _peaks(x).clamp_(min=1e-10)
    return (x * (127 / peaks)).round_().mul_(peaks / 127)


def mxfp4_input(x):
    groups = x.unflatten(-1, (-1, 32))
    steps = (_peaks(groups) / E2M1_MAX).log2().ceil().clamp(min=-126).exp2()
    return _nearest(groups / steps, 1, 1.0, E2M1_MAX).mul_(steps).flatten(-2)


def fp8_block_input(x):
    groups = x.unflatten(-1, (-1, 128))
    return fp8_input(groups, _peaks(groups).clamp_(min=1e-10) / E4M3_MAX).flatten(-2)


def mxfp8_input(x):
    groups = x.unflatten(-1, (-1, 32))
    exponents = (_peaks(groups) / E4M3_MAX).log2().ceil().clamp(min=-126)
    return fp8_input(groups, exponents.exp2()).flatten(-2)


def nvfp4_input(x, inverse_global_scale):
    groups = x.unflatten(-1, (-1, 16))
    steps = nearest_e4m3(_peaks(groups) / E2M1_MAX * inverse_global_scale) / inverse_global_scale
    return _nearest(groups / steps.where(steps > 0, 1.0), 1, 1.0, E2M1_MAX).mul_(steps).flatten(-2)


def _peaks(groups):
    return groups.abs().amax(-1, keepdim=True)
