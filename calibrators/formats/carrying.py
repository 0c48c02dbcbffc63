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
    """By the formats alone. The scales may yet stand in the way."""
    if isinstance(target, Nvfp4):
        return target.shares_tensor_scale and source.name in ("mxfp4", "nvfp4")
    return source.label == target.label and type(target).layout is type(source).layout


def carry(group: Sequence[Quantized], scheme: Scheme, shares_one_scale: bool = True) -> list[Carried]:
    """`group` is what an engine fuses, all in one format. Scales that `scheme` cannot have raise ValueError."""
    target = scheme.weights
    if group[0].scheme.weights.name == "mxfp4" and isinstance(target, Nvfp4):
        return _mxfp4_to_nvfp4(group, scheme, target)
    if isinstance(target, Nvfp4):
        _require_equal([one.tensor_scale for one in group])
        return [_within_floor(replace(one, scheme=scheme), one, one.scales.float(), target) for one in group]
    if target.has_one_scale and shares_one_scale:
        _require_equal([one.scales for one in group])
    needs_powers = isinstance(target, Fp8Block) and target.power_of_two_scales
    if needs_powers and any((one.scales.view(torch.int32) & _MANTISSA).any() for one in group):
        raise ValueError("their scales are no powers of two; recipe.power_of_two_scales=false would keep them")
    return [Carried(replace(one, scheme=scheme)) for one in group]


def covered_range(quantized: Quantized) -> float | None:
    """The magnitude that a scale for the whole tensor stands for."""
    if quantized.tensor_scale is not None:
        return quantized.tensor_scale.item() * E2M1_MAX * E4M3_MAX
    return quantized.scales.item() * E4M3_MAX if quantized.scheme.weights.has_one_scale else None


def _require_equal(scales: Sequence[Tensor | None]) -> None:
    values = {scale.item() for scale in scales if scale is not None}
    if len(values) > 1 or 0 in values:
        raise ValueError("engines need one positive tensor scale for a fused group, which the source lacks")


def _in_use(source: Quantized) -> Tensor:
    """Which blocks of four-bit floats hold anything but zeros of either sign."""
    return (source.codes & 0x77).unflatten(1, (source.scales.shape[1], -1)).amax(-1) > 0


def _mxfp4_to_nvfp4(group: Sequence[Quantized], scheme: Scheme, target: Nvfp4) -> list[Carried]:
    """The group's largest scale becomes 2**8, and both halves of a block get its power of two."""
    top = max(int((one.scales * _in_use(one)).max()) for one in group) or _BIAS
    if top <= _TOP_POWER:
        raise ValueError("their scales are too small for a float32 tensor scale")
    carried = []
    for one in group:
        tensor_scale = torch.tensor(2.0 ** (top - _BIAS - _TOP_POWER), device=one.codes.device)
        powers = (one.scales.int() - top + _TOP_POWER).clamp_(min=-_BIAS + 1, max=_TOP_POWER)
        wanted = (powers + _BIAS << 23).view(torch.float32)
        scales = wanted.repeat_interleave(2, dim=1).to(torch.float8_e4m3fn)
        carried.append(
            _within_floor(Quantized(scheme, one.shape, one.codes, scales, tensor_scale), one, wanted, target)
        )
    return carried


def _within_floor(kept: Quantized, source: Quantized, wanted: Tensor, target: Nvfp4) -> Carried:
    """`wanted` is the scale that each of the source's blocks needs. One below the lowest is rounded under that."""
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
