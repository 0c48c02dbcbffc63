"""A tiny config of every family that transformers has, made by shrinking its defaults."""

import copy
import re

import transformers
from transformers.models.auto import modeling_auto

from tests.families.unusual import RELEASED, UNUSUAL
from tests.tiny import VOCAB

SEEING = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
FAMILIES = sorted({*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *SEEING})
LAYERS = 4
_LAYER_COUNT = r"(num|n)_(hidden_|decoder_|encoder_)?(layers?|blocks)|(decoder|encoder)_layers|depth"
# The first pattern that matches a key gives its value. No MLP is square, which would hide a transposition.
_SIZES = {
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCAB,
    r"(out_|text_|vision_|decoder_|output_|projector_)?hidden_size|d_model|n_embd|dim|(embed|emb|hidden)_dim": 128,
    r"embedding_(size|dim)|word_embed_proj_dim|projection_dim|d_embed|lru_width|(input|output)_embedding_size": 128,
    r"moe_intermediate_size|(moe_)?shared_(experts?_)?intermediate_size|moe_shared_expert_intermediate_size": 192,
    r"share_expert_dim|expert_ffn_hidden_size": 192,
    r"(\w+_)?intermediate_size(_\w+)?|(\w+_)?ffn_(dim|hidden_size)|n_inner|d_ff|dff|d_inner|dim_ff|mlp_dim": 256,
    _LAYER_COUNT: LAYERS,
    r"(num|n)_(attention_|query_|decoder_attention_)?heads?|(decoder|encoder)_attention_heads|attention_heads": 4,
    r"(num|n)_(global_)?(key_value|kv)_heads|kv_n_heads": 2,
    r"(\w+_)?qk_rope_head_dim|rotary_dim": 16,
    r"(global_|v_|qk_nope_|attention_|index_|linear_key_|linear_value_|linear_|swa_)?head_dim": 32,
    r"kv_channels|d_kv|dim_head": 32,
    r"(q|kv|o)_lora_rank": 64,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts": 4,
    r"num_experts_per_tok(en)?|moe_(top_?)?k|top_k_experts": 2,
    r"n_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r"linear_num_(key_|value_)?heads|index_n_heads": 4,
    r"hidden_size_per_layer_input|laurel_rank": 32,
    r"mamba_n_heads|mamba_num_heads": 8,
    r"mamba_d_head|mamba_head_dim": 32,
    r"mamba_d_state|ssm_state_size|state_size|mamba_chunk_size|chunk_size|mamba_dt_rank|time_step_rank": 16,
}
_SPECIAL = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


def config(family, **changes):
    kind = transformers.CONFIG_MAPPING[family]
    settings = _merged(_shrunk(kind()), copy.deepcopy(UNUSUAL.get(family, {})))
    settings.get("text_config", settings).update(RELEASED.get(family, {}) | changes)
    return kind(**settings)


def auto_class(family):
    return transformers.AutoModelForImageTextToText if family in SEEING else transformers.AutoModelForCausalLM


def _shrunk(default):
    settings = vars(default)
    layers = next((value for key, value in settings.items() if re.fullmatch(_LAYER_COUNT, key)), None)
    small = {"is_decoder": True} if settings.get("is_decoder") is False and "add_cross_attention" in settings else {}
    for key, value in settings.items():
        size = next((size for pattern, size in _SIZES.items() if re.fullmatch(pattern, key)), None)
        if isinstance(value, transformers.PreTrainedConfig):
            own = _shrunk(value)
            small[key] = {"model_type": value.model_type} | own | UNUSUAL.get(value.model_type, {})
        elif type(value) is int and value > 0 and size:
            small[key] = size
        elif key in _SPECIAL and value is not None:
            small[key] = _SPECIAL[key]
        elif re.search(r"token_(id|index)$", key) and type(value) is int and value >= VOCAB:
            small[key] = VOCAB - 1 - len([one for one in small if "token_i" in one])
        elif isinstance(value, list) and len(value) == layers and layers != LAYERS:
            small[key] = [size] * LAYERS if size else _every_kind(value)
    if "kv_lora_rank" in small:  # latent attention
        small = {key: value for key, value in small.items() if key != "head_dim"} | {"num_key_value_heads": 4}
    return small


def _every_kind(by_layer):
    """A value for each of a few layers, with each kind that the whole model has."""
    kinds = [one for index, one in enumerate(by_layer) if one not in by_layer[:index]]
    return (kinds * LAYERS)[:LAYERS]


def _merged(base, over):
    if not isinstance(base, dict) or not isinstance(over, dict):
        return over
    return base | {key: _merged(base.get(key), value) for key, value in over.items()}
