"""The tiny models and the recipes that vLLM is asked to serve."""

import json
from pathlib import Path

import yaml

EXPORTS = ("modelopt", "compressed_tensors")
PLAIN_FP8 = "fp8"  # it stores one scheme
LINEAR = ["attention", "linear_attention", "mlp", "routed_expert", "shared_expert"]
_RECIPES = Path(__file__).resolve().parents[3] / "recipes"

# No square MLP, which would hide a transposition, and q, k and v of whole 128-row tiles.
_WIDE = {"intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
_QWEN3_5 = {"moe_intermediate_size": 256, "num_key_value_heads": 4, "linear_key_head_dim": 64}
_QWEN3_5 |= {"num_hidden_layers": 2, "full_attention_interval": 2}
# How each family's config differs from `tiny.ARCHITECTURES`.
CHANGES = {
    "llama": _WIDE,
    "qwen3_moe": _WIDE | {"moe_intermediate_size": 256},
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5,
    "granitemoe": {"intermediate_size": 256, "num_key_value_heads": 4},
    # Published configs have these two. transformers assumes them, and vLLM does not.
    "deepseek_v3": {"topk_method": "noaux_tc", "scoring_func": "sigmoid"},
    "llama4": _WIDE,
    "idefics3": _WIDE,
}


def shipped_recipes():
    """Return the names of the shipped recipes whose export vLLM reads."""
    return [file.stem for file in sorted(_RECIPES.glob("*.yaml")) if export_of(file.stem) in (*EXPORTS, PLAIN_FP8)]


def export_of(name):
    recipe = yaml.safe_load((_RECIPES / f"{name}.yaml").read_text())
    return recipe.get("export") or export_of(recipe["extends"])


def recipe(*rules, export="modelopt", kv_cache="none"):
    named = {f"rule{index}": entry for index, entry in enumerate(rules)}
    return json.dumps({"export": export, "kv_cache": kv_cache, "serve": [], "rules": named})


def compressed(*rules, **options):
    return recipe(*rules, export="compressed_tensors", **options)


def rule(scheme, *roles, **options):
    return {"scheme": scheme, "roles": roles or LINEAR, **options}


def named(scheme, *names):
    return {"scheme": scheme, "names": names}
