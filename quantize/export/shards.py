"""Writes sharded safetensors from lazy tensors. The safetensors library would need a whole shard in memory."""

import json
import os
from collections.abc import Callable, Mapping
from pathlib import Path

from quantize.jsonfile import Json, write_json
from quantize.progress import progress
from quantize.source.hashing import Hasher
from quantize.source.tensors import DTYPE_CODES, Lazy, chunks, nbytes, raw


def write_shards(
    tensors: Mapping[str, Lazy], folder: Path, shard_size: int, *, stem: str = "model", file_format: str = "pt"
) -> dict[str, str]:
    """Fill shards greedily in the given order, write the index, and return each shard's SHA-256."""
    shards: list[dict[str, Lazy]] = [{}]
    filled = 0
    for name, tensor in tensors.items():
        if shards[-1] and filled + nbytes(tensor) > shard_size:
            shards.append({})
            filled = 0
        shards[-1][name] = tensor
        filled += nbytes(tensor)
    files = {f"{stem}-{number:05d}-of-{len(shards):05d}.safetensors": shard for number, shard in enumerate(shards, 1)}
    total = sum(map(nbytes, tensors.values()))
    folder.mkdir(parents=True, exist_ok=True)
    with progress(f"Writing {folder.name}", total) as advance:
        hashes = {file: write_file(shard, folder / file, file_format, advance) for file, shard in files.items()}
    weight_map = {name: file for file, shard in files.items() for name in shard}
    write_json(folder / f"{stem}.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": weight_map})
    return hashes


def write_file(tensors: Mapping[str, Lazy], path: Path, file_format: str, advance: Callable[[float], None]) -> str:
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)  # keeps every tensor aligned
    header: Json = {"__metadata__": {"format": file_format}}
    end = 0
    for name, tensor in ordered:
        start, end = end, end + nbytes(tensor)
        header[name] = {"dtype": DTYPE_CODES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    head = len(text).to_bytes(8, "little") + text
    sha = Hasher(head)
    with path.open("wb") as file:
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
