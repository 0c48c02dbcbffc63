"""Reads an importance matrix in either of llama.cpp's forms: GGUF, and the older .dat. Values stay on the disk."""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from quantize.errors import QuantizeError, brief
from quantize.formats.gguf.header import read_gguf
from quantize.source.files import Files
from quantize.source.tensors import Stored
from quantize.source.watch import Watch

SUMS, COUNTS = ".in_sum2", ".counts"  # end the names of a matrix's two tensors
_CHUNK = 512  # tokens. The older form counts only chunks, and nearly all have this length
_LONGEST_NAME = 256
_MADE_BY = "Give a file that llama-imatrix or a GGUF run wrote."


@dataclass(frozen=True)
class Entry:
    """The inputs of one GGUF tensor. `values` has those of each expert of a stack in turn."""

    values: Stored
    tokens: tuple[float, ...]  # for each expert, or one for all
    scale: float = 1.0  # turns the values into sums of squares

    @property
    def size(self) -> int:
        return self.values.shape[0]

    def energy(self, expert: int, width: int) -> tuple[float, Tensor]:
        """Return how many tokens an expert saw, and the mean square of each of its inputs. A dense matrix is 0."""
        tokens = self.tokens[expert if len(self.tokens) > 1 else 0]
        return tokens, self.values.read(slice(expert * width, (expert + 1) * width)) * (self.scale / (tokens or 1))


def read_imatrix(path: Path) -> tuple[dict[str, Entry], str]:
    """Return the entries by their tensors' names, and the file's SHA-256. Every value is checked."""
    if not path.is_file():
        raise QuantizeError(f"calib.imatrix={path} is no file. {_MADE_BY}")
    watch = Watch()
    files = Files(str(path.parent), {path.name: watch.add(path)}, watch=watch)
    try:
        with path.open("rb") as stream:
            is_gguf = stream.read(4) == b"GGUF"
            entries = dict(_of_gguf(files, path.name) if is_gguf else _of_dat(files, path.name, stream))
        if not entries:
            raise ValueError("it has no entries")
        for name, entry in entries.items():
            _check(name, entry)
    except OSError as error:
        raise QuantizeError(f"Cannot read calib.imatrix={path}: {error.strerror}.") from error
    except ValueError as error:
        raise QuantizeError(f"calib.imatrix={path} is no usable importance matrix: {error}. {_MADE_BY}") from error
    return entries, files.sha256(path.name)


def _check(name: str, entry: Entry) -> None:
    values = torch.cat([entry.values.read(), torch.tensor(entry.tokens)])
    if not (values.isfinite() & (values >= 0)).all():
        raise ValueError(f"{brief(name)} has values that are negative or not finite")


def _of_gguf(files: Files, file: str) -> Iterator[tuple[str, Entry]]:
    header = read_gguf(files, file)
    if not (names := [name.removesuffix(SUMS) for name in header.tensors if name.endswith(SUMS)]) and header.tensors:
        raise ValueError("it holds a model's weights")
    for name in names:
        sums, counts = header.tensors[name + SUMS], header.tensors.get(name + COUNTS)
        if counts is None or {sums.kind, counts.kind} != {"f32"} or math.prod(sums.shape) % math.prod(counts.shape):
            raise ValueError(f"{brief(name)} lacks float32 sums, or counts that fit them")
        flat = replace(sums.stored, shape=(math.prod(sums.shape),))
        yield name, Entry(flat, tuple(counts.stored.read().flatten().tolist()))


def _of_dat(files: Files, file: str, stream: BinaryIO) -> Iterator[tuple[str, Entry]]:
    """Each entry is a name, a count of chunks, and the mean squares times that count."""

    def number(least: int = 0, most: float = math.inf) -> int:
        if len(data := stream.read(4)) < 4:
            raise ValueError("it is cut off")
        if not least <= (value := struct.unpack("<i", data)[0]) <= most:
            raise ValueError("it is neither GGUF nor llama.cpp's older .dat form")
        return value

    stream.seek(0)
    for _ in range(number()):
        name = stream.read(number(1, _LONGEST_NAME)).decode("utf-8", "backslashreplace")
        chunks, size = max(number(), 1), number(1)
        if (start := stream.tell()) + 4 * size > files.sizes[file]:
            raise ValueError(f"it is cut off before the end of {name}")
        stream.seek(start + 4 * size)
        yield name, Entry(Stored(files, file, start, torch.float32, (size,)), (chunks * _CHUNK,), _CHUNK)
