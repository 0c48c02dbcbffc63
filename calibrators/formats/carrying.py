"""Carries the codes of matrices that are quantized already into a scheme, where no weight need change."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from calibrators.formats.elements import E2M1_MAX, E4M3_MAX
from calibrators.formats.fp8 import Fp8Block
from calibrators.formats.nvfp4 import Nvfp4
from calibrators.formats.scheme import Quantized, Scheme
from calibrators.formats.weights import WeightFormat

_BIAS, _TOP_POWER = 127, 8  # of an MX scale; E4M3's largest power of two
_MANTISSA = (1 << 23) - 1


class Carried(NamedTuple):
    quantized: Quantized
    rounded_blocks: int = 0  # of the source's blocks, those whose scales are too small for the scheme


def can_carry(source: WeightFormat, target: WeightFormat) -> bool:
    """Tell whether the formats allow it. `carry` may still refuse because of the scales."""
    if isinstance(target, Nvfp4):
        return target.shares_tensor_scale and source.name in ("mxfp4", "nvfp4")
    return source.label == target.label and type(target).layout is type(source).layout


def carry(group: Sequence[Quantized], scheme: Scheme, shares_one_scale: bool = True) -> list[Carried]:
    """Carry a fused group, all in one format, into `scheme`. Scales that it cannot store raise ValueError."""
    target = scheme.weights
    if group[0].scheme.weights.name == "mxfp4" and isinstance(target, Nvfp4):
        return _mxfp4_to_nvfp4(group, scheme, target)
    if isinstance(target, Nvfp4):
        _require_equal([part.tensor_scale for part in group])
        return [_within_floor(replace(part, scheme=scheme), part, part.scales.float(), target) for part in group]
    if target.has_one_scale and shares_one_scale:
        _require_equal([part.scales for part in group])
    needs_powers = isinstance(target, Fp8Block) and target.power_of_two_scales
    if needs_powers and any((part.scales.view(torch.int32) & _MANTISSA).any() for part in group):
        raise ValueError("their scales are no powers of two; recipe.power_of_two_scales=false would keep them")
    return [Carried(replace(part, scheme=scheme)) for part in group]


def covered_range(quantized: Quantized) -> float | None:
    """Return the magnitude that the scale of the whole tensor stands for, if there is such a scale."""
    if quantized.tensor_scale is not None:
        return quantized.tensor_scale.item() * E2M1_MAX * E4M3_MAX
    return quantized.scales.item() * E4M3_MAX if quantized.scheme.weights.has_one_scale else None


def _require_equal(scales: Sequence[Tensor | None]) -> None:
    values = {scale.item() for scale in scales if scale is not None}
    if len(values) > 1 or 0 in values:
        raise ValueError("engines need one positive tensor scale for a fused group, which the source lacks")


def _in_use(source: Quantized) -> Tensor:
    """Return a mask of the blocks of four-bit floats that hold anything but zeros of either sign."""
    return (source.codes & 0x77).unflatten(1, (source.scales.shape[1], -1)).amax(-1) > 0


def _mxfp4_to_nvfp4(group: Sequence[Quantized], scheme: Scheme, target: Nvfp4) -> list[Carried]:
    """Convert the scales: the group's largest becomes 2**8, and both halves of a block get its power of two."""
    top = max(int((part.scales * _in_use(part)).max()) for part in group) or _BIAS
    if top <= _TOP_POWER:
        raise ValueError("their scales are too small for a float32 tensor scale")
    carried = []
    for part in group:
        tensor_scale = torch.tensor(2.0 ** (top - _BIAS - _TOP_POWER), device=part.codes.device)
        powers = (part.scales.int() - top + _TOP_POWER).clamp_(min=-_BIAS + 1, max=_TOP_POWER)
        wanted = (powers + _BIAS << 23).view(torch.float32)
        scales = wanted.repeat_interleave(2, dim=1).to(torch.float8_e4m3fn)
        converted = Quantized(scheme, part.shape, part.codes, scales, tensor_scale)
        carried.append(_within_floor(converted, part, wanted, target))
    return carried


def _within_floor(kept: Quantized, source: Quantized, wanted: Tensor, target: Nvfp4) -> Carried:
    """Round again, under the lowest scale allowed, each block whose `wanted` scale is below that."""
    low = wanted < target.lowest_scale
    if not low.any():
        return Carried(kept)
    changed = low & _in_use(source)

    def spread(blocks: Tensor, like: Tensor) -> Tensor:
        return blocks.repeat_interleave(like.shape[1] // blocks.shape[1], dim=1)

    raised = kept.scales.view(torch.uint8).masked_fill(spread(low, kept.scales), target.lowest_code)
    again = kept.scheme.pack(source.dequantize(), raised.view(kept.scales.dtype), kept.tensor_scale)
    codes = torch.where(spread(changed, kept.codes), again.codes, kept.codes)
    return Carried(replace(again, codes=codes), int((changed & (wanted != 0)).sum()))  # zeros stay zeros
