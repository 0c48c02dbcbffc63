"""What every activation format provides. Each stands beside the weight format whose grid it shares."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from calibrators.numerics import straight_through


@dataclass(frozen=True)
class ActivationFormat(ABC):
    """How a serving kernel rounds a matrix's input, or attention its KV cache. The default scales on the fly."""

    name: ClassVar[str]
    is_static: ClassVar[bool] = False  # it has a calibrated scale
    block: ClassVar[int] = 1  # the number that must divide the width

    def scale(self, amax: float) -> Tensor:
        """The float32 0-d scale of activations whose calibrated largest magnitude is `amax`."""
        if not 0 <= amax <= torch.finfo(torch.float32).max:
            raise ValueError(f"an activation amax must be finite and not negative; got {amax}")
        return self._scale(amax)

    def fake_quantize(self, x: Tensor, scale: float | None = None) -> Tensor:
        """`[..., in]` as the kernel sees it, in the same dtype. NaN stays NaN, and gradients pass straight through."""
        if x.numel() == 0:
            return x
        if self.is_static and (scale is None or not 0 < float(scale) < math.inf):
            raise ValueError(f"{self.name} activations need a finite, positive input scale; got {scale}")
        if x.shape[-1] % self.block:
            raise ValueError(f"{self.name} needs an input width that is a multiple of {self.block}; got {x.shape[-1]}")
        rounded = self._round(x.detach().reshape(-1, x.shape[-1]), 1.0 if scale is None else float(scale))
        return straight_through(x, rounded.reshape(x.shape))

    def _scale(self, amax: float) -> Tensor:
        raise ValueError(f"{self.name} has no static input scale")

    @abstractmethod
    def _round(self, x: Tensor, scale: float) -> Tensor:
        """`fake_quantize` on `[tokens, in]`."""
