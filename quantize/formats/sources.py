"""Opens what `model=` names: a checkpoint, or a LoRA folder with its base.

Only configs and headers are read, and the two tables of a model that is tied and yet stores both.
"""

import re
from dataclasses import replace
from pathlib import Path

from quantize.errors import QuantizeError, brief
from quantize.formats.decoding import WEIGHTS_KEY, decode
from quantize.source import adapter_files, lora
from quantize.source.files import Files, locate
from quantize.source.headers import INDEX, read_header, read_headers
from quantize.source.naming import usual_names
from quantize.source.tensors import Stored
from quantize.source.ties import settle_ties
from quantize.source.weights import Weights, read_config

_ONE_SHARD = "model.safetensors"


def open_source(model: str, revision: str | None = None, base_model: str | None = None) -> Weights:
    """`base_model` stands in for the base that an adapter names."""
    files = locate(model, revision)
    if not _is_adapter(files):
        if base_model:
            raise QuantizeError(f"base_model applies to a LoRA folder, and {files.name} is none. Leave it out.")
        return _open(files)
    settings = lora.read_adapter_config(files)
    base = locate(base_model) if base_model else _named_base(files, settings)
    if _is_adapter(base):
        raise QuantizeError(
            f"The base of {files.name}, {base.name}, is an adapter too. Merge that one with PEFT first."
        )
    return lora.merge(files, settings, _open(base))


def _is_adapter(files: Files) -> bool:
    """Trainers also save config.json and their own state beside an adapter, and whole models in its subfolders."""
    shards = [file for file in files.sizes if re.fullmatch(r"model[^/]*\.safetensors", file)]
    return adapter_files.CONFIG in files.sizes and not ("config.json" in files.sizes and shards)


def _named_base(files: Files, settings: lora.AdapterConfig) -> Files:
    origin, name = f"{adapter_files.CONFIG} in {files.name}", settings.base_model_name_or_path
    if not name:
        raise QuantizeError(f"{origin} names no base model. Add base_model=ID_OR_DIR.")
    try:
        return locate(name, None if Path(name).expanduser().is_dir() else settings.revision)
    except QuantizeError as error:
        raise QuantizeError(
            f"{error} That is the base in {origin}; if it has moved, add base_model=ID_OR_DIR."
        ) from error


def _open(files: Files) -> Weights:
    config = read_config(files)
    stored = _read_named_headers(files, config.get(WEIGHTS_KEY))
    weights = Weights(files, config, stored, *decode(files.name, stored, config))
    weights = settle_ties(weights.renaming(usual_names(weights.tensors, config)))
    if adapter_files.CONFIG not in files.sizes:
        return weights
    note = (
        f"{files.name} holds a whole model and an adapter. The adapter is left out, since it may be merged already. "
        "To apply it, give its files a folder of their own."
    )
    return replace(weights, notes=(note, *weights.notes))


def _read_named_headers(files: Files, named: object) -> dict[str, Stored]:
    """`named` is the file of weights that config.json names, if it does. transformers then reads no other."""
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
