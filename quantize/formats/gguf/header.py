"""A GGUF file's header.

The `gguf` package's reader maps the whole file, which a hub's is not here, and spends seconds on a vocabulary.
"""

import math
import struct
from dataclasses import dataclass, replace
from typing import Any

import torch
from gguf import GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType, dequantize

from calibrators.formats import SCHEMES
from quantize.errors import QuantizeError
from quantize.formats.gguf.type_codes import TENSOR_TYPES, TYPE_NAMES
from quantize.jsonfile import Json
from quantize.source.files import Files
from quantize.source.tensors import Stored, nbytes

PLAIN_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16, "i32": torch.int32}
_FIRST_READ, _LARGEST_HEADER, _MOST_ENTRIES, _MOST_VALUES = 2**24, 2**28, 100_000, 4_000_000
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))


@dataclass(frozen=True)
class GgufTensor:
    kind: str  # llama.cpp's type, in lower case
    shape: tuple[int, ...]  # of its values, slowest axis first
    stored: Any  # a `Stored`, unless it has `parts`. Floats are as they are; blocks are bytes, in a last axis to suit
    parts: tuple[str, ...] = ()  # the tensors in the file that it is made of, if it is not one of them
    rows_of_each: tuple[int, int] | None = None  # if it has only these rows of each expert in `stored`

    def rows(self, start: int, stop: int, name: str) -> "GgufTensor":
        """Return some rows of this matrix, or of each in this stack. It is called `name`."""
        if len(self.shape) == 3:
            return GgufTensor(
                self.kind, (self.shape[0], stop - start, self.shape[2]), self.stored, (name,), (start, stop)
            )
        stored = replace(self.stored.member(start), shape=(stop - start, *self.stored.shape[1:]))
        return GgufTensor(self.kind, (stop - start, *self.shape[1:]), stored, (name,))

    def member(self, index: int) -> "GgufTensor":
        """Return one expert of a stack."""
        member = GgufTensor(self.kind, self.shape[1:], self.stored.member(index))
        return member.rows(*self.rows_of_each, self.parts[0]) if self.rows_of_each else member

    def values(self) -> torch.Tensor:
        """Decode it with the `gguf` package, which knows the types that are not written here."""
        if self.kind in PLAIN_TYPES:
            return self.stored.read().float()
        if self.kind.upper() not in GGMLQuantizationType.__members__:  # newer than the package, and written here
            codes = self.stored.read().flatten(0, -2)
            rows = SCHEMES[self.kind].weights.decode({"codes": codes}, (len(codes), self.shape[-1]), torch.float32)
            return rows.view(self.shape)
        try:
            return torch.from_numpy(dequantize(self.stored.read().numpy(), GGMLQuantizationType[self.kind.upper()]))
        except NotImplementedError as error:
            raise QuantizeError(f"The GGUF model has {self.kind} tensors, which cannot be decoded.") from error


@dataclass(frozen=True)
class Header:
    metadata: Json
    tensors: dict[str, GgufTensor]
    types: dict[str, str]  # of each key, such as UINT32 or ARRAY of STRING
    flaws: tuple[str, ...]  # in the file's layout: we can read it, and llama.cpp will not


class _Cursor:
    """Reads a header's values in turn, and fetches more of the file when it has to."""

    def __init__(self, files: Files, file: str) -> None:
        self._files, self._file, self.at, self._array_values = files, file, 0, 0
        self._data = files.head(file, min(_FIRST_READ, files.sizes[file]))

    def skip(self, count: int) -> int:
        start, self.at = self.at, self.at + count
        if self.at > len(self._data):
            if self.at > min(self._files.sizes[self._file], _LARGEST_HEADER):
                raise ValueError(f"its header is cut off, or longer than {_LARGEST_HEADER >> 20} MiB")
            self._data = self._files.head(self._file, min(2 * self.at, self._files.sizes[self._file]))
        return start

    def numbers(self, form: str) -> tuple[Any, ...]:
        start = self.skip(struct.calcsize(f"<{form}"))
        return struct.unpack_from(f"<{form}", self._data, start)

    def string(self) -> str:
        start = self.skip(8)
        start = self.skip(int.from_bytes(self._data[start : self.at], "little"))
        return self._data[start : self.at].decode("utf-8", "backslashreplace")

    def value(self) -> tuple[Any, str]:
        """Read a key's value, and the name of its type."""
        (kind,) = self.numbers("I")
        if kind != GGUFValueType.ARRAY:
            return self._values(kind, 1)[0], GGUFValueType(kind).name
        kind, count = self.numbers("IQ")
        self._array_values += count
        if kind == GGUFValueType.ARRAY or self._array_values > _MOST_VALUES:
            raise ValueError(f"it has a nested array, or arrays of over {_MOST_VALUES:,} values")
        return self._values(kind, count), f"ARRAY of {GGUFValueType(kind).name}"

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self.string() for _ in range(count)]
        return list(self.numbers(f"{count}{_NUMBERS[kind]}"))


def byte_shape(kind: str, shape: tuple[int, ...]) -> tuple[int, ...]:
    _, block, block_bytes = TENSOR_TYPES[kind]
    return *shape[:-1], shape[-1] // block * block_bytes


def read_gguf(files: Files, file: str) -> Header:
    try:
        return _read(files, file)
    except (ValueError, KeyError, TypeError, ZeroDivisionError) as error:
        cause = error if isinstance(error, ValueError) else f"its header is malformed ({error!r})"
        raise QuantizeError(f"{file} in {files.name} cannot be read: {cause}. Download or copy it again.") from error


def _read(files: Files, file: str) -> Header:
    cursor = _Cursor(files, file)
    magic, version, tensor_count, key_count = cursor.numbers("4sIQQ")
    if magic != b"GGUF" or version not in (2, 3):
        raise ValueError("it is no little-endian GGUF file of version 2 or 3")
    if max(tensor_count, key_count) > _MOST_ENTRIES:
        raise ValueError(f"it lists over {_MOST_ENTRIES:,} tensors or keys")
    typed = {cursor.string(): cursor.value() for _ in range(key_count)}
    metadata = {key: value for key, (value, _) in typed.items()}
    entries = []
    for _ in range(tensor_count):
        name, (axes,) = cursor.string(), cursor.numbers("I")
        if not 1 <= axes <= 4:
            raise ValueError(f"{name} has {axes} axes")
        sizes, (code, offset) = cursor.numbers(f"{axes}Q"), cursor.numbers("IQ")
        entries.append((name, sizes[::-1], code, offset))
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    start, tensors, end, has_gaps = cursor.at + -cursor.at % alignment, {}, 0, False
    for name, shape, code, offset in entries:
        if (kind := TYPE_NAMES.get(code)) is None:
            raise ValueError(f"{name} has the unknown type {code}")
        held = shape if kind in PLAIN_TYPES else byte_shape(kind, shape)
        stored = Stored(files, file, start + offset, PLAIN_TYPES.get(kind, torch.uint8), held)
        if shape[-1] % TENSOR_TYPES[kind].block or not math.prod(shape) or name in tensors:
            raise ValueError(f"{name} is listed twice, or its shape {list(shape)} does not fit {kind}")
        if stored.offset + nbytes(stored) > files.sizes[file]:
            raise ValueError(f"it is cut off before the end of {name}")
        tensors[name] = GgufTensor(kind, shape, stored)
        has_gaps, end = has_gaps or offset != end, offset + nbytes(stored) + -nbytes(stored) % alignment
    flaws = [] if len(typed) == key_count else [f"{file} lists a key twice"]
    if has_gaps:
        flaws.append(f"the tensors in {file} do not follow each other as they are listed")
    return Header(metadata, tensors, {key: name for key, (_, name) in typed.items()}, tuple(flaws))
