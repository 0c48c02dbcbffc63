"""Tells one model from another by what its files hold, wherever they lie and whenever they were written."""

from fnmatch import fnmatchcase

from quantize.errors import QuantizeError, some
from quantize.jsonfile import digest
from quantize.source.adapter_files import WEIGHTS as ADAPTER_WEIGHTS
from quantize.source.adapter_files import AdapterFiles
from quantize.source.files import Files, locate
from quantize.source.side_files import is_side_file
from quantize.source.weights import Weights

_CONFIGS = ("*config.json", "*.index.json", "tied_weights.json")


def outline(weights: Weights) -> str:
    """Hash the configs, the side files and the shards' sizes. No weight is read, so this is cheap but no proof."""
    files = weights.files
    commits = [(origin.name, origin.revision) for origin in files.origins if origin.revision]
    hashes = [(file, files.sha256(file)) for file in _small_files(files)]
    return digest([commits, hashes, [(shard, files.sizes[shard]) for shard in _shards(weights)]])


def identity(weights: Weights) -> str:
    """Hash all that the model is made of. Local shards are read, unless they have been hashed already."""
    return digest([outline(weights), [weights.files.content_id(shard) for shard in _shards(weights)]])


def require_as_hashed(weights: Weights) -> None:
    """Raise if a file has changed since it was hashed, or if one that transformers would find has appeared."""
    for origin in weights.files.origins:
        origin.watch.check_hashed()
        if origin.sizes and not origin.revision and not origin.root:
            present = locate(origin.name, depth=1).sizes
            if added := [file for file in present if is_side_file(file) and origin.path(file) not in origin.watch]:
                raise QuantizeError(
                    f"{some(added)} appeared in {origin.name} while it was in use. "
                    "Give the command again once nothing writes there."
                )


def _small_files(files: Files) -> list[str]:
    configs = (file for file in files.sizes if "/" not in file and any(fnmatchcase(file, glob) for glob in _CONFIGS))
    return sorted({*configs, *files.side_files()})


def _shards(weights: Weights) -> list[str]:
    return [*weights.shards, ADAPTER_WEIGHTS] if isinstance(weights.files, AdapterFiles) else weights.shards
