"""One pass over a checkpoint's bytes: each shard's hash, and each tensor's largest magnitude."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch

from quantize.errors import QuantizeError, some
from quantize.source.adapter_files import CONFIG, WEIGHTS, AdapterFiles
from quantize.source.derived import NOT_FINITE, Derived
from quantize.source.files import Files
from quantize.source.gguf_header import SUFFIX, read_gguf
from quantize.source.hashing import Hasher
from quantize.source.headers import read_header
from quantize.source.tensors import Stored, chunks, is_open_bound, larger, nbytes, peak, raw
from quantize.source.watch import Stamp
from quantize.source.weights import Weights
from quantize.workers import ONE_PROCESS, Advance, Workers


@dataclass(frozen=True)
class Scan:
    hashes: dict[str, str] = field(default_factory=dict)  # SHA-256, by shard
    peaks: dict[str, float] = field(default_factory=dict)  # by floating-point tensor; NaN if it holds one
    open_bounds: set[str] = field(default_factory=set)

    @property
    def damaged(self) -> list[str]:
        return [
            name for name, largest in self.peaks.items() if not math.isfinite(largest) and name not in self.open_bounds
        ]


def scan(weights: Weights, label: str, workers: Workers = ONE_PROCESS) -> Scan:
    def scanned(shard: str, advance: Advance) -> Scan:
        scan_shard(weights.files, shard, part := Scan(), advance)
        return part

    found = Scan()
    for part in workers.map(label, scanned, weights.shards, weights.files.sizes.__getitem__):
        found.hashes.update(part.hashes)
        found.peaks.update(part.peaks)
        found.open_bounds.update(part.open_bounds)
    return found


def scan_shard(files: Files, shard: str, found: Scan, advance: Callable[[float], None]) -> None:
    files.path(shard)  # fetches it, if it is on the hub
    if shard.endswith(SUFFIX):
        tensors = {name: one.stored for name, one in read_gguf(files, shard).tensors.items()}
    else:
        tensors = read_header(files, shard)
    sha, hashed = Hasher(b""), 0

    def hash_up_to(offset: int) -> None:
        """A header, or padding."""
        if offset < hashed:
            raise QuantizeError(f"{shard} in {files.name} has tensors that overlap. Download or copy it again.")
        if offset > hashed:
            sha.update(raw(Stored(files, shard, hashed, torch.uint8, (offset - hashed,)).read()))

    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, nbytes(item[1]))):
        hash_up_to(tensor.offset)
        hashed = tensor.offset + nbytes(tensor)
        for chunk in chunks(tensor):
            if tensor.dtype.is_floating_point:
                found.peaks[name] = larger(peak(chunk), found.peaks.get(name, 0.0))
                if math.prod(tensor.shape) == 1 and is_open_bound(name, chunk):
                    found.open_bounds.add(name)
            sha.update(raw(chunk))
            advance(chunk.nbytes)
    hash_up_to(files.sizes[shard])
    found.hashes[shard] = sha.hexdigest()
    files.record_sha256(shard, found.hashes[shard])


def check_source(source: Weights, workers: Workers = ONE_PROCESS) -> dict[str, str]:
    """Each shard's SHA-256. Raises if the values are damaged, before any work is spent on them."""
    found = scan(source, "Checking the source", workers)
    workers.from_main(lambda: require_sound(source, found, source.files))
    workers.from_main(lambda: check_ties(source))
    return found.hashes


def stamps(source: Weights) -> list[Stamp]:
    """While these stay the same, so do the shards. Shards on the hub are fetched."""
    holder = source.files.origins[-1]
    return [holder.watch.stamp(holder.path(shard)) for shard in source.shards]


def adopt_hashes(source: Weights, hashes: dict[str, str], workers: Workers) -> None:
    """Take over hashes from other ranks. If some ranks have a copy of their own, those that share one hash it."""
    files, views = source.files, workers.gather(stamps(source))
    peers = [rank for rank, view in enumerate(views) if view == views[workers.rank]]
    if len(peers) < workers.size:
        for shard in source.shards[peers.index(workers.rank) :: len(peers)]:
            if files.sha256(shard) != hashes[shard]:
                raise QuantizeError(f"The ranks see different files at {files.path(shard)}. Give all the same copy.")
    for shard in source.shards:
        files.record_sha256(shard, hashes[shard])


def check_adapter(files: Files) -> dict[str, str]:
    """Likewise for an adapter's two files, if there is one."""
    if not isinstance(files, AdapterFiles):
        return {}
    scan_shard(files.adapter, WEIGHTS, found := Scan(), lambda amount: None)
    if found.damaged:
        raise QuantizeError(
            f"{some(found.damaged)} in {WEIGHTS} of {files.name} {NOT_FINITE}. Use an earlier checkpoint."
        )
    return found.hashes | {CONFIG: files.sha256(CONFIG)}


def require_sound(source: Weights, found: Scan, files: Files) -> None:
    """`files` holds the shards that were scanned."""

    def read(part: Stored) -> torch.Tensor | None:
        return replace(part, files=files).read() if part.file in found.hashes else None

    faults = dict.fromkeys(found.damaged, NOT_FINITE) or {
        name: fault
        for name, tensor in source.tensors.items()
        if isinstance(tensor, Derived) and (fault := tensor.fault(read, found.peaks))
    }
    for first, fault in faults.items():
        alike, shard = [name for name in faults if faults[name] == fault], source.stored[source.parts(first)[0]].file
        raise QuantizeError(
            f"{some(alike)} in {shard} {fault}. The source is damaged: download it again, or repair that tensor."
        )


def check_ties(source: Weights) -> None:
    for matrix in source.matrices.values():
        copy = source.tensors.get(f"{matrix.name}.weight") if matrix.tied else None
        pairs = zip(chunks(copy), chunks(source.tensors[matrix.tensor]), strict=False) if copy else ()
        if not all(torch.equal(ours, theirs) for ours, theirs in pairs):
            raise QuantizeError(
                f"config.json ties {matrix.name} to {matrix.tensor}, but the two tensors differ. "
                "Download the model with `hf download`, and run again: its head is then kept apart."
            )
