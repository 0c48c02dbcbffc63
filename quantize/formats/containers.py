"""The files that hold a checkpoint. An export says what its tensors are, and a container how they lie on disk."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from quantize.jsonfile import Json, write_json
from quantize.source.files import Files
from quantize.source.hashing import Hasher
from quantize.source.headers import read_headers
from quantize.source.tensors import DTYPE_CODES, Lazy, Stored, chunks, nbytes, raw
from quantize.workers import ONE_PROCESS, Advance, Workers


@dataclass(frozen=True)
class Shard:
    file: str
    tensors: Mapping[str, Lazy]

    @property
    def nbytes(self) -> int:
        return sum(map(nbytes, self.tensors.values()))


def fill(tensors: Mapping[str, Lazy], shard_size: int) -> list[dict[str, Lazy]]:
    """Divide tensors among shards of up to `shard_size` bytes, in the given order."""
    parts: list[dict[str, Lazy]] = [{}]
    filled = 0
    for name, tensor in tensors.items():
        if parts[-1] and filled + nbytes(tensor) > shard_size:
            parts.append({})
            filled = 0
        parts[-1][name] = tensor
        filled += nbytes(tensor)
    return parts


class Container(ABC):
    @abstractmethod
    def layout(self, tensors: Mapping[str, Lazy], shard_size: int) -> list[Shard]:
        """Plan the shards from shapes and dtypes alone, so that each can be written apart from the others."""

    @abstractmethod
    def write(self, shard: Shard, folder: Path, advance: Callable[[float], None]) -> str:
        """Stream one shard to the disk, and return its SHA-256."""

    @abstractmethod
    def write_index(self, shards: Sequence[Shard], folder: Path) -> None:
        """Write the file that lists the shards, if the container has one."""

    @abstractmethod
    def open(self, files: Files) -> dict[str, Stored]:
        """Return every stored tensor, from the headers."""

    def write_all(
        self, tensors: Mapping[str, Lazy], folder: Path, shard_size: int, workers: Workers = ONE_PROCESS
    ) -> dict[str, str]:
        """Write all shards and their index, and return each shard's SHA-256."""
        shards = self.layout(tensors, shard_size)
        folder.mkdir(parents=True, exist_ok=True)

        def written(shard: Shard, advance: Advance) -> tuple[str, str]:
            return shard.file, self.write(shard, folder, advance)

        hashes = dict(workers.map(f"Writing {folder.name}", written, shards, lambda shard: shard.nbytes))
        workers.from_main(lambda: self.write_index(shards, folder))
        return hashes


@dataclass(frozen=True)
class Safetensors(Container):
    """Numbered shards and their index. The safetensors library would need a whole shard in memory to write it."""

    stem: str = "model"
    file_format: str = "pt"

    def layout(self, tensors: Mapping[str, Lazy], shard_size: int) -> list[Shard]:
        parts = fill(tensors, shard_size)
        return [Shard(f"{self.stem}-{n:05d}-of-{len(parts):05d}.safetensors", part) for n, part in enumerate(parts, 1)]

    def write(self, shard: Shard, folder: Path, advance: Callable[[float], None]) -> str:
        ordered = sorted(shard.tensors.items(), key=lambda item: -item[1].dtype.itemsize)  # keeps each one aligned
        header: Json = {"__metadata__": {"format": self.file_format}}
        end = 0
        for name, tensor in ordered:
            start, end = end, end + nbytes(tensor)
            place = {"shape": list(tensor.shape), "data_offsets": [start, end]}
            header[name] = {"dtype": DTYPE_CODES[tensor.dtype]} | place
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        head = len(text).to_bytes(8, "little") + text
        sha = Hasher(head)
        with (folder / shard.file).open("wb") as file:
            file.write(head)
            for _, tensor in ordered:
                for chunk in chunks(tensor):
                    data = raw(chunk.to(tensor.dtype))
                    sha.update(data)
                    file.write(data)
                    advance(len(data))
            file.flush()
            os.fsync(file.fileno())
        return sha.hexdigest()

    def write_index(self, shards: Sequence[Shard], folder: Path) -> None:
        index = {
            "metadata": {"total_size": sum(shard.nbytes for shard in shards)},
            "weight_map": {name: shard.file for shard in shards for name in shard.tensors},
        }
        write_json(folder / f"{self.stem}.safetensors.index.json", index)

    def open(self, files: Files) -> dict[str, Stored]:
        return read_headers(files)


class OneSafetensorsFile(Safetensors):
    def layout(self, tensors: Mapping[str, Lazy], shard_size: int) -> list[Shard]:
        return [Shard(f"{self.stem}.safetensors", tensors)]

    def write_index(self, shards: Sequence[Shard], folder: Path) -> None:
        """Write nothing: one file needs no index."""
