"""The files that hold a checkpoint. An export says what its tensors are, and a container how they lie on disk."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from quantize.jsonfile import Json, write_json
from quantize.source.tensors import DTYPE_CODES, Lazy, chunks, nbytes, raw
from quantize.source.watch import Hasher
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
    """A kind of file that has a header and then its tensors' bytes. The libraries hold a whole shard to write one."""

    alignment: ClassVar[int] = 1  # the header and each tensor are padded to a multiple of this

    @abstractmethod
    def layout(self, tensors: Mapping[str, Lazy], shard_size: int) -> list[Shard]:
        """Plan the shards from shapes and dtypes alone, so that each can be written apart from the others."""

    @abstractmethod
    def write_header(self, shard: Shard, path: Path) -> Iterable[Lazy]:
        """Start the shard's file, and return its tensors in the order in which they must follow."""

    def write_index(self, shards: Sequence[Shard], folder: Path) -> None:  # noqa: B027
        """Write the file that lists the shards, if the container has one."""

    def write(self, shard: Shard, folder: Path, advance: Advance) -> str:
        """Stream one shard to the disk, and return its SHA-256."""
        tensors = self.write_header(shard, path := folder / shard.file)
        sha = Hasher(path.read_bytes())
        with path.open("ab") as file:

            def put(data: memoryview) -> None:
                if data:
                    sha.update(data)
                    file.write(data)

            for tensor in tensors:
                put(memoryview(bytes(-file.tell() % self.alignment)))
                for chunk in chunks(tensor):
                    put(data := raw(chunk.to(tensor.dtype)))
                    advance(len(data))
            put(memoryview(bytes(-file.tell() % self.alignment)))
            file.flush()
            os.fsync(file.fileno())
        return sha.hexdigest()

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
    """Numbered safetensors shards and their index."""

    stem: str = "model"
    file_format: str = "pt"

    def layout(self, tensors: Mapping[str, Lazy], shard_size: int) -> list[Shard]:
        parts = fill(tensors, shard_size)
        return [Shard(f"{self.stem}-{n:05d}-of-{len(parts):05d}.safetensors", part) for n, part in enumerate(parts, 1)]

    def write_header(self, shard: Shard, path: Path) -> Iterable[Lazy]:
        ordered = sorted(shard.tensors.items(), key=lambda item: -item[1].dtype.itemsize)  # keeps each one aligned
        header: Json = {"__metadata__": {"format": self.file_format}}
        end = 0
        for name, tensor in ordered:
            start, end = end, end + nbytes(tensor)
            place = {"shape": list(tensor.shape), "data_offsets": [start, end]}
            header[name] = {"dtype": DTYPE_CODES[tensor.dtype]} | place
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        path.write_bytes(len(text).to_bytes(8, "little") + text)
        return [tensor for _, tensor in ordered]

    def write_index(self, shards: Sequence[Shard], folder: Path) -> None:
        index = {
            "metadata": {"total_size": sum(shard.nbytes for shard in shards)},
            "weight_map": {name: shard.file for shard in shards for name in shard.tensors},
        }
        write_json(folder / f"{self.stem}.safetensors.index.json", index)


class OneSafetensorsFile(Safetensors):
    def layout(self, tensors: Mapping[str, Lazy], shard_size: int) -> list[Shard]:
        return [Shard(f"{self.stem}.safetensors", tensors)]

    def write_index(self, shards: Sequence[Shard], folder: Path) -> None:
        """Write nothing: one file needs no index."""
