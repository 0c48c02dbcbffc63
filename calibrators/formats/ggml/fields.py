"""The fields of llama.cpp's blocks. Each writes `[blocks, bytes]` from a block's values, and reads them back.

The values are, by key: codes `q`, sub-block scales `s` and offsets `o`, all as unsigned bytes, and float16 `d` and `m`.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

Values = dict[str, Tensor]


class Field(Protocol):
    @property
    def nbytes(self) -> int: ...

    def write(self, values: Values) -> Tensor: ...

    def read(self, stored: Tensor, into: Values) -> None: ...


def interleave(values: Tensor, bits: int, run: int) -> Tensor:
    """Pack values so that each `run` bytes hold `run` values in their lowest bits, the next `run` above, and so on."""
    first, *rest = values.unflatten(-1, (-1, 8 // bits, run)).unbind(-2)
    for place, more in enumerate(rest, 1):
        first = first | (more << place * bits)
    return first.flatten(-2)


def deinterleave(stored: Tensor, bits: int, run: int) -> Tensor:
    runs = stored.unflatten(-1, (-1, run))
    return torch.stack([runs >> shift for shift in range(0, 8, bits)], -2).flatten(-3) & (1 << bits) - 1


@dataclass(frozen=True)
class Half:
    key: str
    nbytes: int = 2

    def write(self, values: Values) -> Tensor:
        return values[self.key].contiguous().view(torch.uint8)

    def read(self, stored: Tensor, into: Values) -> None:
        into[self.key] = stored.clone(memory_format=torch.contiguous_format).view(torch.float16)


@dataclass(frozen=True)
class Bits:
    """This field holds `bits` bits of each value, from bit `shift` up."""

    key: str
    nbytes: int
    bits: int
    run: int
    shift: int = 0

    def write(self, values: Values) -> Tensor:
        return interleave((values[self.key] >> self.shift) & (1 << self.bits) - 1, self.bits, self.run)

    def read(self, stored: Tensor, into: Values) -> None:
        part = deinterleave(stored, self.bits, self.run)
        part = part << self.shift if self.shift else part
        into[self.key] = into[self.key] | part if self.key in into else part


@dataclass(frozen=True)
class Signed:
    """This field stores as int8 the values that are held here plus 128."""

    key: str
    nbytes: int

    def write(self, values: Values) -> Tensor:
        return values[self.key] ^ 0x80

    def read(self, stored: Tensor, into: Values) -> None:
        into[self.key] = stored ^ 0x80


@dataclass(frozen=True)
class FourBitPairs:
    nbytes: int = 16

    def write(self, values: Values) -> Tensor:
        return values["s"] | (values["o"] << 4)

    def read(self, stored: Tensor, into: Values) -> None:
        into["s"], into["o"] = stored & 15, stored >> 4


@dataclass(frozen=True)
class SixBitPairs:
    """The first four scales and offsets have a byte each, whose top holds the top bits of the other four."""

    nbytes: int = 12

    def write(self, values: Values) -> Tensor:
        (s, later_s), (o, later_o) = values["s"].chunk(2, -1), values["o"].chunk(2, -1)
        return torch.cat([s | (later_s >> 4 << 6), o | (later_o >> 4 << 6), (later_s & 15) | (later_o << 4)], -1)

    def read(self, stored: Tensor, into: Values) -> None:
        s, o, later = stored.chunk(3, -1)
        into["s"] = torch.cat([s & 63, (later & 15) | (s >> 6 << 4)], -1)
        into["o"] = torch.cat([o & 63, (later >> 4) | (o >> 6 << 4)], -1)
