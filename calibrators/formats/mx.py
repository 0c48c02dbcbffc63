"""The microscaling formats: a power of two, stored as its exponent plus 127, for each 32 codes."""

from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import Tensor

from calibrators import kernels
from calibrators.formats.activations import ActivationFormat
from calibrators.formats.elements import E2M1, E4M3, E4M3_MAX, Element
from calibrators.formats.fp8 import E4M3Format
from calibrators.formats.trials import LARGEST_STEP
from calibrators.formats.weights import Slot, WeightFormat
from calibrators.kernels.rule import PEAK, Rule, Trial
from calibrators.numerics import divide, has_kernels

_LEAST_POWER = 2.0**-126
# The exponents to try, below the peak's. A larger one offers no grid point that the block can use and does not have.
_DOWN = (1, 2)


def covering_exponents(peaks: Tensor, largest: float) -> Tensor:
    """Return the smallest stored powers of two under which no peak passes `largest`."""
    # ceil(log2(x)) read from the bits: a library's log2 rounds differently from machine to machine.
    bits = divide(peaks, largest).view(torch.int32)
    return torch.where(bits <= 1 << 22, 0, ((bits - 1) >> 23) + 1).clamp_(max=255).to(torch.uint8)


class Microscaled(WeightFormat):
    """The base class of the MX formats."""

    block = 32
    reach: ClassVar[float]  # a block's peak, in steps, is at most this

    def layout(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        rows, cols = shape
        dtype = torch.float8_e4m3fn if self.bits == 8 else torch.uint8
        return {
            "codes": Slot((rows, cols * self.bits // 8), (dtype,)),
            "scales": Slot((rows, cols // 32), (torch.uint8,)),
        }

    def candidates(self, scales: Tensor) -> Iterator[Tensor]:
        return (scales.clamp(min=down) - down for down in _DOWN)

    def trials(self, dtype: torch.dtype) -> tuple[Rule, float]:
        powers = 0, _LEAST_POWER, 0.0, LARGEST_STEP  # rounding to these goes up at 1.5 times a power
        return Rule(PEAK, tuple(Trial(self.reach / 1.5 * 2**down) for down in (0, *_DOWN)), powers), _LEAST_POWER

    def stored_scales(self, scales: Tensor, tensor_scale: Tensor | None, dtype: torch.dtype) -> Tensor:
        return (scales.view(torch.int32) >> 23).to(torch.uint8)

    def steps(self, scales: Tensor, tensor_scale: Tensor | None) -> Tensor:
        # Byte 0 is 2**-127, a subnormal float32. Byte 255, the format's NaN, gives infinity: nothing finite decodes.
        return (scales.int() << 23).clamp_(min=1 << 22).view(torch.float32)


class Mxfp8(Microscaled, E4M3Format):
    """The codes are E4M3, under the smallest scale that does not clip."""

    name: ClassVar[str] = "mxfp8"
    reach: ClassVar[float] = E4M3_MAX

    def peak_scales(self, peaks: Tensor, tensor_scale: Tensor | None, dtype: torch.dtype) -> Tensor:
        return covering_exponents(peaks, E4M3_MAX)


class Mxfp4(Microscaled):
    """The codes are E2M1. As in compressed-tensors, a block's peak lands in [3.5, 7)."""

    name: ClassVar[str] = "mxfp4"
    element = E2M1()
    reach: ClassVar[float] = 7.0

    def peak_scales(self, peaks: Tensor, tensor_scale: Tensor | None, dtype: torch.dtype) -> Tensor:
        exponents = (peaks.view(torch.int32) + (1 << 21)) >> 23  # a mantissa of 1.75 or more carries
        return (exponents - 2).clamp_(min=0).to(torch.uint8)


class _MicroscaledActivations(ActivationFormat):
    """Each block gets the smallest power of two that does not clip, on the fly."""

    block: ClassVar[int] = 32

    def _round(self, x: Tensor, scale: float) -> Tensor:
        if has_kernels(x):
            return kernels.tiled.simulate(x, self.element.grid, self.block, kernels.tiled.POWER_OF_TWO)
        blocks = x.float().unflatten(1, (-1, self.block))
        steps = Mxfp8().steps(covering_exponents(blocks.abs().amax(-1, keepdim=True), self.element.grid[3]), None)
        return (self.element.round(blocks / steps) * steps).flatten(1).to(x.dtype)


class Mxfp8Activations(_MicroscaledActivations):
    name: ClassVar[str] = "mxfp8"
    element: ClassVar[Element] = E4M3()


class Mxfp4Activations(_MicroscaledActivations):
    """This is FlashInfer's rule. compressed-tensors' own simulation lets a peak clip, as `Mxfp4` does."""

    name: ClassVar[str] = "mxfp4"
    element: ClassVar[Element] = E2M1()
