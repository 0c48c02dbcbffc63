"""One pass over a checkpoint's bytes: each shard's hash, and each tensor's largest magnitude."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch

from quantize.errors import QuantizeError, some
from quantize.source.files import Files
from quantize.source.fp8 import Fp8Tensor
from quantize.source.hashing import Hasher
from quantize.source.headers import read_header
from quantize.source.tensors import chunks, is_open_bound, larger, nbytes, peak, raw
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
    tensors = read_header(files, shard)
    files.path(shard)  # fetches it, if it is on the hub
    sha = Hasher(files.head(shard, files.sizes[shard] - sum(map(nbytes, tensors.values()))))
    for name, tensor in tensors.items():
        for chunk in chunks(tensor):
            if tensor.dtype.is_floating_point:
                found.peaks[name] = larger(peak(chunk), found.peaks.get(name, 0.0))
                if math.prod(tensor.shape) == 1 and is_open_bound(name, chunk):
                    found.open_bounds.add(name)
            sha.update(raw(chunk))
            advance(chunk.nbytes)
    found.hashes[shard] = sha.hexdigest()


def check_source(source: Weights, workers: Workers = ONE_PROCESS) -> dict[str, str]:
    """Each shard's SHA-256. Raises if the values are damaged, before any work is spent on them."""
    found = scan(source, "Checking the source", workers)
    workers.from_main(lambda: require_sound(source, found, source.files))
    workers.from_main(lambda: check_ties(source))
    return found.hashes


def require_sound(source: Weights, found: Scan, files: Files) -> None:
    """`files` holds the shards that were scanned."""
    if damaged := found.damaged or list(_undecodable(source, found, files)):
        raise QuantizeError(
            f"{some(damaged)} in {source.stored[damaged[0]].file} holds NaN or infinite values. "
            "The source is damaged: download it again, or repair that tensor."
        )


def _undecodable(source: Weights, found: Scan, files: Files) -> Iterator[str]:
    """FP8 tensors whose scales are NaN in a form that looks like integers, or take the values out of range."""
    for name, tensor in source.tensors.items():
        if isinstance(tensor, Fp8Tensor) and tensor.scales.file in found.hashes:
            scales = replace(tensor, scales=replace(tensor.scales, files=files)).read_scales()
            if not peak(scales) * found.peaks.get(name, 1.0) <= torch.finfo(tensor.dtype).max:
                yield name


def check_ties(source: Weights) -> None:
    for matrix in source.matrices.values():
        copy = source.tensors.get(f"{matrix.name}.weight") if matrix.tied else None
        pairs = zip(chunks(copy), chunks(source.tensors[matrix.tensor]), strict=False) if copy else ()
        if not all(torch.equal(ours, theirs) for ours, theirs in pairs):
            raise QuantizeError(
                f"config.json ties {matrix.name} to {matrix.tensor}, but the two tensors differ. "
                "Set tie_word_embeddings to false there, or remove the stale tensor."
            )
