"""Gives a source's tensors the names that `save_pretrained` usually writes, which are the ones that engines look for.

transformers also loads a tensor that lacks the `model.` prefix or has it twice, and one that is named as in memory.
"""

import re
from collections.abc import Collection

from quantize.families import family_named
from quantize.families.table import TEXT_CONFIG_KEYS
from quantize.jsonfile import Json

_BASE = "model."
_IN_DECODER = ("layers.", "embed_tokens.", "norm.")
_AROUND_DECODER = re.compile(
    r"^(model\.(?:language|text)_model\.|language_model\.model\.)|^language_model\.(?=lm_head)"
)
_OUTSIDE_BASE = (_BASE, "lm_head.", "mtp.")


def usual_names(names: Collection[str], config: Json) -> dict[str, str]:
    """Return the usual name of each tensor that has another. A name that is taken already is not given twice."""
    model_type = str(config.get("model_type"))
    prefixed = _with_usual_prefix(names, config)
    usual = {name: name_in_files(prefixed.get(name, name), model_type) for name in names}
    return {name: new_name for name, new_name in usual.items() if new_name not in names}


def name_in_files(name: str, model_type: str) -> str:
    """Translate the name that a tensor has in a loaded model."""
    for pattern, replacement in family_named(model_type).renames:
        name = re.sub(pattern, replacement, name)
    return name


def _with_usual_prefix(names: Collection[str], config: Json) -> dict[str, str]:
    if "auto_map" in config:  # a model's own code may give its decoder any name
        return {}
    if any(key in config for key in TEXT_CONFIG_KEYS):
        is_bare = any(name.startswith("language_model.layers.") for name in names)
        return {name: _BASE + name for name in names if is_bare and not name.startswith(_OUTSIDE_BASE)}
    doubled = {name: name.removeprefix(_BASE) for name in names if name.startswith(("model.model.", "model.lm_head."))}
    # DeepSeek V4 is released without the prefix, and has other names for its two ends.
    if not any(name in names for name in ("embed_tokens.weight", "model.embed_tokens.weight", "lm_head.weight")):
        return doubled
    is_bare = any(name in names for name in ("embed_tokens.weight", "norm.weight"))
    is_mixed = any(name.startswith("model.layers.") for name in names)
    if is_bare and not is_mixed:
        return doubled | {name: _BASE + name for name in names if not name.startswith(_OUTSIDE_BASE)}
    return doubled | {name: _BASE + name for name in names if is_mixed and name.startswith(_IN_DECODER)}


def in_decoder(name: str) -> str:
    """Return the name that a tensor or a module has in the decoder alone, without a model with images around it."""
    return _AROUND_DECODER.sub(lambda match: _BASE if match[1] else "", name)


def names_as_in(others: Collection[str], names: Collection[str]) -> dict[str, str]:
    """Return the name that each of `names` has in `others`, if those are of the decoder alone, as in GGUF."""
    is_decoder = not any(in_decoder(name) != name for name in others)
    return {name: in_decoder(name) for name in names if is_decoder and in_decoder(name) != name}
