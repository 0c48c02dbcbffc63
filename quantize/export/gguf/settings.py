"""A model's settings as GGUF's keys, and back again as llama.cpp reads them.

The plan goes there and back, so that any setting that llama.cpp would not honour is refused.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from quantize.engine.model.architecture import decoder_settings
from quantize.export.gguf.families import Family
from quantize.jsonfile import Json

ROPE_FACTORS = "rope_freqs.weight"
# Keys that hold one setting as it is. A type's name makes a number a float.
_COMMON = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "vocab_size": "vocab_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_USED = {"expert_used_count": "num_experts_per_tok"}
_LOCAL_EXPERTS = _USED | {"expert_count": "num_local_experts"}
_QWEN_EXPERTS = _USED | {"expert_count": "num_experts", "expert_feed_forward_length": "moe_intermediate_size"}
_QWEN_SHARED = _QWEN_EXPERTS | {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"}
_LINEAR_ATTENTION = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_GRANITE = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_WINDOW = {"attention.sliding_window": "sliding_window"}
_OWN = {
    "mixtral": _LOCAL_EXPERTS,
    "qwen2_moe": _QWEN_SHARED,
    "qwen3_moe": _QWEN_EXPERTS,
    "qwen3_5_text": _LINEAR_ATTENTION,
    "qwen3_5_moe_text": _LINEAR_ATTENTION | _QWEN_SHARED,
    "gemma3_text": _WINDOW | {"final_logit_softcapping": "final_logit_softcapping"},
    "granite": _GRANITE,
    "granitemoe": _GRANITE | _LOCAL_EXPERTS,
    "gpt_oss": _LOCAL_EXPERTS | _WINDOW | {"expert_feed_forward_length": "intermediate_size"},
    "deepseek_v3": _USED
    | {
        "expert_count": "n_routed_experts",
        "expert_feed_forward_length": "moe_intermediate_size",
        "expert_shared_count": "n_shared_experts",
        "expert_weights_scale": "routed_scaling_factor",
        "expert_weights_norm": "norm_topk_prob",
        "expert_group_count": "n_group",
        "expert_group_used_count": "topk_group",
        "leading_dense_block_count": "first_k_dense_replace",
        "attention.q_lora_rank": "q_lora_rank",
        "attention.kv_lora_rank": "kv_lora_rank",
        "attention.value_length_mla": "v_head_dim",
        "rope.dimension_count": "qk_rope_head_dim",
    },
}
_FLOATS = ("epsilon", "scale", "softcapping")
_YARN = {
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
# Settings that llama.cpp fixes, or works out by itself.
_ASSUMED = (
    *("hidden_act", "hidden_activation", "sliding_window", "layer_types", "norm_topk_prob", "query_pre_attn_scalar"),
    *(
        "attn_logit_softcapping",
        "use_bidirectional_attention",
        "decoder_sparse_step",
        "mlp_only_layers",
        "swiglu_limit",
    ),
    *("rope_interleave", "linear_value_head_dim", "qk_nope_head_dim", "rope_parameters"),
)
_ROPE_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "partial_rotary_factor": 1}
# Text has one position a token, so sections change nothing. YaRN's ramp always starts at a whole dimension.
_ROPE_UNJUDGED = ("type", "mrope_section", "mrope_interleaved", "truncate")
_SCALE_FREQUENCIES = ("llama", "granite", "granitemoe")
_SIGMOID, _GEMMA_27B_LAYERS = 2, 62


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def write(family: Family, config: Any) -> Json:
    """From transformers' settings. The keys lack the architecture's prefix."""
    keys = {key: getattr(config, name, None) for key, name in (_COMMON | _OWN.get(family.model_type, {})).items()}
    keys = {key: float(value) if key.endswith(_FLOATS) else value for key, value in keys.items() if value is not None}
    size, rope = head_size(config), config.rope_parameters
    if family.architecture == "gemma3":
        keys["rope.freq_base_swa"], rope = float(rope["sliding_attention"]["rope_theta"]), rope["full_attention"]
    keys |= {"attention.key_length": size, "attention.value_length": size, "rope.freq_base": float(rope["rope_theta"])}
    keys.setdefault("rope.dimension_count", int(size * rope.get("partial_rotary_factor", 1)))
    if rope.get("rope_type") in ("linear", "yarn"):
        keys |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": float(rope["factor"])}
        keys |= {key: (float if "beta" in key else int)(rope[name]) for key, name in _YARN.items() if rope.get(name)}
    if family.architecture.startswith("qwen35"):
        keys["ssm.inner_size"] = config.linear_value_head_dim * config.linear_num_value_heads
        keys["full_attention_interval"] = [*config.layer_types, "full_attention"].index("full_attention") + 1
        keys["rope.dimension_sections"] = [*rope.get("mrope_section", (11, 11, 10)), 0][:4]
    if family.architecture == "deepseek2":
        keys |= {
            "attention.head_count_kv": 1,
            "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
            "attention.value_length": config.kv_lora_rank,
            "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
            "expert_gating_func": _SIGMOID,
        }
        keys |= {"rope.scaling.yarn_log_multiplier": 0.1 * rope["mscale_all_dim"]} if rope.get("mscale_all_dim") else {}
    return keys


def read(family: Family, keys: Json, tensors: Mapping[str, tuple[int, ...]], rope_factors: Tensor | None) -> Json:
    """A config.json. `tensors` are the file's shapes. What llama.cpp would not run raises KeyError or ValueError."""
    config = {name: keys[key] for key, name in (_COMMON | _OWN.get(family.model_type, {})).items() if key in keys}
    layers, heads = keys["block_count"], keys["attention.head_count"]
    if not 0 < layers <= len(tensors):
        raise ValueError(f"it counts {layers} layers")
    size = config.setdefault("head_dim", keys["embedding_length"] // heads)
    config.setdefault("num_key_value_heads", heads)
    config |= {"model_type": family.model_type, "vocab_size": tensors["token_embd.weight"][0], "pad_token_id": None}
    config |= {"tie_word_embeddings": "output.weight" not in tensors}
    config |= {"attention_bias": any(name.endswith("attn_output.bias") for name in tensors)}
    config |= {"mlp_bias": any(name.endswith("ffn_down.bias") for name in tensors)}
    rope = config["rope_parameters"] = _rope(keys, size, rope_factors)
    match family.architecture:
        case "qwen2moe" | "qwen3moe":
            config["norm_topk_prob"] = family.architecture == "qwen3moe"
        case "qwen35" | "qwen35moe":
            config["linear_value_head_dim"] = keys["ssm.inner_size"] // keys["ssm.time_step_rank"]
            config["layer_types"] = _every(keys.get("full_attention_interval", 4), layers, "linear_attention")
            rope |= {"mrope_section": keys["rope.dimension_sections"][:3], "mrope_interleaved": True}
            rope["partial_rotary_factor"] = keys["rope.dimension_count"] / size
        case "gemma3":
            config["layer_types"] = _every(6, layers, "sliding_attention")
            config["query_pre_attn_scalar"] = keys["embedding_length"] // heads if layers == _GEMMA_27B_LAYERS else size
            local = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base_swa", 10000.0)}
            config["rope_parameters"] = {"full_attention": rope, "sliding_attention": local}
        case "gpt-oss":
            config |= {"layer_types": _every(2, layers, "sliding_attention"), "swiglu_limit": 7.0}
        case "deepseek2":
            if keys.get("expert_gating_func") != _SIGMOID:
                raise ValueError("it is a DeepSeek that routes by softmax, and only V3's kind is read")
            config["qk_nope_head_dim"] = keys["attention.key_length_mla"] - keys["rope.dimension_count"]
            config |= {"num_key_value_heads": heads, "head_dim": keys["rope.dimension_count"]}
            config = {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "norm_topk_prob": False} | config
            if scale := keys.get("rope.scaling.yarn_log_multiplier"):
                rope |= dict.fromkeys(("mscale", "mscale_all_dim"), 10 * scale)
    return config


def _every(interval: int, layers: int, otherwise: str) -> list[str]:
    return [otherwise if (layer + 1) % interval else "full_attention" for layer in range(layers)]


def _rope(keys: Json, size: int, factors: Tensor | None) -> Json:
    rope = {"rope_type": "default", "rope_theta": keys.get("rope.freq_base", 10000.0)}
    if factors is not None:
        llama3 = rope | {
            "rope_type": "llama3",
            "factor": factors.max().item(),
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
        }
        for tried in (llama3 | {"original_max_position_embeddings": 2**power} for power in (13, *range(4, 21))):
            if factors.shape == (size // 2,) and torch.allclose(factors, llama3_factors(tried, size), rtol=1e-4):
                return tried
        raise ValueError("its rotary frequencies are not scaled as Llama 3's are")
    if (kind := keys.get("rope.scaling.type", "none")) != "none":
        rope |= {"rope_type": kind, "factor": keys["rope.scaling.factor"]}
        rope |= {name: keys[key] for key, name in _YARN.items() if key in keys and kind == "yarn"}
    return rope


def llama3_factors(rope: Json, size: int) -> Tensor:
    """What each rotary frequency is divided by."""
    wavelengths = 2 * math.pi * rope["rope_theta"] ** (torch.arange(0, size, 2, dtype=torch.float64) / size)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = ((rope["original_max_position_embeddings"] / wavelengths - low) / (high - low)).clamp(0, 1)
    return (1 / ((1 - kept) / rope["factor"] + kept)).float()


def rope_factors(config: Any) -> Tensor | None:
    rope = config.rope_parameters
    return llama3_factors(rope, head_size(config)) if rope.get("rope_type") == "llama3" else None


def unhonoured(family: Family, config: Any) -> Iterator[str]:
    """The settings under which llama.cpp would compute something else."""
    shapes = {"token_embd.weight": (config.vocab_size,)} | dict.fromkeys(map(str, range(config.num_hidden_layers)), ())
    try:
        theirs = decoder_settings(read(family, write(family, config), shapes, rope_factors(config)))
    except (KeyError, ValueError) as error:
        yield str(error)
        return
    if rope_factors(config) is not None and family.architecture not in _SCALE_FREQUENCIES:
        yield f"its {family.architecture} does not scale rotary frequencies as Llama 3 does"
    for name in _ASSUMED:
        ours, assumed = (_plain(getattr(one, name, None)) for one in (config, theirs))
        if name == "sliding_window" and (
            family.architecture != "gemma3" and "sliding_attention" not in getattr(config, "layer_types", ())
        ):
            continue  # unused, or Mistral's, which `ignored_window` tells of
        if hasattr(config, name) and hasattr(theirs, name) and ours != assumed:  # the family may ignore a stray key
            yield f"it takes {name} to be {assumed}, and the model has {ours}"


def ignored_window(family: Family, config: Any) -> int | None:
    window = getattr(config, "sliding_window", None)
    return window if family.architecture == "llama" and window and window < config.max_position_embeddings else None


def _plain(value: Any) -> Any:
    """Without what changes nothing, and in float32's precision."""
    if isinstance(value, dict):
        said = {key: one for key, one in value.items() if one is not None and one != _ROPE_DEFAULTS.get(key)}
        return {key: _plain(one) for key, one in said.items() if key not in _ROPE_UNJUDGED}
    return float(f"{value:.5g}") if isinstance(value, float) else list(value) if isinstance(value, tuple) else value
