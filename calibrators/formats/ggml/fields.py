"""The fields of llama.cpp's blocks. Each writes `[blocks, bytes]` from a block's values, and reads them back.

The values are, by key: codes `q`, sub-block scales `s` and offsets `o`, all as unsigned bytes, and float16 `d` and `m`.
In a codebook type `q` holds entries, and `n` says what is negative: eight weights to a value, or IQ1's shift.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Protocol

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
        # `contiguous` would leave any stride on a last axis of length 1, which `view` refuses.
        return values[self.key].clone(memory_format=torch.contiguous_format).view(torch.uint8)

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


class Part(NamedTuple):
    """`repeats` values in a row, each with `bits` bits from bit `shift` up."""

    key: str
    repeats: int
    bits: int
    shift: int = 0


@dataclass(frozen=True)
class Words:
    """This field is a run of little-endian words, each of which holds its `parts` from the lowest bit up."""

    nbytes: int
    parts: tuple[Part, ...]

    @property
    def _bits(self) -> int:
        return sum(part.repeats * part.bits for part in self.parts)

    def _places(self, device: torch.device) -> Iterator[tuple[Part, Tensor]]:
        ends = accumulate(part.repeats * part.bits for part in self.parts)
        for part, end in zip(self.parts, ends, strict=True):
            yield part, torch.arange(end - part.repeats * part.bits, end, part.bits, dtype=torch.int32, device=device)

    def write(self, values: Values) -> Tensor:
        pieces = (
            ((values[key].int() >> shift) & (1 << bits) - 1).unflatten(-1, (-1, repeats)) << places
            for (key, repeats, bits, shift), places in self._places(values["q"].device)
        )
        words = torch.cat(list(pieces), -1).sum(-1, keepdim=True, dtype=torch.int32)
        stored = words.view(torch.uint8)[..., : -(-self._bits // 8)].flatten(-2)
        return stored if self._bits >= 8 else interleave(stored, self._bits, 1)

    def read(self, stored: Tensor, into: Values) -> None:
        stored = stored if self._bits >= 8 else deinterleave(stored, self._bits, 1)
        by_word = stored.unflatten(-1, (-1, -(-self._bits // 8)))
        words = torch.nn.functional.pad(by_word, (0, 4 - by_word.shape[-1])).contiguous().view(torch.int32)
        for (key, _, bits, shift), places in self._places(stored.device):
            piece = ((words >> places) & (1 << bits) - 1).flatten(-2) << shift
            into[key] = into[key] | piece if key in into else piece


@dataclass(frozen=True)
class Alternating:
    """This field takes `run` bytes from each of two fields in turn."""

    fields: tuple[Field, Field]
    run: int

    @property
    def nbytes(self) -> int:
        return sum(field.nbytes for field in self.fields)

    def write(self, values: Values) -> Tensor:
        return torch.cat([field.write(values).unflatten(-1, (-1, self.run)) for field in self.fields], -1).flatten(-2)

    def read(self, stored: Tensor, into: Values) -> None:
        for field, runs in zip(self.fields, stored.unflatten(-1, (-1, 2, self.run)).unbind(-2), strict=True):
            field.read(runs.flatten(-2), into)


@dataclass(frozen=True)
class ScatteredHalf:
    """This field is `words`, whose part `d` takes the float16 four bits at a time."""

    words: Words

    @property
    def nbytes(self) -> int:
        return self.words.nbytes

    def write(self, values: Values) -> Tensor:
        return self.words.write(values | {"d": deinterleave(Half("d").write(values), 4, 1)})

    def read(self, stored: Tensor, into: Values) -> None:
        self.words.read(stored, into)
        Half("d").read(interleave(into["d"].byte(), 4, 1), into)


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
