"""The base class of the activation formats. Each is defined beside the weight format whose grid it uses."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from calibrators import kernels
from calibrators.formats.elements import Element
from calibrators.numerics import divide, has_kernels, scale_for, split_padded, straight_through


@dataclass(frozen=True)
class ActivationFormat(ABC):
    """An activation format says how a serving kernel rounds an input or the KV cache. By default it is dynamic."""

    name: ClassVar[str]
    is_static: ClassVar[bool] = False  # it has a calibrated scale
    block: ClassVar[int] = 1  # the number that must divide the width
    element: ClassVar[Element]
    reach: ClassVar[float | None] = (
        None  # of a static scale that can be calibrated: the magnitude that a scale of 1 covers
    )

    def scale(self, amax: float) -> Tensor:
        """Return the float32 0-d scale of activations whose calibrated largest magnitude is `amax`."""
        if not 0 <= amax <= torch.finfo(torch.float32).max:
            raise ValueError(f"an activation amax must be finite and not negative; got {amax}")
        if self.reach is None:
            raise ValueError(f"{self.name} has no static input scale")
        # As ModelOpt does, an input that was always zero is given the element's range.
        return scale_for(amax or self.element.grid[3], self.reach)

    def fake_quantize(self, x: Tensor, scale: float | None = None) -> Tensor:
        """Round `[..., in]` as the kernel does, keeping the dtype. NaN stays NaN. Gradients pass straight through."""
        if x.numel() == 0:
            return x
        if self.is_static and (scale is None or not 0 < float(scale) < math.inf):
            raise ValueError(f"{self.name} activations need a finite, positive input scale; got {scale}")
        if x.shape[-1] % self.block:
            raise ValueError(f"{self.name} needs an input width that is a multiple of {self.block}; got {x.shape[-1]}")
        rounded = self._round(x.detach().reshape(-1, x.shape[-1]), 1.0 if scale is None else float(scale))
        return straight_through(x, rounded.reshape(x.shape))

    @abstractmethod
    def _round(self, x: Tensor, scale: float) -> Tensor:
        """Round `[tokens, in]` activations, and return them in their own dtype."""


class PeakScaled(ActivationFormat):
    """Each token, or each `group` of its values, is scaled by its own peak. The last group may be ragged."""

    least_peak: ClassVar[float]  # vLLM's
    group: ClassVar[int | None] = None

    def _round(self, x: Tensor, scale: float) -> Tensor:
        group = self.group or x.shape[1]
        if has_kernels(x):
            return kernels.tiled.simulate(x, self.element.grid, group, kernels.tiled.PEAK, self.least_peak)
        groups = split_padded(x.float(), group)
        steps = divide(groups.abs().amax(-1, keepdim=True).clamp_(min=self.least_peak), self.element.grid[3])
        return (self.element.round(groups / steps) * steps).flatten(1)[:, : x.shape[1]].to(x.dtype)
