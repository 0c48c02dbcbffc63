"""Integers with a float scale for each group, as compressed-tensors stores them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from calibrators.formats.elements import E4M3, E4M3_MAX, Element, Integer
from calibrators.formats.search import Search, Tensors
from calibrators.formats.trials import float_grid, least_step
from calibrators.formats.weights import Slot, WeightFormat
from calibrators.kernels.rule import PEAK, RANGE_WITH_ZERO_POINT, Rule, Trial
from calibrators.numerics import FLOATS, divide

_CANDIDATES = 20
# What the search cuts off each end of a group's range, in steps.
_TRIMS = (-0.2, 0.1, 0.4, 0.7, 1.1)
_LEAST_FRACTION = 1 / 8  # below it, vLLM's scales lose bits
_ROW_MOVES = (0, -1, 1, -2, 2, -3, -4, -5)


def float_scales(steps: Tensor, dtype: torch.dtype) -> Tensor:
    """Round steps to `dtype`. As in compressed-tensors, a scale that rounds to zero becomes the dtype's epsilon."""
    scales = steps.to(dtype)
    return torch.where(scales == 0, torch.finfo(dtype).eps, scales)


@dataclass(frozen=True)
class GroupedIntegers(WeightFormat):
    """The base class of the layouts of scheme `int`: codes of `bits` bits, in groups that share a scale."""

    bits: int = 4
    group_size: int = 32

    name: ClassVar[str] = "int"
    scales_in_weight_dtype: ClassVar[bool] = True

    def __post_init__(self) -> None:
        # Eight codes of any width fill whole bytes.
        if type(self.group_size) is not int or self.group_size < 8 or self.group_size % 8:
            raise ValueError(f"group_size must be a positive multiple of 8; got {self.group_size!r}")

    @property
    def block(self) -> int:
        return self.group_size

    @property
    def element(self) -> Element:
        return Integer(self.bits)


class Int(GroupedIntegers):
    """Scales have the weight's own dtype, and codes are chosen against the rounded scale."""

    def __post_init__(self) -> None:
        if type(self.bits) is not int or not 2 <= self.bits <= 8:
            raise ValueError(f"bits must be a whole number from 2 to 8; got {self.bits!r}")
        super().__post_init__()

    @property
    def label(self) -> str:
        return f"int{self.bits}/g{self.group_size}"

    def layout(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        rows, cols = shape
        return {
            "codes": Slot((rows, cols * self.bits // 8), (torch.uint8,)),
            "scales": Slot((rows, cols // self.group_size), FLOATS),
        }

    def peak_scales(self, peaks: Tensor, tensor_scale: Tensor | None, dtype: torch.dtype) -> Tensor:
        return float_scales(divide(peaks, (2**self.bits - 1) / 2), dtype)

    def candidates(self, scales: Tensor) -> Iterator[Tensor]:
        for factor in self._factors():
            moved = (scales.float() * factor).to(scales.dtype)
            yield torch.where((moved > 0) & moved.isfinite(), moved, scales)

    def _factors(self) -> list[float]:
        # Coarser grids gain from more clipping: down to 0.375 of the scale at 2 bits, 0.75 at 4, 0.98 at 8.
        reach = 2.5 / (2 ** (self.bits - 1) + 2)
        low, high = 1 - reach, 1 + max(0.6 * reach, 0.08)
        return [low + (high - low) * i / (_CANDIDATES - 1) for i in range(_CANDIDATES)]

    def trials(self, dtype: torch.dtype) -> tuple[Rule, float]:
        tried = tuple(Trial((2**self.bits - 1) / 2 / factor) for factor in (1.0, *self._factors()))
        return Rule(PEAK, tried, grid := float_grid(dtype)), least_step(grid)


class AsymmetricInt(Int):
    """A weight is `(code - zero point) * scale`. In `WeightFormat`'s methods a "scale" is that pair, on a last axis."""

    needs_search: ClassVar[bool] = True

    @property
    def label(self) -> str:
        return f"int{self.bits}_asym/g{self.group_size}"

    def layout(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        plain = super().layout(shape)
        return plain | {"zero_points": Slot(plain["scales"].shape, (torch.int8,))}

    def trials(self, dtype: torch.dtype) -> tuple[Rule, float]:
        top, grid = 2**self.bits - 1, float_grid(dtype)
        # The zero point is whole, so each step is tried with the three around the best one.
        tried = [Trial(top + 2 * trim, trim=trim + move) for trim in _TRIMS for move in (0, -1, 1)]
        tried += [Trial(top + 2 * trim + 0.3, trim=trim + 0.15) for trim in _TRIMS]
        return Rule(RANGE_WITH_ZERO_POINT, (Trial(top), *tried), grid, self.element.grid), least_step(grid)

    def stored_scales(self, scales: Tensor, tensor_scale: Tensor | None, dtype: torch.dtype) -> Tensor:
        steps, offsets = scales.unbind(-1)
        return self._with_zero_points(steps, -offsets / steps, dtype)

    def _with_zero_points(self, steps: Tensor, zeros: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.stack((float_scales(steps, dtype), self.element.round(zeros).to(dtype)), -1)

    def steps(self, scales: Tensor, tensor_scale: Tensor | None) -> Tensor:
        return scales[..., 0].float()

    def max_scales(self, weight: Tensor, amax: float) -> Tensor:
        parts = (self.tiles(weight[rows].float()) for rows, _ in self.slabs(weight))
        return torch.cat([self._covering(part, weight.dtype) for part in parts])

    def _covering(self, tiles: Tensor, dtype: torch.dtype) -> Tensor:
        """Apply compressed-tensors' rule, which widens the range to hold zero."""
        low, high = tiles.amin(-1).clamp_(max=0), tiles.amax(-1).clamp_(min=0)
        steps = divide(high - low, 2**self.bits - 1)
        return self._with_zero_points(steps, self.element.grid[2] - (low / steps).nan_to_num_(0.0), dtype)

    def pack(self, weight: Tensor, scales: Tensor, tensor_scale: Tensor | None) -> Tensors:
        codes = weight.new_empty(self.layout(weight.shape)["codes"].shape, dtype=torch.uint8)
        for rows, scale_rows in self.slabs(weight):
            steps, zero_points = scales[scale_rows].float().split(1, -1)
            codes[rows] = self.element.encode((self.tiles(weight[rows].float()) / steps + zero_points).flatten(1))
        return {"codes": codes, "scales": scales[..., 0].contiguous(), "zero_points": scales[..., 1].to(torch.int8)}

    def decode(self, stored: Tensors, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        weight = torch.empty(shape, dtype=dtype, device=stored["codes"].device)
        for rows, scale_rows in self.slabs(weight):
            values = self.tiles(self.element.decode(stored["codes"][rows]))
            values.sub_(stored["zero_points"][scale_rows, :, None])
            weight[rows] = values.mul_(stored["scales"][scale_rows, :, None]).flatten(1)
        return weight


@dataclass(frozen=True)
class Int4UnderRows(Int):
    """W4A8's weights are stored as `Int`. vLLM's kernel rounds each scale to an E4M3 fraction of its row's top."""

    group_size: int = 128

    name: ClassVar[str] = "int4_under_rows"
    label = "w4a8"
    needs_search: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if (self.bits, self.group_size) != (4, 128):
            raise ValueError("w4a8 has 4 bits in groups of 128, and no other")

    def decode(self, stored: Tensors, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        scales = stored["scales"].float()
        units = _row_units(scales.abs().amax(1, keepdim=True))
        served = E4M3().round(E4M3().round(scales / units) / 8) * (units * 8)
        return super().decode(stored | {"scales": served}, shape, dtype)

    def search(self, weight: Tensor, amax: float, energy: Tensor | None = None) -> Search:
        free = super().search(weight, amax).least_error(weight, energy)
        top = free.amax(1, keepdim=True)
        unit, least = _row_units(top).expand_as(free), torch.where(free == top, E4M3_MAX, _LEAST_FRACTION)
        rule = Rule(PEAK, tuple(Trial((2**self.bits - 1) / 2, move) for move in _ROW_MOVES), E4M3.grid)
        return _FractionsOfRow(self.element, self.block, rule, torch.stack((unit, unit, least)), self, weight.dtype)


def _row_units(largest: Tensor) -> Tensor:
    return divide(largest, E4M3_MAX).clamp_(min=1 / (E4M3_MAX * 512))


@dataclass(frozen=True, eq=False)
class _FractionsOfRow(Search):
    """Offers only steps that the kernel leaves as they are. The group that sets a row's unit has no choice."""

    weights: Int4UnderRows
    dtype: torch.dtype

    def pack(self, weight: Tensor, scales: Tensor) -> Tensors:
        return self.weights.pack(weight, scales, None) | {"scales": float_scales(scales, self.dtype)}
