"""A model in memory, seen as the folder that saving it would give. Only its small files are on disk."""

import hashlib
import json
import math
import uuid
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor

from quantize.source.files import Files, listing
from quantize.source.tensors import DTYPE_CODES, Stored, chunks, raw
from quantize.source.watch import Stamp, Watch

# The safetensors library writes tensors in this order of dtypes, and then by name.
_DTYPE_ORDER = "U64 I64 F64 F32 U32 I32 BF16 F16 U16 I16 F8_E8M0 F8_E4M3 F8_E5M2 I8 U8 BOOL"


class Shard:
    """The bytes that the safetensors library would write for some tensors, read from wherever those lie."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        order = _DTYPE_ORDER.split()
        names = sorted(tensors, key=lambda name: (order.index(DTYPE_CODES[tensors[name].dtype]), name))
        ends = list(accumulate((tensors[name].nbytes for name in names), initial=0))
        entries = {
            name: {"dtype": DTYPE_CODES[tensors[name].dtype], "shape": tensors[name].shape, "data_offsets": places}
            for name, *places in zip(names, ends, ends[1:], strict=False)
        }
        text = json.dumps({"__metadata__": {"format": "pt"}} | entries, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        header = torch.frombuffer(bytearray(len(text).to_bytes(8, "little") + text), dtype=torch.uint8)
        self._parts = [header, *(tensors[name] for name in names)]
        self._starts = [0, *(len(header) + end for end in ends)]
        self.size = self._starts[-1]

    def read_into(self, position: int, buffer: memoryview) -> int:
        """Fill `buffer` from `position` on, and return the number of bytes read."""
        done = 0
        while done < len(buffer) and position + done < self.size:
            index = bisect_right(self._starts, position + done) - 1
            count = min(len(buffer), self._starts[index + 1] - position) - done
            buffer[done : done + count] = _bytes_of(self._parts[index], position + done - self._starts[index], count)
            done += count
        return done


def _bytes_of(tensor: Tensor, start: int, count: int) -> memoryview:
    """Return some of a tensor's bytes. Of a view with gaps or a GPU's tensor, only the rows in question are copied."""
    rows = torch.atleast_1d(tensor)
    size = math.prod(rows.shape[1:]) * rows.itemsize
    first, skip = divmod(start, size)
    return raw(rows[first : -(-(start + count) // size)].cpu())[skip : skip + count]


@dataclass(frozen=True, kw_only=True)
class MemoryFiles(Files):
    """The files in the folder `root`, and one more that exists only as `shard`."""

    shard_name: str
    shard: Shard = field(repr=False)
    _hashes: dict[str, str] = field(default_factory=dict, repr=False)

    @staticmethod
    def of(
        name: str, folder: Path, shard_name: str, tensors: Mapping[str, Tensor], notes: tuple[str, ...] = ()
    ) -> "MemoryFiles":
        watch, shard = Watch(), Shard(tensors)
        sizes = listing(folder, watch) | {shard_name: shard.size}
        return MemoryFiles(name, sizes, root=str(folder), watch=watch, notes=notes, shard_name=shard_name, shard=shard)

    def _read_file(self, file: str, start: int, skip: int, buffer: memoryview) -> int:
        if file != self.shard_name:
            return super()._read_file(file, start, skip, buffer)
        return self.shard.read_into(start + skip, buffer)

    def head(self, file: str, count: int) -> bytes:
        buffer = memoryview(bytearray(count))
        return bytes(buffer[: self._read_file(file, 0, 0, buffer)])

    def stamp(self, file: str) -> Stamp:
        return self._own_stamp if file == self.shard_name else super().stamp(file)

    @cached_property
    def _own_stamp(self) -> Stamp:
        """No two ranks share a model in memory, so each has to hash its own."""
        return uuid.uuid4().int, self.shard.size, 0, 0

    def sha256(self, file: str) -> str:
        if file != self.shard_name:
            return super().sha256(file)
        if file not in self._hashes:
            sha = hashlib.sha256()
            for chunk in chunks(Stored(self, file, 0, torch.uint8, (self.shard.size,))):
                sha.update(raw(chunk))
            self._hashes[file] = sha.hexdigest()
        return self._hashes[file]

    def record_sha256(self, file: str, sha: str) -> None:
        if file == self.shard_name:
            self._hashes[file] = sha
        else:
            super().record_sha256(file, sha)
