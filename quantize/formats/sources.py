"""Opens what `model=` names: a model, plain or in any format that is read, or a LoRA folder with its base.

Only configs and headers are read, and the two tables of a model that is tied and yet stores both.
"""

import re
from dataclasses import replace

from quantize.config.text import user_path
from quantize.errors import QuantizeError
from quantize.formats.layouts.decoding import decoded_source
from quantize.formats.registry import identify, locate_model
from quantize.source import adapter_files, lora
from quantize.source.files import Files
from quantize.source.naming import usual_names
from quantize.source.ties import settle_ties
from quantize.source.weights import Weights, read_config


def open_source(model: str, revision: str | None = None, base_model: str | None = None) -> Weights:
    """Open a folder, a hub id or a model's one file. `base_model` stands in for the base that an adapter names."""
    files = locate_model(model, revision)
    if not _is_adapter(files):
        if base_model:
            raise QuantizeError(f"base_model applies to a LoRA folder, and {files.name} is none. Leave it out.")
        return _open(files)
    settings = lora.read_adapter_config(files)
    base = locate_model(base_model) if base_model else _named_base(files, settings)
    if _is_adapter(base):
        raise QuantizeError(
            f"The base of {files.name}, {base.name}, is an adapter too. Merge that one with PEFT first."
        )
    return lora.merge(files, settings, _open(base))


def _is_adapter(files: Files) -> bool:
    """Tell a LoRA folder from a model. Trainers also save config.json there, and whole models in its subfolders."""
    shards = [file for file in files.sizes if re.fullmatch(r"model[^/]*\.safetensors", file)]
    return adapter_files.CONFIG in files.sizes and not ("config.json" in files.sizes and shards)


def _named_base(files: Files, settings: lora.AdapterConfig) -> Files:
    origin, name = f"{adapter_files.CONFIG} in {files.name}", settings.base_model_name_or_path
    if not name:
        raise QuantizeError(f"{origin} names no base model. Add base_model=ID_OR_DIR.")
    try:
        return locate_model(name, None if user_path(name).is_dir() else settings.revision)
    except QuantizeError as error:
        raise QuantizeError(
            f"{error} That is the base in {origin}; if it has moved, add base_model=ID_OR_DIR."
        ) from error


def _open(files: Files) -> Weights:
    format, config = identify(files)
    weights = format.read_source(files, config) if format else decoded_source(files, config or read_config(files))
    if not weights.config:
        read_config(files)  # says what is missing
    weights = settle_ties(weights.renaming(usual_names(weights.tensors, weights.config)))
    weights = replace(weights, notes=(*files.notes, *weights.notes))
    if adapter_files.CONFIG not in files.sizes:
        return weights
    note = (
        f"{files.name} holds a whole model and an adapter. The adapter is left out, since it may be merged already. "
        "To apply it, give its files a folder of their own."
    )
    return replace(weights, notes=(note, *weights.notes))
