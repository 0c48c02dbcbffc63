"""A GGUF file's header.

The `gguf` package's reader maps the whole file, which a hub's is not here, and spends seconds on a vocabulary.
"""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from quantize.errors import QuantizeError
from quantize.jsonfile import Json
from quantize.source.files import Files
from quantize.source.tensors import Stored, nbytes

FLOAT_TYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
_FIRST_READ, _LARGEST_HEADER, _MOST_ENTRIES, _MOST_STRINGS = 2**24, 2**28, 100_000, 4_000_000
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_LONGEST_LIST = 4096  # a longer array is decoded only when it is used


@dataclass(frozen=True)
class GgufTensor:
    kind: str  # llama.cpp's type, in lower case
    shape: tuple[int, ...]  # of its values, slowest axis first
    stored: Stored  # floats as they are; blocks as bytes, with a last axis to suit

    def member(self, index: int) -> "GgufTensor":
        """Return one expert of a stack."""
        return GgufTensor(self.kind, self.shape[1:], self.stored.member(index))


@dataclass(frozen=True)
class Header:
    metadata: Json
    tensors: dict[str, GgufTensor]
    types: dict[str, str] = field(default_factory=dict)  # of each key, such as UINT32 or ARRAY of STRING
    flaws: tuple[str, ...] = ()  # in the file's layout: we can read it, and llama.cpp will not


@dataclass(frozen=True)
class LongArray:
    """An array such as a vocabulary, kept as the file has it."""

    kind: int
    count: int
    data: bytes = field(repr=False)

    def __len__(self) -> int:
        return self.count

    def __iter__(self) -> Iterator[Any]:
        if self.kind != GGUFValueType.STRING:
            yield from struct.unpack(f"<{self.count}{_NUMBERS[self.kind]}", self.data)
            return
        end = 0
        for _ in range(self.count):
            start = end + 8
            end = start + int.from_bytes(self.data[end:start], "little")
            yield _text(self.data[start:end])


def _text(data: bytes) -> str:
    return data.decode("utf-8", "backslashreplace")


class _Cursor:
    def __init__(self, files: Files, file: str) -> None:
        self._files, self._file, self.at = files, file, 0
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
        start = self.skip(self.numbers("Q")[0])
        return _text(self._data[start : self.at])

    def scalar(self, kind: int) -> Any:
        return self.string() if kind == GGUFValueType.STRING else self.numbers(_NUMBERS[kind])[0]

    def value(self) -> tuple[Any, str]:
        """Read a key's value, and the name of its type."""
        (kind,) = self.numbers("I")
        if kind != GGUFValueType.ARRAY:
            return self.scalar(kind), GGUFValueType(kind).name
        kind, count = self.numbers("IQ")
        if kind == GGUFValueType.ARRAY or count > _MOST_STRINGS:
            raise ValueError(f"it has a nested array, or one of over {_MOST_STRINGS:,} values")
        type_name, start = f"ARRAY of {GGUFValueType(kind).name}", self.at
        if count <= _LONGEST_LIST:
            return [self.scalar(kind) for _ in range(count)], type_name
        if kind == GGUFValueType.STRING:
            for _ in range(count):
                self.skip(8)
                self.skip(int.from_bytes(self._data[self.at - 8 : self.at], "little"))
        else:
            self.skip(count * struct.calcsize(_NUMBERS[kind]))
        return LongArray(kind, count, self._data[start : self.at]), type_name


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
    start, tensors = cursor.at + -cursor.at % alignment, {}
    for name, shape, code, offset in entries:
        kind = (known := GGMLQuantizationType(code)).name.lower()
        block, block_bytes = GGML_QUANT_SIZES[known]
        held = shape if kind in FLOAT_TYPES else (*shape[:-1], shape[-1] // block * block_bytes)
        stored = Stored(files, file, start + offset, FLOAT_TYPES.get(kind, torch.uint8), held)
        if shape[-1] % block or not math.prod(shape) or name in tensors:
            raise ValueError(f"{name} is listed twice, or its shape {list(shape)} does not fit {kind}")
        if stored.offset + nbytes(stored) > files.sizes[file]:
            raise ValueError(f"it is cut off before the end of {name}")
        tensors[name] = GgufTensor(kind, shape, stored)
    flaws = [] if len(typed) == key_count else [f"{file} lists a key twice"]
    if not _is_contiguous(tensors, start, alignment):
        flaws.append(f"the tensors in {file} do not follow each other as they are listed")
    return Header(metadata, tensors, {key: name for key, (_, name) in typed.items()}, tuple(flaws))


def _is_contiguous(tensors: dict[str, GgufTensor], start: int, alignment: int) -> bool:
    for tensor in tensors.values():
        if tensor.stored.offset != start:
            return False
        start += nbytes(tensor.stored) + -nbytes(tensor.stored) % alignment
    return True
