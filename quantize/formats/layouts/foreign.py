"""Quantized matrices in number formats that can be decoded here, but not made."""

from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from calibrators import Quantized
from calibrators.formats.integer import Int
from calibrators.formats.scheme import Scheme
from quantize.source.derived import Fetched


@dataclass(frozen=True)
class ForeignWeights(Int):
    """Tells reports the bits of a code and the columns that share a scale. It takes no part in decoding."""

    name: ClassVar[str] = "foreign"

    def __post_init__(self) -> None:
        """Accept any group size. A scale for each row counts as a group of 1."""


class ForeignQuantized(Quantized):
    """A matrix whose tensors do not have the layout of its scheme, so that it has a decoder of its own."""

    def in_scheme_layout(self) -> Quantized | None:
        """Return the same codes and scales as its scheme lays them out, or None if that scheme cannot hold them."""
        return None


@dataclass(frozen=True, eq=False)
class _Decodable(ForeignQuantized):
    decode: Fetched = field(kw_only=True)

    def __post_init__(self) -> None:
        """Skip the check of the layout: `decode` holds the stored tensors, and `codes` only tells the device."""

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.decode(self.codes.device).to(dtype)


def decodable(scheme: Scheme, shape: tuple[int, ...], decode: Fetched) -> Quantized:
    """Return a quantized matrix of which nothing is known but how to decode it."""
    empty = torch.empty(0, dtype=torch.uint8)
    return _Decodable(scheme, shape, empty, empty, decode=decode)
