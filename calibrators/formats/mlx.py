"""The float formats as MLX has them, with the bytes of `mx.quantize` under `max`."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

from calibrators import kernels
from calibrators.formats.elements import E2M1_MAX, E4M3
from calibrators.formats.mx import Mxfp4, Mxfp8, covering_exponents
from calibrators.formats.nvfp4 import Nvfp4
from calibrators.formats.weights import Slot, Tensors
from calibrators.numerics import divide, has_kernels


@dataclass(frozen=True)
class SingleLevelNvfp4(Nvfp4):
    """NVFP4 without a tensor scale. Its smallest non-zero weight is 2**-10, so small weights underflow."""

    variant: Literal["mlx"] = "mlx"

    shares_tensor_scale: ClassVar[bool] = False

    def layout(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {field: slot for field, slot in super().layout(shape).items() if field != "tensor_scale"}

    def tensor_scale(self, amax: float, device: torch.device) -> None:
        return None

    def plain(self, weight: Tensor, amax: float) -> Tensors:
        """Quantize as MLX does: unlike in `max_scales`, a scale may round to zero. Its block's codes are then zero."""
        if self.scale_floor:
            return super().plain(weight, amax)
        if has_kernels(weight):
            scales = kernels.nvfp4.choose_scales(weight, 1.0, 0, search=False)
        else:
            scales = E4M3().encode(divide(self._peaks(weight), E2M1_MAX))
        stored = self.pack(weight, scales, None)
        stored["codes"].view(torch.int64).masked_fill_(scales.view(torch.uint8) == 0, 0)
        return stored


@dataclass(frozen=True)
class MlxMxfp4(Mxfp4):
    """The scale is the smallest that does not clip."""

    variant: Literal["mlx"] = "mlx"

    reach: ClassVar[float] = E2M1_MAX

    def peak_scales(self, peaks: Tensor, tensor_scale: Tensor | None, dtype: torch.dtype) -> Tensor:
        return covering_exponents(peaks, E2M1_MAX)


@dataclass(frozen=True)
class MlxMxfp8(Mxfp8):
    variant: Literal["mlx"] = "mlx"
