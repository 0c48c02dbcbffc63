"""Eight-bit weights with one scale for each row, and the activations that go with them: one scale for each token."""

from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor

from calibrators.formats.activations import PeakScaled
from calibrators.formats.elements import E4M3, E4M3_MAX, Element, Integer
from calibrators.formats.fp8 import E4M3Format
from calibrators.formats.integer import float_scales
from calibrators.formats.weights import Slot, WeightFormat
from calibrators.numerics import FLOATS, divide

_CLIPS = (0.8, 0.85, 0.9, 0.93, 0.96, 0.98, 1.02)
_SHIFTS = tuple(2 ** (step / 16) for step in range(16))  # a float grid repeats each octave


class _ByRow(WeightFormat):
    """As in compressed-tensors, scales have the weight's own dtype."""

    scales_in_weight_dtype: ClassVar[bool] = True
    code_dtype: ClassVar[torch.dtype]
    reach: ClassVar[float]  # the code that a row's peak is given
    block = 1

    def layout(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"codes": Slot(tuple(shape), (self.code_dtype,)), "scales": Slot((shape[0], 1), FLOATS)}

    def peak_scales(self, peaks: Tensor, tensor_scale: Tensor | None, dtype: torch.dtype) -> Tensor:
        return float_scales(divide(peaks, self.reach), dtype)

    def tile(self, shape: tuple[int, ...]) -> tuple[int, int]:
        return 1, shape[1]

    def tiles(self, x: Tensor) -> Tensor:
        return x[:, None]


class Fp8Rows(_ByRow, E4M3Format):
    name: ClassVar[str] = "fp8_rows"
    code_dtype: ClassVar[torch.dtype] = torch.float8_e4m3fn
    reach: ClassVar[float] = E4M3_MAX

    def shifts(self, scales: Tensor) -> Tensor:
        return torch.stack([(scales.float() * factor).to(scales.dtype) for factor in _SHIFTS])


class Int8Rows(_ByRow):
    name: ClassVar[str] = "int8_rows"
    code_dtype: ClassVar[torch.dtype] = torch.uint8
    reach: ClassVar[float] = 127.5
    element = Integer(8)

    def candidates(self, scales: Tensor) -> Iterator[Tensor]:
        return (float_scales(scales.float() * factor, scales.dtype) for factor in _CLIPS)


class Fp8TokenActivations(PeakScaled):
    name: ClassVar[str] = "fp8_token"
    element: ClassVar[Element] = E4M3()
    least_peak: ClassVar[float] = 1 / 512


class Int8TokenActivations(PeakScaled):
    name: ClassVar[str] = "int8_token"
    element: ClassVar[Element] = Integer(8)
    least_peak: ClassVar[float] = 1e-10
