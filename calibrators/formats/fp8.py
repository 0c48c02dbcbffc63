"""FP8: E4M3 codes under a float32 scale for the tensor, or for each 128 x 128 tile."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad

from calibrators import kernels
from calibrators.formats.activations import ActivationFormat, PeakScaled
from calibrators.formats.elements import E4M3, E4M3_MAX, Element
from calibrators.formats.weights import Slab, Slot, WeightFormat
from calibrators.numerics import SMALLEST_SCALE, divide, has_kernels, ordered_sum, scale_for

# A float grid repeats each octave, so these clip a little or move the grid within one.
_FACTORS = (0.875, 0.9375, 1.0625, 1.125, 1.25, 1.5, 1.75)
_TILE = 128
_SMALLEST_TILE_PEAK = 1e-4  # DeepGEMM's, in per_block_cast_to_fp8


class E4M3Format(WeightFormat):
    """The base class of the formats with E4M3 codes."""

    element = E4M3()

    def candidates(self, scales: Tensor) -> Iterator[Tensor]:
        return (scales * factor for factor in _FACTORS)


class Fp8(E4M3Format):
    """One scale serves the whole matrix."""

    name: ClassVar[str] = "fp8"
    has_one_scale: ClassVar[bool] = True
    block = 1

    def layout(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"codes": Slot(tuple(shape), (torch.float8_e4m3fn,)), "scales": Slot((), (torch.float32,))}

    def peak_scales(self, peaks: Tensor, tensor_scale: Tensor | None, dtype: torch.dtype) -> Tensor:
        return divide(peaks, E4M3_MAX).clamp_(min=SMALLEST_SCALE)

    def max_scales(self, weight: Tensor, amax: float) -> Tensor:
        return scale_for(amax, E4M3_MAX).to(weight.device)

    def tile(self, shape: tuple[int, ...]) -> tuple[int, int]:
        return shape[0], shape[1]

    def tiles(self, x: Tensor) -> Tensor:
        return x.flatten()

    def slabs(self, weight: Tensor, size: int | None = None) -> Iterator[Slab]:
        return ((rows, ...) for rows, _ in super().slabs(weight, size))

    def independent_slabs(self, weight: Tensor) -> Iterator[Slab]:
        yield slice(None), ...

    def errors(self, weight: Tensor, steps: Tensor) -> Tensor:
        # Tile by tile, so that no float32 sum grows long.
        return ordered_sum(Fp8Block().errors(weight, steps.expand(_grid(weight.shape))).flatten())


@dataclass(frozen=True)
class Fp8Block(E4M3Format):
    """One scale serves each 128 x 128 tile, as in ModelOpt's FP8_PB_WO. Edge tiles may be ragged.

    With `power_of_two_scales`, DeepGEMM's requantizing, on Hopper and Blackwell, changes no weight.
    """

    power_of_two_scales: bool = False

    name: ClassVar[str] = "fp8_block"
    tile_rows: ClassVar[int] = _TILE
    block = _TILE

    def __post_init__(self) -> None:
        if not isinstance(self.power_of_two_scales, bool):
            raise ValueError(f"power_of_two_scales must be true or false; got {self.power_of_two_scales!r}")

    def layout(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        return {"codes": Slot(tuple(shape), (torch.float8_e4m3fn,)), "scales": Slot(_grid(shape), (torch.float32,))}

    def peak_scales(self, peaks: Tensor, tensor_scale: Tensor | None, dtype: torch.dtype) -> Tensor:
        if self.power_of_two_scales:
            bits = divide(peaks.clamp(min=_SMALLEST_TILE_PEAK), E4M3_MAX).view(torch.int32)
            return (((bits - 1) >> 23) + 1 << 23).view(torch.float32)
        return torch.where(peaks == 0, 1.0, divide(peaks, E4M3_MAX).clamp_(min=SMALLEST_SCALE))

    def candidates(self, scales: Tensor) -> Iterator[Tensor]:
        if self.power_of_two_scales:
            return iter([torch.where(scales * E4M3_MAX < 2 * _SMALLEST_TILE_PEAK, scales, scales / 2)])
        return super().candidates(scales)

    def tiles(self, x: Tensor) -> Tensor:
        down, across = _grid(x.shape)
        padded = pad(x, (0, -x.shape[1] % _TILE, 0, -x.shape[0] % _TILE))
        return padded.reshape(down, _TILE, across, _TILE).transpose(1, 2).flatten(2)

    def untile(self, tiles: Tensor, shape: tuple[int, ...]) -> Tensor:
        padded = tiles.unflatten(2, (_TILE, _TILE)).transpose(1, 2).reshape(len(tiles) * _TILE, -1)
        return padded[: shape[0], : shape[1]]


class Fp8Activations(ActivationFormat):
    """One calibrated scale serves all tokens."""

    name: ClassVar[str] = "fp8"
    is_static: ClassVar[bool] = True
    element: ClassVar[Element] = E4M3()
    reach: ClassVar[float] = E4M3_MAX

    def _round(self, x: Tensor, scale: float) -> Tensor:
        if has_kernels(x):
            return kernels.tiled.simulate(x, E4M3().grid, x.shape[1], kernels.tiled.STATIC, scale)
        return (E4M3().round(divide(x.float(), scale)) * scale).to(x.dtype)


class Fp8GroupActivations(PeakScaled):
    name: ClassVar[str] = "fp8_block"
    element: ClassVar[Element] = E4M3()
    least_peak: ClassVar[float] = 1e-10  # as in per_token_group_quant_fp8
    group: ClassVar[int] = _TILE


def _grid(shape: tuple[int, ...]) -> tuple[int, int]:
    return -(-shape[0] // _TILE), -(-shape[1] // _TILE)
