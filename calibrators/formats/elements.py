"""The grids that single values are rounded to, and the bit stream that holds their codes. Plain torch."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from calibrators.numerics import IQ4_GRID, IQ4_VALUES, Grid, constant

E2M1_MAX = 6.0
E4M3_MAX = 448.0
_E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_IQ4_LEVELS = [sum(half > a + b for a, b in pairwise(IQ4_VALUES)) for half in range(-256, 256)]


@dataclass(frozen=True)
class Element(ABC):
    """A grid of 2**bits values. Rounding is to nearest, ties to the even code, and saturates."""

    bits: int

    @property
    def vector(self) -> int:
        """Return how many neighbouring weights are rounded as one."""
        return 1

    @property
    @abstractmethod
    def grid(self) -> Grid: ...

    @abstractmethod
    def round(self, x: Tensor) -> Tensor:
        """Return the grid value nearest to each float32 value, as float32."""

    def levels(self, x: Tensor) -> Tensor:
        """Return the index of the nearest grid value, counted from the lowest, as uint8."""
        return self.round(x).sub_(self.grid[2]).to(torch.uint8)

    def values(self, levels: Tensor) -> Tensor:
        """Return the grid values at the indices that `levels` gives."""
        return levels.float().add_(self.grid[2])

    def encode(self, x: Tensor) -> Tensor:
        """Round float32 `[rows, n]` to stored codes, `[rows, n * bits / 8]`. By default those are the levels."""
        return pack_bits(self.levels(x), self.bits)

    def decode(self, codes: Tensor) -> Tensor:
        """Decode stored codes `[rows, n * bits / 8]` to float32 `[rows, n]`."""
        return self.values(unpack_bits(codes, self.bits))


def round_minifloat(x: Tensor, mantissa_bits: int, smallest_normal: float, largest: float) -> Tensor:
    """Round by adding a power of two whose last place is the grid's spacing, so that the float32 adder rounds."""
    size = x.abs().clamp_(max=largest)
    binade = (size.view(torch.int32) & 0x7F800000).view(torch.float32)
    magic = binade.clamp_(min=smallest_normal).mul_(2.0 ** (23 - mantissa_bits))
    return size.add_(magic).sub_(magic).copysign_(x)


@dataclass(frozen=True)
class E2M1(Element):
    """Four-bit floats: 0, 0.5, 1, 1.5, 2, 3, 4, 6, and the sign in bit 3."""

    bits: int = 4

    grid = 1, 1.0, -E2M1_MAX, E2M1_MAX

    def round(self, x: Tensor) -> Tensor:
        return round_minifloat(x, 1, 1.0, E2M1_MAX)

    def encode(self, x: Tensor) -> Tensor:
        size = self.round(x).abs_()
        index = torch.minimum(torch.minimum(size * 2, size + 2), size / 2 + 4)
        return pack_bits(index.add_(x < 0, alpha=8).to(torch.uint8), 4)

    def decode(self, codes: Tensor) -> Tensor:
        # Code 8 decodes to +0, as in ModelOpt.
        values = constant([*_E2M1_VALUES, *(0.0 - v for v in _E2M1_VALUES)], torch.float32, codes.device)
        return values[unpack_bits(codes, 4).int()]


@dataclass(frozen=True)
class E4M3(Element):
    """Eight-bit floats, `torch.float8_e4m3fn`."""

    bits: int = 8

    grid = 3, 2.0**-6, -E4M3_MAX, E4M3_MAX

    def round(self, x: Tensor) -> Tensor:
        return round_minifloat(x, 3, 2.0**-6, E4M3_MAX)

    def encode(self, x: Tensor) -> Tensor:
        return x.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)

    def decode(self, codes: Tensor) -> Tensor:
        return codes.float()


class Integer(Element):
    """Signed integers, stored plus 2**(bits - 1)."""

    @property
    def grid(self) -> Grid:
        return 8, 256.0, -(2.0 ** (self.bits - 1)), 2.0 ** (self.bits - 1) - 1

    def round(self, x: Tensor) -> Tensor:
        return x.round().clamp_(*self.grid[2:])


class Unsigned(Element):
    """Integers from 0 up. NaN, which a step of zero can give, rounds to 0."""

    @property
    def grid(self) -> Grid:
        return 8, 256.0, 0.0, 2.0**self.bits - 1

    def round(self, x: Tensor) -> Tensor:
        return torch.where(x > 0, x, 0.0).clamp_(max=(1 << self.bits) - 1).round_()


@dataclass(frozen=True)
class FromMinusOne(Integer):
    """llama.cpp's Q2_0 grid: -1, 0, 1 and 2."""

    bits: int = 2

    grid = 8, 256.0, -1.0, 2.0


@dataclass(frozen=True)
class Odd(Element):
    """Odd multiples of a unit, from 1 up. A tie goes to the even level."""

    unit: float = 1.0

    @property
    def grid(self) -> Grid:
        return -1, 0.0, self.unit, self.unit * ((2 << self.bits) - 1)  # no kernel rounds to it

    def round(self, x: Tensor) -> Tensor:
        return self.values(self.levels(x))

    def levels(self, x: Tensor) -> Tensor:
        return Unsigned(self.bits).levels((x / self.unit - 1) / 2)

    def values(self, levels: Tensor) -> Tensor:
        return levels.float().mul_(2 * self.unit).add_(self.unit)


@dataclass(frozen=True)
class Nonlinear(Element):
    """llama.cpp's IQ4 grid. A tie goes down."""

    bits: int = 4

    grid = IQ4_GRID

    def round(self, x: Tensor) -> Tensor:
        return self.values(self.levels(x))

    def levels(self, x: Tensor) -> Tensor:
        # The points midway between its values are all multiples of a half.
        halves = (x * 2).ceil_().nan_to_num_(-256).clamp_(-256, 255).add_(256).int()
        return _looked_up(constant(_IQ4_LEVELS, torch.uint8, x.device), halves)

    def values(self, levels: Tensor) -> Tensor:
        return _looked_up(constant(IQ4_VALUES, torch.float32, levels.device), levels.int())


def _looked_up(table: Tensor, places: Tensor) -> Tensor:
    return table.index_select(0, places.flatten()).view(places.shape)


def pack_bits(values: Tensor, bits: int) -> Tensor:
    """Pack uint8 `[rows, n]` into `[rows, n * bits / 8]`. A row is a little-endian stream of its values."""
    if bits == 8:
        return values
    if bits == 4:
        return values[:, 0::2] | (values[:, 1::2] << 4)
    lanes = torch.arange(8, device=values.device)
    words = (values.unflatten(1, (-1, 8)).long() << (lanes * bits)).sum(-1, keepdim=True)
    return ((words >> (lanes[:bits] * 8)) & 0xFF).to(torch.uint8).flatten(1)


def unpack_bits(stream: Tensor, bits: int) -> Tensor:
    """Undo `pack_bits`."""
    if bits == 8:
        return stream
    if bits == 4:
        return torch.stack((stream & 15, stream >> 4), dim=-1).flatten(1)
    lanes = torch.arange(8, device=stream.device)
    words = (stream.unflatten(1, (-1, bits)).long() << (lanes[:bits] * 8)).sum(-1, keepdim=True)
    return ((words >> (lanes * bits)) & ((1 << bits) - 1)).to(torch.uint8).flatten(1)
