"""One pass over a checkpoint's bytes: each shard's hash, and each tensor's largest magnitude."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import torch

from quantize.errors import QuantizeError, some
from quantize.source.adapter_files import CONFIG, WEIGHTS, AdapterFiles
from quantize.source.derived import NOT_FINITE, Derived
from quantize.source.files import Files
from quantize.source.headers import read_header
from quantize.source.tensors import Stored, chunks, is_open_bound, larger, nbytes, peak, raw
from quantize.source.watch import Hasher, Stamp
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
    """Read every shard once. `label` names the pass in the progress bar."""
    result, scanned = Scan(), partial(scan_shard, weights.files, weights.stored)
    for part in workers.map(label, scanned, weights.shards, weights.files.sizes.__getitem__):
        result.hashes.update(part.hashes)
        result.peaks.update(part.peaks)
        result.open_bounds.update(part.open_bounds)
    return result


def scan_shard(files: Files, stored: Mapping[str, Stored], shard: str, advance: Advance = lambda amount: None) -> Scan:
    """Hash one shard of `files`, and find the peaks of those `stored` tensors that lie in it."""
    files.path(shard)  # fetches it, if it is on the hub
    tensors = {name: replace(tensor, files=files) for name, tensor in stored.items() if tensor.file == shard}
    result, sha, hashed = Scan(), Hasher(b""), 0

    def hash_up_to(offset: int) -> None:
        """Hash the header or the padding that comes before `offset`."""
        if offset < hashed:
            raise QuantizeError(f"{shard} in {files.name} has tensors that overlap. Download or copy it again.")
        for chunk in chunks(Stored(files, shard, hashed, torch.uint8, (offset - hashed,))) if offset > hashed else ():
            sha.update(raw(chunk))

    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].offset, nbytes(item[1]))):
        hash_up_to(tensor.offset)
        hashed = tensor.offset + nbytes(tensor)
        for chunk in chunks(tensor):
            if tensor.dtype.is_floating_point:
                result.peaks[name] = larger(peak(chunk), result.peaks.get(name, 0.0))
                if math.prod(tensor.shape) == 1 and is_open_bound(name, chunk):
                    result.open_bounds.add(name)
            sha.update(raw(chunk))
            advance(chunk.nbytes)
    hash_up_to(files.sizes[shard])
    result.hashes[shard] = sha.hexdigest()
    files.record_sha256(shard, result.hashes[shard])
    return result


def check_source(source: Weights, workers: Workers = ONE_PROCESS) -> dict[str, str]:
    """Return each shard's SHA-256. Raise if the values are damaged, before any work is spent on them."""
    result = scan(source, "Checking the source", workers)
    workers.from_main(lambda: require_sound(source, result, source.files))
    workers.from_main(lambda: check_ties(source))
    return result.hashes


def stamps(source: Weights) -> list[Stamp]:
    """Return marks that change whenever a shard does. Shards on the hub are fetched."""
    return [source.files.origins[-1].stamp(shard) for shard in source.shards]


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
    """Return the SHA-256 of an adapter's two files, if there is an adapter. Raise if its values are damaged."""
    if not isinstance(files, AdapterFiles):
        return {}
    result = scan_shard(files.adapter, read_header(files.adapter, WEIGHTS), WEIGHTS)
    if result.damaged:
        raise QuantizeError(
            f"{some(result.damaged)} in {WEIGHTS} of {files.name} {NOT_FINITE}. Use an earlier checkpoint."
        )
    return result.hashes | {CONFIG: files.sha256(CONFIG)}


def require_sound(source: Weights, result: Scan, files: Files) -> None:
    """Raise if the scan shows damage, or if a quantized tensor would not decode. `files` holds the scanned shards."""

    def read(part: Stored) -> torch.Tensor | None:
        return replace(part, files=files).read() if part.file in result.hashes else None

    faults = dict.fromkeys(result.damaged, NOT_FINITE) or {
        name: fault
        for name, tensor in source.tensors.items()
        if isinstance(tensor, Derived) and (fault := tensor.fault(read, result.peaks))
    }
    for first, fault in faults.items():
        alike, shard = [name for name in faults if faults[name] == fault], source.stored[source.parts(first)[0]].file
        raise QuantizeError(
            f"{some(alike)} in {shard} {fault}. The source is damaged: download it again, or repair that tensor."
        )


def check_ties(source: Weights) -> None:
    """Raise if a tied head is stored too, and differs from the embedding table."""
    for matrix in source.matrices.values():
        copy = source.tensors.get(f"{matrix.name}.weight") if matrix.tied else None
        pairs = zip(chunks(copy), chunks(source.tensors[matrix.tensor]), strict=False) if copy else ()
        if not all(torch.equal(ours, theirs) for ours, theirs in pairs):
            raise QuantizeError(
                f"config.json ties {matrix.name} to {matrix.tensor}, but the two tensors differ. "
                "Download the model with `hf download`, and run again: its head is then kept apart."
            )
