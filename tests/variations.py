"""Ways in which a model can differ from the plainest of its family, for tests against an engine.

A variation applies to every family whose config has the fields that it sets, so a new family needs only a row in
`FAMILIES`. Each field of its config must then be varied here, or be listed in `INERT`.
"""

import dataclasses
import re
from dataclasses import dataclass, field

import torch
import transformers

from tests import tiny

LAYERS, CONTEXT, WINDOW = 2, 1024, 64
# By name: the architecture in `tiny`, and the settings that make it as its published models are.
FAMILIES = {
    "llama": ("llama", {}),
    "mistral": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", {"head_dim": 32}),  # transformers fails at YaRN without it
    "qwen2": ("qwen2", {}),
    "qwen2_moe": ("qwen2_moe", {"moe_intermediate_size": 64}),
    "qwen3": ("qwen3", {}),
    "qwen3_moe": ("qwen3_moe", {"norm_topk_prob": True}),
    "qwen3_5": ("qwen3_5_text", {}),
    "qwen3_5_moe": ("qwen3_5_moe", {}),
    "gemma3": ("gemma3", {"num_hidden_layers": 6, "query_pre_attn_scalar": 32}),
    "granite": ("granite", {"attention_multiplier": 0.2}),
    "granitemoe": ("granitemoe", {"attention_multiplier": 0.2}),
    "gpt_oss": ("gpt_oss", {"rope_parameters": {"rope_type": "default"}}),
    "deepseek_v3": ("deepseek_v3", {}),
}
# Fields that change nothing in the logits of a text.
INERT = {
    *("transformers_version", "architectures", "output_hidden_states", "return_dict", "dtype", "use_cache"),
    *("chunk_size_feed_forward", "is_encoder_decoder", "id2label", "label2id", "problem_type", "pretraining_tp"),
    *("initializer_range", "attention_dropout", "output_router_logits", "router_aux_loss_coef", "router_jitter_noise"),
    *("pad_token_id", "bos_token_id", "eos_token_id", "num_mtp_layers"),
}


@dataclass(frozen=True)
class Variation:
    settings: dict = field(default_factory=dict)  # a family must have all of these fields
    also: dict = field(default_factory=dict)  # these are set whether it has them or not
    if_known: dict = field(default_factory=dict)  # these are set if it has them
    rope: dict = field(default_factory=dict)  # merged into the rope_parameters of layers with full attention
    only: tuple[str, ...] = ()  # the families that it is for, if its fields do not tell
    needs_experts: bool = False
    written: dict = field(default_factory=dict)  # put into config.json afterwards; None removes a key
    renamed: tuple[str, str] | None = None  # a pattern in the tensors' names, and its replacement
    saving: dict = field(default_factory=dict)  # for save_pretrained
    dtype: torch.dtype = torch.bfloat16


def setting(**settings):
    return Variation(settings)


def yarn(only=(), **changes):
    return Variation(rope=_YARN | changes, only=only)


def layers(kind, full, count):
    return ["full_attention" if layer in full else kind for layer in range(count)]


_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_WINDOWED, _LINEAR, _LATENT = ("gemma3", "gpt_oss"), ("qwen3_5", "qwen3_5_moe"), ("deepseek_v3",)
_SOME = ("llama", "qwen3", "gemma3", "deepseek_v3")  # for what no family handles in a way of its own
_WITH_HEADS = tuple(family for family in FAMILIES if family not in _LATENT)
VARIATIONS = {
    "plain": Variation(),
    # Sizes
    "wider heads": Variation(also={"head_dim": 64}, if_known={"query_pre_attn_scalar": 64}, only=_WITH_HEADS),
    "narrower heads": Variation(also={"head_dim": 16}, if_known={"query_pre_attn_scalar": 16}, only=_WITH_HEADS),
    "one key head": Variation({"num_key_value_heads": 1}, only=_WITH_HEADS),
    "other counts": Variation(
        {"num_attention_heads": 6, "num_key_value_heads": 6, "hidden_size": 192, "max_position_embeddings": 4096},
        if_known={"vocab_size": 541, "intermediate_size": 100, "moe_intermediate_size": 72},
    ),
    "26 layers": Variation({"num_hidden_layers": 26}, only=_LATENT),
    "62 layers": Variation({"num_hidden_layers": 62, "head_dim": 16, "query_pre_attn_scalar": 32}),
    "large epsilon": setting(rms_norm_eps=1e-2),
    # Parts
    "tied": setting(tie_word_embeddings=True),
    "untied": Variation({"tie_word_embeddings": False}, only=("gemma3",)),
    "attention biases": setting(attention_bias=True),
    "no attention biases": Variation({"attention_bias": False}, only=("gpt_oss",)),
    "no qkv biases": setting(qkv_bias=False),
    "mlp biases": setting(mlp_bias=True),
    "gelu": setting(hidden_act="gelu"),
    "silu": setting(hidden_activation="silu"),
    "swiglu alpha": setting(swiglu_alpha=1.0),
    "swiglu limit": setting(swiglu_limit=0.5),
    "multipliers": setting(
        attention_multiplier=0.06, embedding_multiplier=3.0, residual_multiplier=0.5, logits_scaling=4.0
    ),
    "no attention multiplier": setting(attention_multiplier=0.0),
    "query scalar": setting(query_pre_attn_scalar=100),
    "capped logits": setting(final_logit_softcapping=1.0),
    "capped scores": setting(attn_logit_softcapping=1.0),
    "bidirectional": setting(use_bidirectional_attention=True),
    # Rotary embeddings
    "rope base": Variation(rope={"rope_theta": 300.0}),
    "linear rope": Variation(rope={"rope_type": "linear", "factor": 4.0}),
    "dynamic rope": Variation(rope={"rope_type": "dynamic", "factor": 4.0}, only=_SOME),
    "long rope": Variation(
        rope=_YARN | {"rope_type": "longrope", "short_factor": [2.0] * 16, "long_factor": [4.0] * 16}, only=("llama",)
    ),
    "llama3 rope": Variation(rope=_LLAMA3 | {"original_max_position_embeddings": 64}),
    "llama3 rope, other band": Variation(rope=_LLAMA3 | {"high_freq_factor": 16.0}, only=("llama",)),
    "partial rope": Variation(rope={"partial_rotary_factor": 0.25}),
    "yarn": yarn(),
    "yarn, ignored keys": yarn(attn_factor=0.5, extrapolation_factor=2.0, finetuned=True, mscale=0.7),
    "yarn, attention factor": yarn(attention_factor=1.5),
    "yarn, mscales": yarn(mscale=3.0, mscale_all_dim=1.0),
    "yarn, equal mscales": yarn(_SOME, mscale=0.707, mscale_all_dim=0.707),
    "yarn, mscale_all_dim alone": yarn(_SOME, mscale_all_dim=2.0),
    "yarn, no factor": yarn(("llama", "qwen3"), factor=None),
    "yarn, beta_fast": yarn(beta_fast=1.0),
    "yarn, beta_slow": yarn(_SOME, beta_slow=8.0),
    "yarn, betas of the same ramp": yarn(_SOME, beta_fast=33.0, beta_slow=1.01),
    "yarn, not truncated": yarn(("llama", "qwen3", "deepseek_v3"), truncate=False),
    "yarn, as transformers 4 wrote it": Variation(
        written={"rope_parameters": None, "rope_theta": 500, "rope_scaling": {"type": "yarn", "factor": 4}},
        only=("llama", "qwen2", "deepseek_v3"),
    ),
    "local rope base": Variation(
        written={"rope_parameters": None, "rope_theta": 1e6, "rope_local_base_freq": 100.0}, only=("gemma3",)
    ),
    "scaled local rope": Variation(
        {"rope_parameters": {"sliding_attention": {"rope_type": "linear", "factor": 4.0}}}, only=("gemma3",)
    ),
    "uneven rope sections": Variation(rope={"mrope_section": [6, 1, 1]}, only=_LINEAR),
    "rope by halves": setting(rope_interleave=False),
    # Windows and layers
    "window": Variation({"sliding_window": WINDOW}, if_known={"use_sliding_window": True, "max_window_layers": 1}),
    "window of the whole context": Variation(
        {"sliding_window": CONTEXT}, if_known={"use_sliding_window": True, "max_window_layers": 1}
    ),
    "unused window": Variation(written={"sliding_window": 8}, only=("llama", "qwen2", "qwen3_moe", "granite")),
    "window by layer": Variation(
        {"use_sliding_window": True, "sliding_window": 8, "layer_types": layers("sliding_attention", (0,), LAYERS)}
    ),
    "every third layer full": Variation(
        {"num_hidden_layers": 6, "layer_types": layers("sliding_attention", (2, 5), 6)}, only=_WINDOWED
    ),
    "every layer full": Variation({"num_hidden_layers": 2, "layer_types": ["full_attention"] * 2}, only=_WINDOWED),
    "no layer full": Variation({"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 6}, only=_WINDOWED),
    "first layer full": Variation(
        {"num_hidden_layers": 2, "layer_types": layers("sliding_attention", (0,), 2)}, only=_WINDOWED
    ),
    "every other layer linear": Variation({"layer_types": layers("linear_attention", (1, 3), 4)}, only=_LINEAR),
    "no layer linear": Variation({"layer_types": ["full_attention"] * 4}, only=_LINEAR),
    "every layer linear": Variation({"layer_types": ["linear_attention"] * 4}, only=_LINEAR),
    "irregular linear layers": Variation({"layer_types": layers("linear_attention", (1, 2), 4)}, only=_LINEAR),
    # Linear and latent attention
    "other linear heads": setting(linear_num_key_heads=1, linear_num_value_heads=3, linear_conv_kernel_dim=3),
    "larger linear heads": setting(linear_key_head_dim=64, linear_value_head_dim=64),
    "unequal linear heads": setting(linear_value_head_dim=64),
    "no query rank": setting(q_lora_rank=None),
    "other latent sizes": setting(
        q_lora_rank=96, kv_lora_rank=64, qk_nope_head_dim=48, qk_rope_head_dim=8, v_head_dim=16
    ),
    # Experts
    "one expert a token": setting(num_experts_per_tok=1),
    "every expert": Variation(
        {"num_experts_per_tok": 3}, if_known={"num_experts": 3, "num_local_experts": 3, "n_routed_experts": 3}
    ),
    "top-k normalised": setting(norm_topk_prob=True),
    "top-k not normalised": setting(norm_topk_prob=False),
    "every other layer sparse": setting(decoder_sparse_step=2),
    "one dense layer": setting(mlp_only_layers=[0]),
    "no dense layer": setting(first_k_dense_replace=0),
    "no sparse layer": setting(first_k_dense_replace=LAYERS),
    "narrow shared expert": setting(shared_expert_intermediate_size=32),
    "two shared experts": setting(n_shared_experts=2, routed_scaling_factor=0.5),
    "no shared expert": setting(n_shared_experts=0),
    "groups of experts": setting(n_routed_experts=12, n_group=4, topk_group=2, num_experts_per_tok=3),
    "every group of experts": setting(n_group=2, topk_group=2),
    # Files
    "float32": Variation(dtype=torch.float32),
    "float16": Variation(dtype=torch.float16, only=_SOME),
    "stacked experts": Variation(saving={"save_original_format": False}, needs_experts=True),
    "no prefix": Variation({"tie_word_embeddings": True}, renamed=(r"^model\.", ""), only=_SOME),
}  # fmt: skip


def fields_of(family):
    config = tiny.config(FAMILIES[family][0]).get_text_config()
    return {entry.name for entry in dataclasses.fields(config)}


def unvaried(family):
    """The fields of the family's config that no variation sets."""
    varied = {"rope_parameters"}
    for variation in (VARIATIONS[name] for name in variations_of(family)):
        varied |= {*variation.settings, *variation.also, *variation.if_known}
    return fields_of(family) - varied - INERT - {"num_hidden_layers"}


def variations_of(family):
    fields = fields_of(family)
    return [
        name
        for name, variation in VARIATIONS.items()
        if family in (variation.only or FAMILIES)
        and variation.settings.keys() <= fields
        and ("num_experts_per_tok" in fields or not variation.needs_experts)
    ]


def save(folder, family, name, **usual):
    """Save the varied model, without a tokenizer. `usual` are settings for every variation."""
    (architecture, published), variation, fields = FAMILIES[family], VARIATIONS[name], fields_of(family)
    known = {key: value for key, value in variation.if_known.items() if key in fields}
    settings = published | usual | variation.settings | variation.also | known
    if variation.rope:
        rope = settings["rope_parameters"] = tiny.config(architecture, **settings).get_text_config().rope_parameters
        rope.get("full_attention", rope).update(variation.rope)
    model = tiny.build(architecture, **settings)
    for buffer in (buffer for key, buffer in model.named_buffers() if key.endswith("correction_bias")):
        buffer.normal_(std=0.1)
    model.to(variation.dtype).save_pretrained(folder, **variation.saving)
    tiny.edit_json(folder / transformers.CONFIG_NAME, lambda config: _rewrite(config, variation.written))
    if variation.renamed:
        tiny.edit(folder, lambda tensors: _rename(tensors, *variation.renamed))
    return folder


def _rewrite(config, changes):
    config.update(changes)
    for key in (key for key, value in changes.items() if value is None):
        del config[key]


def _rename(tensors, pattern, replacement):
    for name in list(tensors):
        tensors[re.sub(pattern, replacement, name)] = tensors.pop(name)
