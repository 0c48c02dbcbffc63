"""Symmetric integers with a float scale for each group, as compressed-tensors stores them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from calibrators.formats.elements import Element, Integer
from calibrators.formats.weights import Slot, WeightFormat
from calibrators.numerics import FLOATS, divide

_CANDIDATES = 20


@dataclass(frozen=True)
class Int(WeightFormat):
    """Scales have the weight's own dtype, and codes are chosen against the rounded scale."""

    bits: int = 4
    group_size: int = 32

    name: ClassVar[str] = "int"
    scales_in_weight_dtype: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if type(self.bits) is not int or not 2 <= self.bits <= 8:
            raise ValueError(f"bits must be a whole number from 2 to 8; got {self.bits!r}")
        # Eight codes of any width fill whole bytes.
        if type(self.group_size) is not int or self.group_size < 8 or self.group_size % 8:
            raise ValueError(f"group_size must be a positive multiple of 8; got {self.group_size!r}")

    @property
    def label(self) -> str:
        return f"int{self.bits}/g{self.group_size}"

    @property
    def block(self) -> int:
        return self.group_size

    @property
    def element(self) -> Element:
        return Integer(self.bits)

    def layout(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        rows, cols = shape
        return {
            "codes": Slot((rows, cols * self.bits // 8), (torch.uint8,)),
            "scales": Slot((rows, cols // self.group_size), FLOATS),
        }

    def peak_scales(self, peaks: Tensor, tensor_scale: Tensor | None, dtype: torch.dtype) -> Tensor:
        scales = divide(peaks, (2**self.bits - 1) / 2).to(dtype)
        return torch.where(scales == 0, torch.finfo(dtype).eps, scales)

    def candidates(self, scales: Tensor) -> Iterator[Tensor]:
        # Coarser grids gain from more clipping: down to 0.375 of the scale at 2 bits, 0.75 at 4, 0.98 at 8.
        reach = 2.5 / (2 ** (self.bits - 1) + 2)
        low, high = 1 - reach, 1 + max(0.6 * reach, 0.08)
        for i in range(_CANDIDATES):
            moved = (scales.float() * (low + (high - low) * i / (_CANDIDATES - 1))).to(scales.dtype)
            yield torch.where((moved > 0) & moved.isfinite(), moved, scales)
