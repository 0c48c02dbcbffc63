"""GGUF files. The `gguf` package writes each header, and the tensors are streamed after it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFValue, GGUFValueType, GGUFWriter, Keys

from quantize.errors import QuantizeError, some
from quantize.formats.containers import Container, Shard, fill
from quantize.formats.gguf.header import PLAIN_TYPES, Header, read_gguf
from quantize.formats.gguf.type_codes import TENSOR_TYPES
from quantize.source.files import DRAFTER_PREFIX, STANDALONE_SUFFIX, Files, is_drafter, is_projector
from quantize.source.tensors import Lazy, nbytes

IMATRIX = "imatrix.gguf"
_PART = re.compile(r"(.+)-(\d{5})-of-(\d{5})\.gguf")
_FIXED_BYTES = 24  # the magic, the version, and the counts of tensors and keys


@dataclass(frozen=True)
class Typed:
    """A tensor to write: floats that are converted to `dtype`, or the bytes of blocks in llama.cpp's type `kind`."""

    tensor: Lazy
    dtype: torch.dtype = torch.uint8
    kind: str | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape

    @property
    def is_read_whole(self) -> bool:
        return getattr(self.tensor, "is_read_whole", False)

    def read(self, rows: slice | None = None) -> torch.Tensor:
        return self.tensor.read(rows)


@dataclass(frozen=True)
class Gguf(Container):
    alignment = GGUF_DEFAULT_ALIGNMENT
    metadata: Mapping[str, GGUFValue] = field(default_factory=dict)
    tensor_count: int = 0
    file: str | None = None  # the name of one that lies beside the model, and is never split

    def layout(self, tensors: Mapping[str, Lazy], shard_size: int) -> list[Shard]:
        if self.file:
            return [Shard(self.file, tensors)]
        parts = fill(tensors, shard_size)
        return list(map(Shard, part_names("model", len(parts)), parts))

    def write_header(self, shard: Shard, path: Path) -> Iterable[Lazy]:
        writer, part = listing(shard.tensors, path), _PART.fullmatch(shard.file)
        writer.kv_data = [{} if part and int(part[2]) > 1 else dict(self.metadata)]
        if part:
            writer.add_key_value(Keys.Split.LLM_KV_SPLIT_NO, int(part[2]) - 1, GGUFValueType.UINT16)
            writer.add_key_value(Keys.Split.LLM_KV_SPLIT_COUNT, int(part[3]), GGUFValueType.UINT16)
            writer.add_key_value(Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT, self.tensor_count, GGUFValueType.INT32)
        with closing(writer):
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        return shard.tensors.values()


def listing(tensors: Mapping[str, Lazy], path: Path | None = None) -> GGUFWriter:
    """Return a writer that knows these tensors' names, types and shapes."""
    writer, floats = GGUFWriter(path, "unset"), {dtype: kind for kind, dtype in PLAIN_TYPES.items()}
    for name, tensor in tensors.items():
        blocks = getattr(tensor, "kind", None)
        code, block, block_bytes = TENSOR_TYPES[blocks or floats[tensor.dtype]]
        shape = (*tensor.shape[:-1], tensor.shape[-1] // block_bytes * block) if blocks else tensor.shape
        writer.add_tensor_info(name, shape, np.dtype(np.float32), nbytes(tensor), code)  # type: ignore[arg-type]
    return writer


def type_name(entry: GGUFValue) -> str:
    """Name a key's type as `Header.types` does."""
    return f"ARRAY of {_element_type(entry).name}" if entry.type == GGUFValueType.ARRAY else entry.type.name


def framing_bytes(metadata: Mapping[str, GGUFValue], tensors: Mapping[str, Lazy]) -> int:
    """Count one file's header and padding. To have `gguf` write a large vocabulary would take a second."""
    header = _FIXED_BYTES
    for key, entry in metadata.items():
        header += _value_bytes([key], GGUFValueType.STRING) + 4
        if entry.type == GGUFValueType.ARRAY:
            header += 12 + _value_bytes(entry.value, _element_type(entry))
        else:
            header += _value_bytes([entry.value], entry.type)
    # Each tensor has a name, a count of axes, their sizes, a type and an offset.
    header += _value_bytes(list(tensors), GGUFValueType.STRING) + sum(16 + 8 * len(t.shape) for t in tensors.values())
    return header + sum(-size % GGUF_DEFAULT_ALIGNMENT for size in (header, *map(nbytes, tensors.values())))


def _element_type(entry: GGUFValue) -> GGUFValueType:
    return GGUFValueType.get_type(entry.value[0]) if entry.sub_type is None else entry.sub_type


def _value_bytes(values: Sequence[Any], kind: GGUFValueType) -> int:
    if kind == GGUFValueType.STRING:
        return sum(8 + len(text.encode() if isinstance(text, str) else text) for text in values)
    return len(values) * np.dtype(kind.name.lower()).itemsize


def part_names(stem: str, count: int) -> list[str]:
    """Name the files of a model, as llama.cpp finds them."""
    return _numbered(stem, count) if count > 1 else [f"{stem}{STANDALONE_SUFFIX}"]


def model_stem(file: str) -> str:
    """Return the name that all files of a model begin with."""
    return part[1] if (part := _PART.fullmatch(file)) else file.removesuffix(STANDALONE_SUFFIX)


def drafter_beside(file: str) -> str:
    """Return the name that we give the drafter of the model in this file."""
    folder, slash, stem = model_stem(file).rpartition("/")
    return f"{folder}{slash}{DRAFTER_PREFIX}{stem}{STANDALONE_SUFFIX}"


def _numbered(stem: str, count: int) -> list[str]:
    return [f"{stem}-{number:05d}-of-{count:05d}{STANDALONE_SUFFIX}" for number in range(1, count + 1)]


def models_in(files: Files, with_drafters: bool = False) -> dict[str, list[str]]:
    """Return the files of each model, by the name of its first.

    A projector or an importance matrix is none, and as a rule neither is a drafter beside a model.
    """
    models: dict[str, list[str]] = {}
    ggufs = [file for file in files.sizes if file.endswith(STANDALONE_SUFFIX)]
    ggufs = [file for file in ggufs if not is_projector(file) and file != IMATRIX]
    for file in [file for file in ggufs if with_drafters or not is_drafter(file)] or ggufs:
        part = _PART.fullmatch(file)
        parts = (part and _numbered(part[1], int(part[3]))) or [file]
        models.setdefault(parts[0], parts)
    return models


def read_model(files: Files) -> Header:
    """Return the header of the one model in `files`: its first file's keys, with the tensors of all."""
    (first, parts), *others = models_in(files).items()
    if others:
        raise QuantizeError(
            f"{files.name} holds several models: {some(models_in(files))}. Name one, as in {files.name}/{first}."
        )
    if missing := [file for file in parts if file not in files.sizes]:
        raise QuantizeError(f"{files.name} lacks {some(missing)}. Download or copy all parts of the model.")
    headers = [read_gguf(files, file) for file in parts]
    tensors = {name: tensor for header in headers for name, tensor in header.tensors.items()}
    if headers[0].metadata.get(Keys.Split.LLM_KV_SPLIT_TENSORS_COUNT, len(tensors)) not in (0, len(tensors)):
        raise QuantizeError(f"{first} in {files.name} is one part of a model, and the others are missing or renamed.")
    flaws = [flaw for header in headers for flaw in header.flaws]
    numbers = [header.metadata.get(Keys.Split.LLM_KV_SPLIT_NO) for header in headers]
    if len(parts) > 1 and numbers != list(range(len(parts))):
        flaws.append("its files' names do not give the order that their headers give")
    return replace(headers[0], tensors=tensors, flaws=tuple(flaws))
