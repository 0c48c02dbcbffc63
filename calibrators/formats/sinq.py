"""SINQ's layout of scheme `int`: weight = (code - zero) * group scale * column scale.

A group is `group_size` neighbours in a row. A band is the rows that share their column scales: all of them under 1D
tiling, `group_size` of them under 2D. Here, values of groups are `[out, groups across]` and values of columns are
`[bands, in]`; only `store` and `decode` know the stored order.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from calibrators import kernels
from calibrators.formats.integer import GroupedIntegers
from calibrators.formats.weights import Slot, Tensors
from calibrators.numerics import divide, has_kernels

# By bits: the word that codes are packed into, and how many it holds.
WORDS = {
    2: (torch.uint8, 4),
    3: (torch.int32, 10),
    4: (torch.uint8, 2),
    5: (torch.int32, 6),
    6: (torch.int32, 5),
    8: (torch.uint8, 1),
}
NARROWEST_RANGE = 1e-4
_BUCKET = 32  # group scales that share one 8-bit grid
_HALF = (torch.float16,)
_BYTE = (torch.uint8,)


class Rounded(NamedTuple):
    """uint8 codes `[out, in]`, and the float32 scale and zero of each group."""

    codes: Tensor
    scales: Tensor
    zeros: Tensor


@dataclass(frozen=True)
class SinqInt(GroupedIntegers):
    """`offsets` are the zeros. With `aux`, they and `scales` are bytes that stand for `byte * step + low`."""

    group_size: int = 64
    tiling: str = "1D"
    aux: bool = True

    def __post_init__(self) -> None:
        if type(self.bits) is not int or self.bits not in WORDS:
            raise ValueError(f"SINQ stores codes of {', '.join(map(str, WORDS))} bits; got {self.bits!r}")
        super().__post_init__()
        if self.tiling not in ("1D", "2D"):
            raise ValueError(f"tiling must be '1D' or '2D'; got {self.tiling!r}")
        if type(self.aux) is not bool:
            raise ValueError(f"aux must be True or False; got {self.aux!r}")

    @property
    def label(self) -> str:
        return f"sinq{self.bits}/g{self.group_size}{'/2D' if self.tiling == '2D' else ''}{'' if self.aux else '/fp16'}"

    def band(self, shape: tuple[int, ...]) -> int:
        """Return the number of rows in a band."""
        return shape[0] if self.tiling == "1D" else self.group_size

    def check_shape(self, shape: tuple[int, ...]) -> None:
        super().check_shape(shape)
        if shape[0] % self.band(shape):
            raise ValueError(f"2D tiling needs a number of rows that is a multiple of {self.block}; got {shape[0]}")

    def scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the stored shape of the group scales and zeros, once they are floats."""
        groups = math.prod(shape) // self.block
        return (groups, 1) if self.tiling == "1D" else (groups // self.block, self.block, 1)

    def layout(self, shape: tuple[int, ...]) -> dict[str, Slot]:
        groups, (word, count) = math.prod(shape) // self.block, WORDS[self.bits]
        columns = (1, shape[1]) if self.tiling == "1D" else (groups // self.block, 1, self.block)
        slots = {"codes": Slot((-(-groups // count), self.block), (word,)), "column_scales": Slot(columns, _HALF)}
        if not self.aux:
            return slots | dict.fromkeys(("scales", "offsets"), Slot(self.scale_shape(shape), _HALF))
        # Stock SINQ cannot write a count that 32 does not divide, but it reads buckets of any size.
        bucket = math.gcd(groups, _BUCKET)
        slots |= {"scales": Slot((bucket, groups // bucket), _BYTE), "offsets": Slot((groups, 1), _BYTE)}
        slots |= dict.fromkeys(("scale_steps", "scale_lows"), Slot((1, groups // bucket), _HALF))
        return slots | dict.fromkeys(("offset_steps", "offset_lows"), Slot((1, 1), _HALF))

    def peak_scales(self, peaks: Tensor, tensor_scale: Tensor | None, dtype: torch.dtype) -> Tensor:
        raise ValueError(f"only calibrator sinq fills {self.label}")

    def plain(self, weight: Tensor, amax: float) -> Tensors:
        """Round without balancing the rows and columns. A budget estimates a matrix's damage by this."""
        weight = weight.half().float().contiguous()
        rows, columns = self.unit_factors(weight)
        return self.store(self.round(weight, rows, columns), columns)

    def unit_factors(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return the group and column factors that leave a weight as it is."""
        return torch.ones_like(weight[:, :: self.block]), torch.ones_like(weight[:: self.band(weight.shape)])

    def has_kernels(self, weight: Tensor) -> bool:
        """Tell whether the kernels can be used. They take only whole vectors of 16."""
        return has_kernels(weight) and self.block % 16 == 0

    def round(self, weight: Tensor, rows: Tensor, columns: Tensor) -> Rounded:
        """Divide a float32 weight by its column and group factors, and spread each group over all the codes."""
        top = 2**self.bits - 1
        # A nearly constant group has its zero far off the grid. That overflows float16, or with `aux` coarsens every
        # zero of the matrix, since they share one 8-bit grid. The range of such a group is stretched to reach 0.
        reach = 128 if self.aux else 2048 - top
        if self.has_kernels(weight):
            return Rounded(*kernels.sinq.round_groups(weight, rows, columns, top, reach, NARROWEST_RANGE))
        groups = self.tiles(by_columns(weight, columns, Tensor.div)) / rows[..., None]
        low, high = groups.amin(-1), groups.amax(-1)
        position = low / divide((high - low).clamp(min=NARROWEST_RANGE), top)
        low, high = low.masked_fill(position > reach, 0), high.masked_fill(position < -top - reach, 0)
        steps = divide((high - low).clamp(min=NARROWEST_RANGE), top)
        zeros = -(low / steps).round()
        codes = groups.div_(steps[..., None]).add_(zeros[..., None]).round_().clamp_(0, top)
        return Rounded(codes.to(torch.uint8).flatten(1), steps * rows, zeros)

    def expand(self, rounded: Rounded, columns: Tensor) -> Tensor:
        """Return the float32 weights that unpacked codes stand for."""
        groups = (self.tiles(rounded.codes) - rounded.zeros[..., None]).mul_(rounded.scales[..., None])
        return by_columns(groups.flatten(1), columns, Tensor.mul_)

    def store(self, rounded: Rounded, columns: Tensor) -> Tensors:
        shape = tuple(rounded.codes.shape)
        layout = self.layout(shape)
        fields = {"column_scales": columns.half().view(layout["column_scales"].shape)}
        for kind, values in (("scale", rounded.scales), ("offset", rounded.zeros)):
            if self.tiling == "2D":
                values = values.unflatten(0, (-1, self.block)).mT
            stored = values.half().reshape(layout[f"{kind}s"].shape).contiguous()
            if self.aux:
                stored, fields[f"{kind}_steps"], fields[f"{kind}_lows"] = _to_bytes(stored)
            fields[f"{kind}s"] = stored
        return {"codes": self._pack(rounded.codes)} | fields

    def decode(self, stored: Tensors, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        height, width = shape
        scales, zeros = (self._group_values(stored, shape, kind) for kind in ("scale", "offset"))
        columns = stored["column_scales"].float().reshape(-1, width)
        weight = torch.empty(shape, dtype=dtype, device=columns.device)
        count = WORDS[self.bits][1]
        if self.has_kernels(weight):
            kernels.sinq.decode(stored["codes"], self.bits, count, scales, zeros, columns, weight)
            return weight
        slabs = [(stored["codes"] >> self.bits * place) & (2**self.bits - 1) for place in reversed(range(count))]
        codes = torch.cat([slab.to(torch.uint8) for slab in slabs]).flatten()[: height * width].view(height, width)
        return weight.copy_(self.expand(Rounded(codes, scales, zeros), columns))

    def _group_values(self, stored: Tensors, shape: tuple[int, ...], kind: str) -> Tensor:
        values = stored[f"{kind}s"]
        if self.aux:  # in float16, as stock SINQ does it
            values = values * stored[f"{kind}_steps"] + stored[f"{kind}_lows"]
        if self.tiling == "2D":
            values = values.reshape(-1, shape[1] // self.block, self.block).mT
        return values.float().reshape(shape[0], -1).contiguous()

    def _pack(self, codes: Tensor) -> Tensor:
        """Pack codes into words. The groups are cut into a slab for each code of a word, the first in the top bits."""
        slot, count = self.layout(codes.shape)["codes"], WORDS[self.bits][1]
        words = torch.zeros(slot.shape, dtype=slot.dtypes[0], device=codes.device)
        for index, slab in enumerate(codes.view(-1, self.block).split(len(words))):
            words[: len(slab)].add_(slab, alpha=1 << self.bits * (count - 1 - index))
        return words


def by_columns(weight: Tensor, columns: Tensor, operation: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Apply `[bands, in]` factors to an `[out, in]` matrix."""
    return operation(weight.unflatten(0, (len(columns), -1)), columns[:, None]).flatten(0, 1)


def _to_bytes(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Put each column of float16 `values` on an 8-bit grid. Return the bytes, the steps and the lowest values."""
    lows = values.amin(0, keepdim=True)
    above = values - lows
    steps = divide(above.amax(0, keepdim=True).float(), 255).half()
    return (above / steps).round_().clamp_(0, 255).nan_to_num_(0).to(torch.uint8), steps, lows
