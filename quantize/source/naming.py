"""Gives a source's tensors the names that `save_pretrained` usually writes, which are the ones that engines look for.

transformers also loads a tensor that lacks the `model.` prefix or has it twice, and one that is named as in memory.
"""

import re
from collections.abc import Collection

from quantize.families.table import TEXT_CONFIG_KEYS
from quantize.jsonfile import Json

_BASE = "model."
_IN_DECODER = ("layers.", "embed_tokens.", "norm.")
_OUTSIDE_BASE = (_BASE, "lm_head.", "mtp.")

_MIXTRAL = ((r"\.mlp\.", ".block_sparse_moe."),)
_GRANITE = (
    (r"\.experts\.gate_up_proj$", ".input_linear.weight"),
    (r"\.experts\.down_proj$", ".output_linear.weight"),
    (r"\.router\.weight$", ".router.layer.weight"),
)
# By model_type: a pattern of a name in memory, and what stands in its place in the files.
_IN_MEMORY: dict[str, tuple[tuple[str, str], ...]] = {
    **dict.fromkeys(("mixtral", "minimax", "minimax_m2"), _MIXTRAL),
    **dict.fromkeys(("granitemoe", "granitemoeshared", "granitemoehybrid"), _GRANITE),
    "phimoe": ((r"\.mlp\.router\.", ".mlp.gate."), *_MIXTRAL),
}
_NUMBERED_EXPERTS = ("mixtral", "minimax", "minimax_m2", "phimoe", "lfm2_moe")

# By the name of the list of layers: the embedding table, where that is not `embed_tokens` beside the list.
_TABLES = {
    "transformer.h": "transformer.wte",
    "transformer.blocks": "transformer.wte",
    "backbone.layers": "backbone.embeddings",
    "gpt_neox.layers": "gpt_neox.embed_in",
    "gpt_neox_japanese.layers": "gpt_neox_japanese.embed_in",
}
_TABLES_BY_FAMILY = dict.fromkeys(("bloom", "falcon"), "transformer.word_embeddings")


def usual_names(names: Collection[str], config: Json) -> dict[str, str]:
    """Return the usual name of each tensor that has another. A name that is taken already is not given twice."""
    model_type = str(config.get("model_type"))
    prefixed = _with_usual_prefix(names, config)
    usual = {name: name_in_files(prefixed.get(name, name), model_type) for name in names}
    return {name: new_name for name, new_name in usual.items() if new_name not in names}


def name_in_files(name: str, model_type: str) -> str:
    """Translate the name that a tensor has in a loaded model."""
    for pattern, replacement in _IN_MEMORY.get(model_type, ()):
        name = re.sub(pattern, replacement, name)
    return name


def expert_leaf(projection: str, model_type: str) -> str:
    """Return what the family's loaders call an expert's gate, up or down matrix."""
    if model_type in _NUMBERED_EXPERTS:
        return {"gate": "w1", "up": "w3", "down": "w2"}[projection]
    return f"{projection}_proj"


def table_name(layers: str, model_type: str) -> str | None:
    """Return the name of the embedding table of a decoder whose list of layers is `layers`, if it is known."""
    beside = f"{layers.removesuffix('layers')}embed_tokens" if layers.endswith(".layers") else None
    module = _TABLES_BY_FAMILY.get(model_type) or _TABLES.get(layers) or beside
    return module and f"{module}.weight"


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
