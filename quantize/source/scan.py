"""One pass over a checkpoint's bytes: each shard's hash, and each tensor's largest magnitude."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from quantize.errors import QuantizeError, some
from quantize.progress import progress
from quantize.source.files import Files
from quantize.source.hashing import Hasher
from quantize.source.headers import read_header
from quantize.source.tensors import chunks, is_sound, larger, nbytes, peak, raw
from quantize.source.weights import Weights


@dataclass(frozen=True)
class Scan:
    hashes: dict[str, str]  # SHA-256, by shard
    peaks: dict[str, float]  # by floating-point tensor; NaN if it holds one

    def damaged(self, weights: Weights) -> list[str]:
        return [name for name, largest in self.peaks.items() if not is_sound(weights.stored[name], largest)]


def scan(weights: Weights, label: str) -> Scan:
    found = Scan({}, {})
    with progress(label, sum(map(nbytes, weights.stored.values()))) as advance:
        for shard in weights.shards:
            scan_shard(weights.files, shard, found, advance)
    return found


def scan_shard(files: Files, shard: str, found: Scan, advance: Callable[[float], None]) -> None:
    tensors = read_header(files, shard)
    files.path(shard)  # fetches it, if it is on the hub
    sha = Hasher(files.head(shard, files.sizes[shard] - sum(map(nbytes, tensors.values()))))
    for name, tensor in tensors.items():
        for chunk in chunks(tensor):
            if tensor.dtype.is_floating_point:
                found.peaks[name] = larger(peak(chunk), found.peaks.get(name, 0.0))
            sha.update(raw(chunk))
            advance(chunk.nbytes)
    found.hashes[shard] = sha.hexdigest()


def check_source(source: Weights) -> dict[str, str]:
    """Each shard's SHA-256. Raises if the values are damaged, before any work is spent on them."""
    found = scan(source, "Checking the source")
    require_sound(source, found)
    check_ties(source)
    return found.hashes


def require_sound(source: Weights, found: Scan) -> None:
    if damaged := found.damaged(source):
        raise QuantizeError(
            f"{some(damaged)} in {source.stored[damaged[0]].file} holds NaN or infinite values. "
            "The source is damaged: download it again, or repair that tensor."
        )


def check_ties(source: Weights) -> None:
    for matrix in source.matrices.values():
        copy = source.tensors.get(f"{matrix.name}.weight") if matrix.tied else None
        pairs = zip(chunks(copy), chunks(source.tensors[matrix.tensor]), strict=False) if copy else ()
        if not all(torch.equal(ours, theirs) for ours, theirs in pairs):
            raise QuantizeError(
                f"config.json ties {matrix.name} to {matrix.tensor}, but the two tensors differ. "
                "Set tie_word_embeddings to false there, or remove the stale tensor."
            )
