"""Safetensors headers and the shard index, validated once."""

import math
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath, PureWindowsPath

from quantize.errors import QuantizeError, brief, some
from quantize.jsonfile import Json, parse_json, read_json
from quantize.source.files import Files
from quantize.source.tensors import DTYPES, Stored, nbytes

INDEX = "model.safetensors.index.json"
WEIGHTS_KEY = "transformers_weights"  # in config.json: the file that transformers takes the weights from
_ONE_SHARD = "model.safetensors"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_LARGEST_HEADER = 100 * 10**6  # the format's own limit
_FIRST_READ = 2**18
_LONGEST_NAME, _MOST_AXES, _LARGEST_EMPTY_SHAPE = 1_000, 32, 2**20


def read_headers(files: Files) -> dict[str, Stored]:
    """Return every tensor of the checkpoint, shard by shard and in the order of their bytes."""
    index = _read_index(files) if INDEX in files.sizes else {}
    shards = sorted(set(index.values())) or _unindexed_shards(files)
    with ThreadPoolExecutor(8) as pool:  # on the hub each header is a round trip
        headers = list(pool.map(lambda shard: read_header(files, shard), shards))
    tensors: dict[str, Stored] = {}
    for header in headers:
        for name, tensor in header.items():
            if name in tensors and name not in index:
                raise QuantizeError(
                    f"{name} is in both {tensors[name].file} and {tensor.file} of {files.name}. Remove the stale shard."
                )
            if name not in tensors or index[name] == tensor.file:
                tensors[name] = tensor
    absent = [name for name, shard in index.items() if name not in tensors or tensors[name].file != shard]
    if absent:
        raise QuantizeError(
            f"{INDEX} in {files.name} lists {some(absent)} in a shard that does not hold it. Download the model again."
        )
    return tensors


def read_source_headers(files: Files, config: Json) -> dict[str, Stored]:
    """Return the tensors that transformers would load, which come from one file alone if config.json names one."""
    named = config.get(WEIGHTS_KEY)
    if not isinstance(named, str) or named == INDEX or not named.endswith((".safetensors", ".index.json")):
        stored = read_headers(files)
        if named != INDEX and _ONE_SHARD in files.sizes and all(t.file != _ONE_SHARD for t in stored.values()):
            raise QuantizeError(
                f"{files.name} holds {_ONE_SHARD}, which transformers loads, and an index of other shards, which vLLM "
                "loads. Remove whichever is stale."
            )
        return stored
    if named.endswith(".safetensors") and named in files.sizes:
        return read_header(files, named)
    raise QuantizeError(
        f"{WEIGHTS_KEY} in config.json of {files.name} names {brief(named)}, which is no safetensors file there. "
        f"Remove that key, and call the weights model.safetensors or their index {INDEX}."
    )


def _read_index(files: Files) -> dict[str, str]:
    weight_map = read_json(files.path(INDEX)).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise QuantizeError(f"{INDEX} in {files.name} has no valid weight_map. Download it again.")
    shards = {shard: PurePosixPath(shard).as_posix() for shard in set(weight_map.values())}
    for shard, clean in sorted(shards.items()):
        path = PureWindowsPath(shard)  # splits on both kinds of slash
        if path.anchor or ".." in path.parts:
            raise QuantizeError(f"{INDEX} in {files.name} names {shard}, outside the model's folder. That is refused.")
        if clean not in files.sizes:
            raise QuantizeError(f"{INDEX} names {shard}, which is absent from {files.name}. Download that shard.")
    return {name: shards[shard] for name, shard in weight_map.items()}


def _unindexed_shards(files: Files) -> list[str]:
    if _ONE_SHARD in files.sizes:
        return [_ONE_SHARD]
    if shards := [file for file in files.sizes if file.endswith(".safetensors")]:
        return [file for file in shards if "/" not in file] or shards
    if pickles := [file for file in files.sizes if file.endswith(_PICKLES)]:
        raise QuantizeError(
            f"{files.name} has only pickled weights ({some(pickles)}), which can run code and are never loaded. "
            "If you trust them, load the model in transformers and call save_pretrained to get safetensors."
        )
    raise QuantizeError(f"{files.name} has no .safetensors files. Give the folder or hub id of a checkpoint.")


def read_header(files: Files, shard: str) -> dict[str, Stored]:
    def broken(how: str) -> QuantizeError:
        return QuantizeError(f"{shard} in {files.name} {how}. Download or copy it again.")

    head = files.head(shard, _FIRST_READ)
    if head.startswith(b"version https://git-lfs"):
        raise QuantizeError(f"{shard} in {files.name} is a Git LFS pointer, not weights. Run `git lfs pull` there.")
    start = 8 + int.from_bytes(head[:8], "little")
    if start > min(files.sizes[shard], _LARGEST_HEADER):
        raise broken("is cut off, or is not a safetensors file")
    if start > len(head):
        head = files.head(shard, start)
    tensors = {}
    end = 0
    try:
        entries = parse_json(head[8:start])
        entries.pop("__metadata__", None)
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            if entry["dtype"] not in DTYPES:
                raise QuantizeError(
                    f"{name} in {shard} has dtype {brief(str(entry['dtype']))}. Use the model's unquantized weights."
                )
            tensor = Stored(files, shard, start + end, DTYPES[entry["dtype"]], tuple(entry["shape"]))
            whole = all(type(size) is int and size >= 0 for size in tensor.shape)
            if whole and (excess := _excess(name, tensor.shape)):
                raise broken(f"has a tensor, {brief(name)}, with {excess}")
            if not whole or entry["data_offsets"] != [end, end + nbytes(tensor)]:
                raise broken(f"has a header entry for {name} that does not fit its data")
            tensors[name] = tensor
            end += nbytes(tensor)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise broken(f"has a damaged header ({brief(str(error))})") from error
    if start + end != files.sizes[shard]:
        how = "is cut off" if start + end > files.sizes[shard] else "is too long"
        raise broken(f"{how}: it has {files.sizes[shard]:,} bytes and its header describes {start + end:,}")
    return tensors


def _excess(name: str, shape: tuple[int, ...]) -> str | None:
    """Name a limit that the tensor is past. An empty one takes no bytes, so the file does not bound its other axes."""
    if len(name) > _LONGEST_NAME:
        return f"a name of over {_LONGEST_NAME:,} characters"
    if len(shape) > _MOST_AXES:
        return f"over {_MOST_AXES} axes"
    if 0 in shape and math.prod(filter(None, shape)) > _LARGEST_EMPTY_SHAPE:
        return f"no values, yet axes that come to over {_LARGEST_EMPTY_SHAPE:,}"
    return None
