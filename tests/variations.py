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
FIRST = tuple(FAMILIES)  # these also get the variations that every family handles with the same code
FAMILIES |= {name: (name, {}) for name in (*tiny.FOR_GGUF, "phi3", "olmo2")}
FAMILIES["llama4"] = "llama4", {"num_hidden_layers": 4}
# Fields that change nothing in the logits of a text.
INERT = {
    *("transformers_version", "architectures", "output_hidden_states", "return_dict", "dtype", "use_cache"),
    *("chunk_size_feed_forward", "is_encoder_decoder", "id2label", "label2id", "problem_type", "pretraining_tp"),
    *("initializer_range", "attention_dropout", "output_router_logits", "router_aux_loss_coef", "router_jitter_noise"),
    *("pad_token_id", "bos_token_id", "eos_token_id", "num_mtp_layers", "num_nextn_predict_layers"),
    *("resid_pdrop", "embd_pdrop", "hidden_dropout", "num_logits_to_keep", "mtp_layers_block_type"),
    *("use_mamba_kernels", "mamba_ssm_cache_dtype", "moe_shared_expert_overlap", "residual_in_fp32", "expand"),
    *("rescale_prenorm_residual", "time_step_max", "time_step_floor"),
}


@dataclass(frozen=True)
class Variation:
    settings: dict = field(default_factory=dict)  # a family must have all of these fields
    also: dict = field(default_factory=dict)  # these are set whether it has them or not
    if_known: dict = field(default_factory=dict)  # these are set if it has them
    rope: dict = field(default_factory=dict)  # merged into the rope_parameters of layers with full attention
    only: tuple[str, ...] = ()  # the families that it is for, if its fields do not tell
    but: tuple[str, ...] = ()  # those that transformers cannot build with it, or in which it is the plain case
    needs_experts: bool = False
    written: dict = field(default_factory=dict)  # put into config.json afterwards; None removes a key
    renamed: tuple[str, str] | None = None  # a pattern in the tensors' names, and its replacement
    saving: dict = field(default_factory=dict)  # for save_pretrained
    dtype: torch.dtype = torch.bfloat16


def setting(only=(), but=(), **settings):
    return Variation(settings, only=only, but=but)


def yarn(only=FIRST, **changes):
    return Variation(rope=_YARN | changes, only=only, but=("phi3",))


def layers(kind, full, count):
    return ["full_attention" if layer in full else kind for layer in range(count)]


_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
_LLAMA3 = _YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LONG = {"rope_type": "longrope", "short_factor": [1.5] * 16, "long_factor": [float(n) for n in range(1, 17)]}
_WINDOWED, _LINEAR = ("gemma3", "gpt_oss", "olmo3"), ("qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen4")
_GLM4V, _RUNS = ("glm4v_moe",), {"mrope_section": [4, 6, 6]}
_INDEXED = ("deepseek_v32", "glm_moe_dsa")
_LATENT = ("deepseek_v3", "glm4_moe_lite", "kimi_k25", *_INDEXED)
_GEMMA4, _NEMOTRON = ("gemma4", "gemma4_moe", "gemma4_unified"), ("nemotron_h", "nemotron_h_moe")
_OWN_YARN = (*FIRST, *_INDEXED, "ministral3", "deepseek_v4", "olmo3")
# These keep some matrices in the source's dtype, and llama.cpp rounds their inputs to it. In bfloat16 that sways an
# indexer's picks, and Gemma 4 magnifies it, so their values are saved in float32.
_NOISY_IN_BFLOAT16 = (*_GEMMA4, *_INDEXED)
_ATTENTION_ONLY = {"layer_types": ["full_attention"] * 2, "position_embedding_type": "rope"}
_SOME = ("llama", "qwen3", "gemma3", "deepseek_v3")  # for what no family handles in a way of its own
VARIATIONS = {
    "plain": Variation(),
    # Sizes
    "wider heads": Variation(also={"head_dim": 64}, if_known={"query_pre_attn_scalar": 64}),
    "narrower heads": Variation(also={"head_dim": 16}, if_known={"query_pre_attn_scalar": 16}),
    "wider heads and sections": Variation({"num_attention_heads": 2}, also={"head_dim": 64}, rope=_RUNS, only=_GLM4V),
    "one key head": setting(but=("deepseek_v4",), num_key_value_heads=1),
    "other counts": Variation(
        {"num_attention_heads": 6, "num_key_value_heads": 6, "hidden_size": 192, "max_position_embeddings": 4096},
        if_known={"vocab_size": 541, "intermediate_size": 100, "moe_intermediate_size": 72}
        | {"intermediate_size_mlp": 40, "shared_intermediate_size": 24, "moe_shared_expert_intermediate_size": 40},
    ),
    "other counts of one key head": Variation(
        {"num_attention_heads": 6, "num_key_value_heads": 1, "hidden_size": 192, "max_position_embeddings": 4096}
        | {"vocab_size": 541, "moe_intermediate_size": 72, "head_dim": 128, "q_lora_rank": 96}
        | {"o_groups": 3, "o_lora_rank": 32}
    ),
    "26 layers": Variation({"num_hidden_layers": 26}, only=_LATENT),
    "62 layers": Variation({"num_hidden_layers": 62, "head_dim": 16, "query_pre_attn_scalar": 32}),
    "large epsilon": setting(rms_norm_eps=1e-2),
    "large norm_eps": setting(norm_eps=1e-2),
    "large layer_norm_epsilon": setting(layer_norm_epsilon=1e-2),
    # Parts
    "tied": setting(but=(*_GEMMA4, "lfm2", "lfm2_moe"), tie_word_embeddings=True),
    "untied": Variation({"tie_word_embeddings": False}, only=("gemma3", *_GEMMA4, "lfm2", "lfm2_moe")),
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
    "bidirectional": setting(("gemma3",), use_bidirectional_attention=True),
    "all bidirectional": setting(_GEMMA4, use_bidirectional_attention="all"),
    "images bidirectional": setting(_GEMMA4, use_bidirectional_attention="vision"),
    "logits not capped": setting(_GEMMA4, final_logit_softcapping=None),
    "head norms": setting(("glm4_moe",), use_qk_norm=True),
    "no head norms": setting(("llama4",), use_qk_norm=False),
    # Rotary embeddings
    "rope base": Variation(rope={"rope_theta": 300.0}),
    "linear rope": Variation(rope={"rope_type": "linear", "factor": 4.0}, but=("phi3",)),
    "dynamic rope": Variation(rope={"rope_type": "dynamic", "factor": 4.0}, only=_SOME),
    "long rope": Variation(
        rope=_YARN | {"rope_type": "longrope", "short_factor": [2.0] * 16, "long_factor": [4.0] * 16}, only=("llama",)
    ),
    "short factors": Variation({"original_max_position_embeddings": 256}, rope=_LONG),
    "long factors": Variation({"original_max_position_embeddings": 16}, rope=_LONG | {"attention_factor": 1.3}),
    "llama3 rope": Variation(
        rope=_LLAMA3 | {"original_max_position_embeddings": 64}, only=(*FIRST, "llama4", "smollm3", "granite4")
    ),
    "llama3 rope, no band": Variation(
        rope=_LLAMA3 | {"original_max_position_embeddings": 64, "high_freq_factor": 1.0}, only=("llama4",)
    ),
    "proportional rope": Variation(rope={"partial_rotary_factor": 0.5, "factor": 2.0}, only=_GEMMA4),
    "query temperature": Variation(rope={"llama_4_scaling_beta": 1.0}, only=("ministral3",)),
    "rope in Granite 4": setting(position_embedding_type="rope"),
    "other bases": setting(rope_theta=300.0, compress_rope_theta=2000.0, partial_rotary_factor=0.125),
    "llama3 rope, other band": Variation(rope=_LLAMA3 | {"high_freq_factor": 16.0}, only=("llama",)),
    "partial rope": Variation(rope={"partial_rotary_factor": 0.25}, but=_GEMMA4),
    "whole rope and sections": Variation(rope=_RUNS | {"partial_rotary_factor": 1.0}, only=_GLM4V),
    "yarn": yarn(()),
    "yarn, ignored keys": yarn(attn_factor=0.5, extrapolation_factor=2.0, finetuned=True, mscale=0.7),
    "yarn, attention factor": yarn(_OWN_YARN, attention_factor=1.5),
    "yarn, no attention factor": yarn(("deepseek_v4", "glm_moe_dsa"), attention_factor=1.0),
    "yarn, mscales": yarn(_OWN_YARN, mscale=3.0, mscale_all_dim=1.0),
    "yarn, equal mscales": yarn((*_SOME, *_INDEXED), mscale=0.707, mscale_all_dim=0.707),
    "yarn, mscale_all_dim alone": yarn(_SOME, mscale_all_dim=2.0),
    "yarn, no factor": yarn(("llama", "qwen3"), factor=None),
    "yarn, beta_fast": yarn(beta_fast=1.0),
    "yarn, beta_slow": yarn(_SOME, beta_slow=8.0),
    "yarn, betas of the same ramp": yarn(_SOME, beta_fast=33.0, beta_slow=1.01),
    "yarn, not truncated": yarn(("llama", "qwen3", "deepseek_v3"), truncate=False),
    "yarn, as transformers 4 wrote it": Variation(
        written={"rope_parameters": None, "rope_theta": 500, "rope_scaling": {"type": "yarn", "factor": 4}},
        only=("llama", "qwen2", "deepseek_v3", "glm4_moe"),
    ),
    "local rope base": Variation(
        written={"rope_parameters": None, "rope_theta": 1e6, "rope_local_base_freq": 100.0}, only=("gemma3",)
    ),
    "scaled local rope": Variation(
        {"rope_parameters": {"sliding_attention": {"rope_type": "linear", "factor": 4.0}}}, only=("gemma3",)
    ),
    "uneven rope sections": Variation(rope={"mrope_section": [6, 1, 1]}, only=(*_LINEAR[:2], "qwen4", "qwen3_vl")),
    "rope by halves": setting(rope_interleave=False),
    # Windows and layers
    "window": Variation({"sliding_window": WINDOW}, if_known={"use_sliding_window": True, "max_window_layers": 1}),
    "window of the whole context": Variation(
        {"sliding_window": CONTEXT}, if_known={"use_sliding_window": True, "max_window_layers": 1}, only=FIRST
    ),
    "unused window": Variation(written={"sliding_window": 8}, only=("llama", "qwen2", "qwen3_moe", "granite")),
    "window by layer": Variation(
        {"use_sliding_window": True, "sliding_window": 8, "layer_types": layers("sliding_attention", (0,), LAYERS)},
        if_known={"num_hidden_layers": LAYERS},
    ),
    "short window by layer": setting(
        ("ministral",), sliding_window=WINDOW, layer_types=layers("sliding_attention", (0,), LAYERS)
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
    "no layer linear": Variation({"layer_types": ["full_attention"] * 4}, only=_LINEAR[:3]),
    "every layer linear": Variation({"layer_types": ["linear_attention"] * 4}, only=_LINEAR),
    "irregular linear layers": Variation({"layer_types": layers("linear_attention", (1, 2), 4)}, only=_LINEAR),
    # Linear and latent attention
    "other linear heads": setting(linear_num_key_heads=1, linear_num_value_heads=3, linear_conv_kernel_dim=3),
    "larger linear heads": setting(linear_key_head_dim=64, linear_value_head_dim=64),
    "unequal linear heads": setting(linear_value_head_dim=64),
    "no query rank": setting(but=(*_INDEXED, "deepseek_v4"), q_lora_rank=None),
    "other latent sizes": setting(
        q_lora_rank=96, kv_lora_rank=64, qk_nope_head_dim=48, qk_rope_head_dim=8, v_head_dim=16
    ),
    # Gemma 4
    "irregular windows": Variation(
        {"num_hidden_layers": 5, "layer_types": layers("sliding_attention", (0, 3, 4), 5), "num_kv_shared_layers": 0},
        only=_GEMMA4,
    ),
    "shared cache, wide MLPs": setting(num_kv_shared_layers=2, use_double_wide_mlp=True),
    "cache shared from afar": setting(num_kv_shared_layers=1),
    "own values": setting(attention_k_eq_v=False),
    "keys as values": Variation({"attention_k_eq_v": True}, also={"num_global_key_value_heads": 4}),
    "other embeddings by layer": setting(hidden_size_per_layer_input=16),
    "fewer embeddings by layer": setting(("gemma4", "gemma4_moe"), vocab_size_per_layer_input=600),
    "experts beside the MLP": setting(enable_moe_block=True, num_experts=3, top_k_experts=1, moe_intermediate_size=32),
    # Qwen4
    "other streams": setting(hc_count=2, hc_lowrank=16),
    "silu gate": setting(output_gate_type="silu"),
    "other n-grams": Variation(
        {"ngram_size": 5, "heads_per_ngram": 1, "ple_conv_kernel_size": 2, "ple_layer_ids": [2], "seed": 7}
        | {"ngram_vocab_size_base": 50, "make_ngram_vocab_size_divisible_by": 7, "split_ngram_parts": 3}
        | {"eos_token_id": [35, 2]}  # a token of the text, at which n-grams start afresh
    ),
    "no n-grams": setting(ple_layer_ids=[]),
    "n-grams in two layers": setting(ple_layer_ids=[1, 2]),
    "narrow n-grams": setting(ple_embed_dim=64),
    "other blocks of tokens": setting(
        indexer_n_heads=48, indexer_kv_heads=1, indexer_head_dim=16, indexer_budget=12, indexer_compress_ratio=2
    ),
    "blocks of one token": setting(indexer_compress_ratio=1),
    # DeepSeek V3.2 and V4, and GLM 5
    "other indexer": setting(index_n_heads=48, index_head_dim=128, index_topk=9),
    "indexer of the heads' size": setting(("deepseek_v4",), index_head_dim=256),
    "small indexer": setting(index_head_dim=32),
    "shared indexer": setting(indexer_types=["full", "shared"]),
    "indexed layers": Variation({"layer_types": ["indexed_attention"] * 2, "head_dim": 16}, only=_INDEXED),
    "sparse layer first": setting(_LATENT, mlp_layer_types=["sparse", "dense"]),
    "no hashed layer": setting(("deepseek_v4",), mlp_layer_types=["moe"] * 3),
    "hashed layer last": setting(("deepseek_v4",), mlp_layer_types=["moe", "moe", "hash_moe"]),
    "every layer indexed": setting(("deepseek_v4",), layer_types=["compressed_sparse_attention"] * 3),
    "other compression": setting(compress_rates={"compressed_sparse_attention": 4, "heavily_compressed_attention": 8}),
    "two streams": setting(hc_mult=2),
    "other mixing": setting(hc_sinkhorn_iters=2, hc_eps=1e-2),
    "sigmoid routing": setting(scoring_func="sigmoid"),
    # Llama 4 and SmolLM3
    "every other layer unrotated": setting(no_rope_layer_interval=2),
    "first layer unrotated": setting(no_rope_layers=[0, 1, 1, 1]),
    "short chunks": setting(attention_chunk_size=16),
    "no chunks": setting(("llama4",), layer_types=["full_attention"] * 4),
    "other temperature": setting(floor_scale=16, attn_scale=0.5),
    "no temperature": setting(attn_temperature_tuning=False),
    "experts in every other layer": setting(interleave_moe_layer_step=2),
    "experts in the first layer": setting(moe_layers=[0]),
    "128 experts": setting(("llama4",), num_local_experts=128, intermediate_size=8, use_qk_norm=False),
    # Mamba and convolutions
    "other Mamba sizes": setting(
        mamba_num_heads=6, mamba_head_dim=32, ssm_state_size=32, n_groups=3, conv_kernel=3, chunk_size=8
    ),
    "other Granite Mamba sizes": setting(
        mamba_n_heads=4, mamba_d_head=64, mamba_d_state=32, mamba_d_conv=3, mamba_chunk_size=8
    ),
    "Mamba groups": setting(mamba_n_groups=2),
    "narrow Mamba": setting(mamba_expand=1),
    "Mamba biases": Variation({"mamba_proj_bias": True}, if_known={"use_bias": True}),
    "no convolution bias": Variation(
        {"mamba_proj_bias": False}, if_known={"use_conv_bias": False, "mamba_conv_bias": False}
    ),
    "long time steps": setting(_NEMOTRON, time_step_min=0.05),
    "limited time steps": setting(time_step_limit=(0.01, 0.05)),
    "other activations": setting(mlp_hidden_act="silu", mamba_hidden_act="gelu"),
    "MLPs and experts": setting(
        ("nemotron_h_moe",), layers_block_type=["linear_attention", "mlp", "full_attention", "moe"]
    ),
    "no Mamba layer": setting(("nemotron_h",), layers_block_type=["full_attention", "mlp"]),
    "attention first": setting(("nemotron_h",), layers_block_type=["full_attention", "linear_attention", "mlp"]),
    "latent experts": setting(moe_latent_size=32),
    "no experts": setting(("granite4",), num_local_experts=0, num_experts_per_tok=0),
    "no Mamba": setting(("granite4",), **_ATTENTION_ONLY),
    "no Mamba and no experts": setting(("granite4",), **_ATTENTION_ONLY, num_local_experts=0, num_experts_per_tok=0),
    "long convolution": setting(conv_L_cache=5),
    "convolution biases": setting(conv_bias=True),
    "no convolution": Variation({"conv_L_cache": 3, "layer_types": ["full_attention"] * 2}),
    "attention by index": setting(full_attn_idxs=[0], layer_types=None),
    "MLP as wide as given": setting(block_auto_adjust_ff_dim=False),
    "MLP multiplied": setting(block_ffn_dim_multiplier=1.5, block_multiple_of=48),
    # Experts
    "scaled experts": setting(("lfm2_moe", "nemotron_h"), routed_scaling_factor=2.0),
    "no expert bias": setting(use_expert_bias=False),
    "no leading dense layer": setting(num_dense_layers=0),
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
    "float32": Variation(dtype=torch.float32, only=(*FIRST, "granite4", "qwen4")),
    "float16": Variation(dtype=torch.float16, only=(*_SOME, "gemma4", "qwen4", "deepseek_v4")),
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
        and family not in variation.but
        and variation.settings.keys() <= fields
        and ("rope_parameters" in fields or not variation.rope)
        and ("num_experts_per_tok" in fields or not variation.needs_experts)
    ]


def save(folder, family, name, **usual):
    """Save the varied model, without a tokenizer. `usual` are settings for every variation."""
    (architecture, published), variation, fields = FAMILIES[family], VARIATIONS[name], fields_of(family)
    known = {key: value for key, value in variation.if_known.items() if key in fields}
    settings = published | usual | variation.settings | variation.also | known
    if variation.rope:
        rope = settings["rope_parameters"] = tiny.config(architecture, **settings).get_text_config().rope_parameters
        rope.get("full_attention", rope.get("compress", rope)).update(variation.rope)
    model = tiny.build(architecture, **settings)
    for buffer in (buffer for key, buffer in model.named_buffers() if key.endswith("correction_bias")):
        buffer.normal_(std=0.1)
    save_model(model, folder, family, variation.dtype, **variation.saving)
    tiny.edit_json(folder / transformers.CONFIG_NAME, lambda config: _rewrite(config, variation.written))
    if variation.renamed:
        tiny.edit(folder, lambda tensors: _rename(tensors, *variation.renamed))
    return folder


def save_model(model, folder, family, dtype=torch.bfloat16, **saving):
    is_widened = family in _NOISY_IN_BFLOAT16 and dtype == torch.bfloat16
    model.to(dtype).to(torch.float32 if is_widened else dtype).save_pretrained(folder, **saving)


def _rewrite(config, changes):
    config.update(changes)
    for key in (key for key, value in changes.items() if value is None):
        del config[key]


def _rename(tensors, pattern, replacement):
    for name in list(tensors):
        tensors[re.sub(pattern, replacement, name)] = tensors.pop(name)
