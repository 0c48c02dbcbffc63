"""The base class of the weight formats, and the torch reference that is built from what a format describes.

A weight is `element value * step`. One step serves a tile of the matrix, and comes from that tile's stored scale
and, in some formats, a scale for the whole tensor. A format describes its element grid and its scales; packing,
decoding and measuring follow from that, and a format overrides them only to call a kernel of its own.

A format may add an offset to each tile. Its stored "scale" is then a pair, on a last axis. A calibrator that is to work
with every format asks it for a `Search`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from types import EllipsisType
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from calibrators import kernels
from calibrators.formats.elements import Element
from calibrators.formats.search import Search, Tensors, select
from calibrators.kernels.rule import PEAK, Rule, Trial
from calibrators.numerics import constant, has_kernels, ordered_sum, split_padded, straight_through

Slab = tuple[slice, slice | EllipsisType]

# Weights handled at a time, which bounds temporaries: to stay in a CPU's cache, or to hide the cost of a launch.
_CACHED_SLAB = 1 << 18
_LARGE_SLAB = 1 << 24
_SETTLED_RUN = 32  # columns that a solver takes together, where no block says how many
_ONLY_THE_UNIT = Rule(PEAK, (Trial(1.0),), (0, 1.0, 0.0, 1.0))


class Slot(NamedTuple):
    """A stored tensor's shape, and the dtypes that it may have; the first is the usual one."""

    shape: tuple[int, ...]
    dtypes: tuple[torch.dtype, ...]


@dataclass(frozen=True)
class WeightFormat(ABC):
    """A weight format says how a matrix is stored. Its dataclass fields are its options."""

    name: ClassVar[str]
    shares_tensor_scale: ClassVar[bool] = False  # the parts of a fused matrix need the same second-level scale
    has_one_scale: ClassVar[bool] = False  # for the whole matrix, and no other
    scales_in_weight_dtype: ClassVar[bool] = False
    tile_rows: ClassVar[int] = 1
    has_scales: ClassVar[bool] = True
    needs_search: ClassVar[bool] = False  # a tile's stored scale is not just its step, so `mse` goes through `search`

    @property
    def label(self) -> str:
        return self.name

    @property
    def bits(self) -> int:
        return self.element.bits

    @property
    @abstractmethod
    def block(self) -> int:
        """Return the number that must divide the input width."""

    @property
    @abstractmethod
    def element(self) -> Element:
        """Return the grid of the codes."""

    @property
    def has_short_blocks(self) -> bool:
        """Tell whether each row has several scales of its own."""
        return self.tile_rows == 1 and self.block > 1

    @abstractmethod
    def layout(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        """Describe the fields of `Quantized` that an `[out, in]` matrix has."""

    def nbytes(self, shape: tuple[int, ...]) -> int:
        """Count the bytes of the codes and all weight scales. Scales kept in the weight's dtype count as 16 bits."""
        return sum(math.prod(slot.shape) * slot.dtypes[0].itemsize for slot in self.layout(shape).values())

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Raise ValueError unless a weight of this shape can be stored."""
        if len(shape) != 2 or min(shape) < 1:
            raise ValueError(f"a weight must be a non-empty [out, in] matrix; got shape {list(shape)}")
        if self.tile_rows == 1 and shape[1] % self.block:
            raise ValueError(
                f"{self.label} needs an input width that is a multiple of {self.block}; got {shape[1]}. "
                "Choose a scheme whose block divides it"
            )

    def check(self, shape: tuple[int, ...], tensors: Tensors) -> None:
        """Raise ValueError unless the tensors fit the layout, so that a damaged file never reaches a kernel."""
        self.check_shape(shape)
        layout = self.layout(shape)
        for field in tensors.keys() - layout.keys():
            raise ValueError(f"{self.label} has no {field}")
        for field, slot in layout.items():
            tensor = tensors.get(field)
            if tensor is None or tensor.shape != slot.shape or tensor.dtype not in slot.dtypes:
                given = "none" if tensor is None else f"{tensor.dtype} {list(tensor.shape)}"
                wanted = f"{' or '.join(map(str, slot.dtypes))} {list(slot.shape)}"
                raise ValueError(f"{self.label} {list(shape)} needs {field} of {wanted}; got {given}")

    # Scales

    def tensor_scale(self, amax: float, device: torch.device) -> Tensor | None:
        """Return the second-level scale of a tensor whose largest magnitude is `amax`, if the format has one."""
        return None

    @abstractmethod
    def peak_scales(self, peaks: Tensor, tensor_scale: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Return the stored scales for tiles with these largest magnitudes (float32), in a weight of `dtype`."""

    def candidates(self, scales: Tensor) -> Iterator[Tensor]:
        """Yield other stored scales that are worth trying, given those of `peak_scales`."""
        return iter(())

    def trials(self, dtype: torch.dtype) -> tuple[Rule, float]:
        """Return the rule for the scales that a `Search` tries in a short block, and its least step, in units."""
        raise NotImplementedError(f"{self.label} has no rule for searching its blocks' scales")

    def stored_scales(self, scales: Tensor, tensor_scale: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Turn the float32 scales of that rule into stored ones, for a weight of `dtype`."""
        return scales.to(dtype)

    def shifts(self, scales: Tensor) -> Tensor | None:
        """Return row scales `[candidates, out, 1]` that clip nothing and are as fine as `scales`, which come first."""
        return None

    def steps(self, scales: Tensor, tensor_scale: Tensor | None) -> Tensor:
        """Turn stored scales into the float32 multipliers of the element values."""
        return scales.float()

    def search(self, weight: Tensor, amax: float, energy: Tensor | None = None) -> Search:
        """Settle what several blocks share, with each column counting by its `energy`, and offer the other choices."""
        if self.has_short_blocks:
            return BlockSearch.of(self, weight, amax)
        scales, (rows, columns) = self.max_scales(weight, amax), self.tile(weight.shape)
        size = math.gcd(columns, weight.shape[1], _SETTLED_RUN)
        steps = torch.atleast_2d(self.steps(scales, None)).repeat_interleave(rows, 0)[: len(weight)]
        units = _settled_units(steps.repeat_interleave(columns // size, 1))
        return _Settled(self.element, size, _ONLY_THE_UNIT, units, self, scales)

    def max_scales(self, weight: Tensor, amax: float) -> Tensor:
        """Return the stored scales that follow from each tile's largest magnitude."""
        tensor_scale = self.tensor_scale(amax, weight.device)
        peaks = (self._peaks(weight[rows]) for rows, _ in self.slabs(weight, _LARGE_SLAB))
        return torch.cat([self.peak_scales(part, tensor_scale, weight.dtype) for part in peaks])

    def _peaks(self, weight: Tensor) -> Tensor:
        if not has_kernels(weight):
            return self.tiles(weight).abs().amax(-1).float()
        rows, columns = self.tile(weight.shape)
        peaks = kernels.tiled.peaks(weight, columns)
        return peaks if rows == 1 else torch.stack([part.amax(0) for part in peaks.split(rows)])

    def exact_scales(self, weight: Tensor, amax: float) -> Tensor | None:
        """Return the scales of least squared error, if the format has a search of its own that beats `candidates`."""
        return None

    # Geometry

    def column_order(self, width: int) -> Tensor | None:
        """Return the order of the columns along which blocks run, or None if it is the weight's own order."""
        return None

    def tile(self, shape: tuple[int, ...]) -> tuple[int, int]:
        """Return how many rows and columns share a scale in a matrix of this shape."""
        return self.tile_rows, self.block

    def tiles(self, x: Tensor) -> Tensor:
        """Reshape `[rows, in]` to `[*scales' shape, values that share a scale]`."""
        return x.unflatten(1, (-1, self.block))

    def untile(self, tiles: Tensor, shape: tuple[int, ...]) -> Tensor:
        """Undo `tiles`."""
        return tiles.reshape(shape)

    def slabs(self, weight: Tensor, size: int | None = None) -> Iterator[Slab]:
        """Yield runs of rows of about `size` weights, each as (index into the weight, index into its scales)."""
        size = size or (_CACHED_SLAB if weight.is_cpu else _LARGE_SLAB)
        count = max(1, size // (weight.shape[1] * self.tile_rows))
        for first in range(0, -(-weight.shape[0] // self.tile_rows), count):
            yield slice(first * self.tile_rows, (first + count) * self.tile_rows), slice(first, first + count)

    def independent_slabs(self, weight: Tensor) -> Iterator[Slab]:
        """Yield runs of rows that share no scale with each other."""
        return self.slabs(weight, _LARGE_SLAB)

    # Weights

    def plain(self, weight: Tensor, amax: float) -> Tensors:
        """Quantize as the format's own tool does. This is calibrator `max`."""
        return self.pack(weight, self.max_scales(weight, amax), self.tensor_scale(amax, weight.device))

    def pack(self, weight: Tensor, scales: Tensor, tensor_scale: Tensor | None) -> Tensors:
        """Round `weight` to the nearest codes under the given stored scales."""
        slot = self.layout(weight.shape)["codes"]
        codes = torch.empty(slot.shape, dtype=slot.dtypes[0], device=weight.device)
        stored = {"codes": codes, "scales": scales} | ({} if tensor_scale is None else {"tensor_scale": tensor_scale})
        self.check(tuple(weight.shape), stored)
        if self._has_kernels(weight):
            self._pack_by_kernel(weight, stored)
            return stored
        for rows, scale_rows in self.slabs(weight):
            part = weight[rows].float()
            scaled = self.tiles(part) / self.steps(scales[scale_rows], tensor_scale)[..., None]
            codes[rows] = self.element.encode(self.untile(scaled, part.shape))
        return stored

    def fake_quantize(self, weight: Tensor, scales: Tensor, tensor_scale: Tensor | None) -> Tensor:
        """Return what `pack` and `decode` make of the weight. Gradients pass straight through."""
        exact = weight.detach()
        return straight_through(weight, self.decode(self.pack(exact, scales, tensor_scale), exact.shape, exact.dtype))

    def decode(self, stored: Tensors, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Return the `[out, in]` weights that tensors stand for. They must have passed `check`."""
        weight = torch.empty(shape, dtype=dtype, device=stored["codes"].device)
        if self._has_kernels(weight):
            self._decode_by_kernel(stored, weight)
            return weight
        for rows, scale_rows in self.slabs(weight):
            values = self.element.decode(stored["codes"][rows])
            steps = self.steps(stored["scales"][scale_rows], stored.get("tensor_scale"))
            weight[rows] = self.untile(self.tiles(values) * steps[..., None], values.shape)
        return weight

    def _has_kernels(self, weight: Tensor) -> bool:
        return has_kernels(weight) and self.element.grid in kernels.tiled.GRIDS

    def _pack_by_kernel(self, weight: Tensor, into: Tensors) -> None:
        for rows, scale_rows in self.slabs(weight, _LARGE_SLAB):
            steps = self.steps(into["scales"][scale_rows], into.get("tensor_scale"))
            kernels.tiled.pack(weight[rows], steps, self.tile(weight.shape), self.element.grid, into["codes"][rows])

    def _decode_by_kernel(self, stored: Tensors, into: Tensor) -> None:
        for rows, scale_rows in self.slabs(into, _LARGE_SLAB):
            steps = self.steps(stored["scales"][scale_rows], stored.get("tensor_scale"))
            kernels.tiled.decode(stored["codes"][rows], steps, self.tile(into.shape), self.element.grid, into[rows])

    def errors(self, weight: Tensor, steps: Tensor) -> Tensor:
        """Return each tile's squared rounding error, float64, with the same bits on any device. Offsets are ignored."""
        # Measured in steps, where the squares neither overflow nor vanish.
        if self._has_kernels(weight):
            runs = kernels.tiled.errors(weight, steps, self.tile(weight.shape), self.element.grid)
        else:
            parts = [self._run_errors(weight[rows], steps[scale_rows]) for rows, scale_rows in self.slabs(weight)]
            runs = torch.cat(parts)
        if self.tile_rows > 1:
            runs = ordered_sum(split_padded(runs.T, self.tile_rows)).T
        return runs * steps.double().square()

    def _run_errors(self, weight: Tensor, steps: Tensor) -> Tensor:
        """Return the error of each row of each tile, `[rows, tiles across]`, added up as the kernel's 16 lanes do."""
        scaled = self.untile(self.tiles(weight.float()) / steps[..., None], weight.shape)
        squares = (scaled - self.element.round(scaled)).square_()
        lanes = split_padded(split_padded(squares, self.tile(weight.shape)[1]), 16)
        return ordered_sum(reduce(torch.add, lanes.unbind(-2)))


@dataclass(frozen=True, eq=False)
class BlockSearch(Search):
    """This search is for formats in which each block has a stored scale of its own."""

    weights: WeightFormat
    tensor_scale: Tensor | None
    dtype: torch.dtype

    @classmethod
    def of(cls, weights: WeightFormat, weight: Tensor, amax: float) -> Self:
        (rule, least), tensor_scale = weights.trials(weight.dtype), weights.tensor_scale(amax, weight.device)
        units = constant((1.0, 1.0, least), torch.float32, weight.device)
        if tensor_scale is not None:
            units[0] = tensor_scale
        return cls(weights.element, weights.block, rule, units, weights, tensor_scale, weight.dtype)

    def pack(self, weight: Tensor, scales: Tensor) -> Tensors:
        stored = self.weights.stored_scales(scales, self.tensor_scale, self.dtype)
        return self.weights.pack(weight, stored.contiguous(), self.tensor_scale)


def _settled_units(steps: Tensor) -> Tensor:
    return torch.cat((steps[None], steps.new_ones((2, *steps.shape))))


@dataclass(frozen=True, eq=False)
class _Settled(Search):
    """Scales cover whole rows or more, so only the codes are left to choose."""

    weights: WeightFormat
    scales: Tensor

    def shifted(self, pick: Callable[[Tensor], Tensor]) -> Search:
        if (candidates := self.weights.shifts(self.scales)) is None:
            return self
        scales = select(candidates, pick(self.weights.steps(candidates, None)[..., 0]))
        return replace(
            self, scales=scales, units=_settled_units(self.weights.steps(scales, None).expand_as(self.units[0]))
        )

    def least_error(self, weight: Tensor, energy: Tensor | None = None) -> Tensor:
        return self.units[0]

    def pack(self, weight: Tensor, scales: Tensor) -> Tensors:
        return self.weights.pack(weight, self.scales, None)
