"""Rewrites what transformers saves as the family's releases have it, which is all that llama.cpp's converter reads."""

import re

from tests import tiny
from tests.source import releases

_SIGMOID = {"scoring_func": "sigmoid"}  # without it, the converter routes unlike transformers
_EARLIER_TYPES = {
    "qwen4": {"indexed_attention": "full_attention"},
    "granite4": {"linear_attention": "mamba", "full_attention": "attention"},
}
_EXPERTS = ("num_experts_per_tok", "n_routed_experts", "n_shared_experts", "n_group", "topk_group")
_SETTINGS = {
    **dict.fromkeys(("deepseek_v3", "deepseek_v32", "kimi_k25", "glm_moe_dsa", "minimax_m2"), _SIGMOID),
    "glm4_moe_lite": _SIGMOID | {"first_k_dense_replace": 1},
    "ministral": {"architectures": ["MistralForCausalLM"]},
    "gemma4_unified": {"architectures": ["Gemma4UnifiedForConditionalGeneration"]},
    "deepseek_v4": {"compress_ratios": [0, 4, 128], "num_hash_layers": 1},
    "nemotron_h": {"hybrid_override_pattern": "M-*-", "num_hidden_layers": 4, "layers_block_type": None}
    | dict.fromkeys(_EXPERTS),
}
_RENAMES = {
    "kimi_k25": ((r"(?<=language_model\.model\.)blocks", "layers"),),
    "deepseek_v4": (
        (r"^model\.", ""),
        ("^embed_tokens", "embed"),
        (r"^hc_head\.hc", "hc_head"),
        (r"\.attn\.norm\.", ".attn.kv_norm."),
    ),
}


def rewrite(folder, family, has_mtp=False):
    tiny.edit_json(folder / "config.json", lambda config: _settings(config, family, has_mtp))
    tiny.edit(folder, lambda tensors: _tensors(tensors, family))
    if family == "deepseek_v4":
        releases.release(folder, releases.deepseek_mxfp4, word=".experts.")
    return folder


def _settings(config, family, has_mtp):
    decoder = config.get("text_config", config)
    for key, value in _SETTINGS.get(family, {}).items():
        decoder[key] = value
        if value is None:
            del decoder[key]
    if earlier := _EARLIER_TYPES.get(family):
        decoder["layer_types"] = [earlier.get(kind, kind) for kind in decoder["layer_types"]]
    if family == "deepseek_v4" and has_mtp:
        decoder["compress_ratios"] = [*decoder["compress_ratios"], 0]
    if decoder.get("num_local_experts") == 0:
        decoder["intermediate_size"] = decoder["shared_intermediate_size"]
    if family == "kimi_k25":
        config["architectures"] = ["KimiK25ForConditionalGeneration"]


def _tensors(tensors, family):
    for name in list(tensors):
        tensor = tensors.pop(name)
        for pattern, replacement in _RENAMES.get(family, ()):
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor.mT if family == "qwen3_vl_moe" and ".experts." in name else tensor
