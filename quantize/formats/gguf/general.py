"""The keys that say what a file is: its name, origin and licence, and how to sample from it."""

import math

from gguf import Metadata

from quantize.jsonfile import Json, read_json
from quantize.source.files import Files
from quantize.source.licence import read_licence

_HUB = "https://huggingface.co/"
_GENERATION = "generation_config.json"
# By the key in generation_config.json: the field of `Metadata`, and its type.
_SAMPLING: dict[str, tuple[str, type]] = {
    "temperature": ("sampling_temp", float),
    "top_k": ("sampling_top_k", int),
    "top_p": ("sampling_top_p", float),
    "min_p": ("sampling_min_p", float),
    "repetition_penalty": ("sampling_penalty_repeat", float),
}
_LARGEST = 2**31 - 1


def describe(files: Files, model_type: str, size_label: str) -> Metadata:
    """Return the file's metadata. Only a hub id is public, so a local folder is called by its family and size.

    `Metadata.load` is of no use here, since it takes names from the folder's path and from its model card.
    """
    licence = read_licence(files)
    public = [(origin.name, *origin.name.rpartition("/")[::2]) for origin in files.origins if origin.revision]
    bases = [{"name": name, "organization": owner, "repo_url": _HUB + hub_id} for hub_id, owner, name in public]
    return Metadata(
        name=files.name.rpartition("/")[2] if files.revision else f"{model_type} {size_label}",
        size_label=size_label,
        license=",".join(licence.ids) or None,
        license_name=licence.name,
        license_link=licence.link,
        base_models=bases or None,
        **_sampling(read_json(files.path(_GENERATION)) if _GENERATION in files.sizes else {}),
    )


def _sampling(generation: Json) -> Json:
    """Return the sampling fields. A value that is null, or no number, leaves llama.cpp's default."""
    return {
        field: kind(max(-_LARGEST, min(value, _LARGEST)))
        for key, (field, kind) in _SAMPLING.items()
        if type(value := generation.get(key, "")) in (int, float) and not math.isnan(value)
    }
