"""Gemma, GPT, and the families that have no relatives here."""

from dataclasses import replace

from quantize.families import parts
from quantize.families.family import Family, FusedRow, KeepRow, LlamaCpp, Mtp, Vllm
from quantize.jsonfile import Json

_NOT_RUN_ON_TEXT = (
    *("blip", "blip-2", "diffusion_gemma", "evolla", "gemma4_assistant", "gemma4_unified_assistant", "idefics"),
    *("instructblip", "instructblipvideo", "kosmos-2", "musicgen", "musicgen_melody", "pi0"),
)
_HEAD_NOT_EXCLUDED = ("bert", "ernie", "exaone_moe", "modernbert-decoder", "roc_bert")

_POST_MLP_NAMES = parts.POST_NORM_NAMES | {"post_feedforward_layernorm": "post_ffw_norm"}
_GEMMA_NAMES = _POST_MLP_NAMES | {"pre_feedforward_layernorm": "ffn_norm"}
_GEMMA_KEYS = parts.WINDOW_KEYS | {"final_logit_softcapping": "final_logit_softcapping"}
_GEMMA_NORMS = (*parts.POST_NORMS, "ffn_norm", "post_ffw_norm")
_GEMMA4 = LlamaCpp(
    "gemma4",
    names={
        **_GEMMA_NAMES,
        **{f"post_feedforward_layernorm_{branch}": f"post_ffw_norm_{branch}" for branch in (1, 2)},
        "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
        "router.scale": "ffn_gate_inp.scale",
        "router.per_expert_scale": "ffn_down_exps.scale",
        "layer_scalar": "layer_output_scale.weight",
        "per_layer_input_gate": "inp_gate",
        "per_layer_projection": "proj",
        "post_per_layer_input_norm": "post_norm",
    },
    ends={
        "model.embed_tokens_per_layer": "per_layer_token_embd",
        "model.per_layer_model_projection": "per_layer_model_proj",
        "model.per_layer_projection_norm": "per_layer_proj_norm",
    },
    moe="",
    router="router.proj",
    keys=_GEMMA_KEYS | {"attention.shared_kv_layers": "num_kv_shared_layers"},
    required_keys=(
        *(*parts.WINDOW_KEYS, "attention.sliding_window_pattern", "embedding_length_per_layer_input"),
        *("attention.key_length_swa", "attention.value_length_swa"),
    ),
    default_keys={"final_logit_softcapping": 30.0, "attention.shared_kv_layers": 0},
    keys_by_layer=(parts.KEY_HEADS, "feed_forward_length"),
    settings_by_layer=("head_dim", "num_key_value_heads"),
    traits=("gemma4",),
    norms=_GEMMA_NORMS,
    norms_heads="each",
    optional=("attn_v.weight", "layer_output_scale.weight"),
)

_LFM2 = LlamaCpp(
    "lfm2",
    names={
        **{f"conv.{name}": f"shortconv.{name}" for name in ("conv", "in_proj", "out_proj")},
        **{f"self_attn.{side}_layernorm": f"attn_{side}_norm" for side in "qk"},
        **{"self_attn.out_proj": "attn_output", "operator_norm": "attn_norm", "ffn_norm": "ffn_norm"},
        **parts.mlp_names("feed_forward", leaves=parts.NUMBERED_EXPERTS),
    },
    ends={"model.embedding_norm": "token_embd_norm"},
    keys={parts.EPSILON: "norm_eps", "shortconv.l_cache": "conv_L_cache"},
    required_keys=("shortconv.l_cache",),
    keys_by_layer=(parts.KEY_HEADS,),
    traits=("short_conv",),
    norms_heads="each",
    heads_fill_width=True,
)
_LFM2_MOE = replace(
    _LFM2,
    architecture="lfm2moe",
    names={**_LFM2.names, "feed_forward.expert_bias": parts.ROUTER_BIAS},
    moe="feed_forward",
    keys={
        **_LFM2.keys,
        "expert_count": "num_experts",
        "expert_used_count": "num_experts_per_tok",
        parts.EXPERT_WIDTH: "moe_intermediate_size",
        "leading_dense_block_count": "num_dense_layers",
    },
    required_keys=(*_LFM2.required_keys, *parts.EXPERT_COUNTS, parts.EXPERT_WIDTH, *parts.SIGMOID_KEYS),
    fixed_keys=parts.SIGMOID_KEYS,
    fixed_settings={"norm_topk_prob": True, "use_expert_bias": True},
)

_NEMOTRON_H = LlamaCpp(
    "nemotron_h",
    names={
        **parts.mamba_names("mixer"),
        **parts.mlp_names("mixer"),
        **{f"mixer.{side}_proj": f"attn_{side}" for side in "qkv"},
        **{"mixer.o_proj": "attn_output", "norm": "attn_norm"},
    },
    ends={
        **{f"{base}.embeddings": "token_embd" for base in ("model", "backbone")},
        **{f"{base}.norm_f": "output_norm" for base in ("model", "backbone")},
    },
    layers="backbone.layers",
    keys={
        parts.EPSILON: "layer_norm_epsilon",
        "ssm.conv_kernel": "conv_kernel",
        "ssm.state_size": "ssm_state_size",
        "ssm.group_count": "n_groups",
        "ssm.time_step_rank": "mamba_num_heads",
    },
    required_keys=(*parts.SSM_KEYS, "attention.layer_norm_epsilon"),
    default_keys={parts.EPSILON: 0.0},  # then the other key holds it
    keys_by_layer=(parts.KEY_HEADS, "feed_forward_length"),
    assumed=("layer_types", "mlp_hidden_act", "mamba_hidden_act"),
    traits=("mamba2", "nemotron_h"),
    norms=("attn_norm",),
    takes_biases=True,
    pairs_rotary=True,  # it rotates nothing, but the converter reorders the rows
)
_NEMOTRON_H_MOE = replace(
    _NEMOTRON_H,
    architecture="nemotron_h_moe",
    names={
        **_NEMOTRON_H.names,
        **parts.mlp_names("mixer.shared_experts", "_shexp"),
        "mixer.gate.e_score_correction_bias": parts.ROUTER_BIAS,
        "mixer.fc1_latent_proj": "ffn_latent_down",
        "mixer.fc2_latent_proj": "ffn_latent_up",
    },
    moe="mixer",
    mtp=Mtp(
        {f"mtp.layers.0.{name}": f"nextn.{name}" for name in ("eh_proj", "enorm", "hnorm")}
        | {"mtp.layers.1.norm": "post_attention_norm", "mtp.layers.1.final_layernorm": "nextn.shared_head_norm"},
        "mtp.layers.0",
        "mtp.layers.1",
        is_after_9222=True,
    ),
    keys={
        **_NEMOTRON_H.keys,
        **parts.ROUTED_KEYS,
        parts.SHARED_WIDTH: "moe_shared_expert_intermediate_size",
        "moe_latent_size": "moe_latent_size",
    },
    required_keys=(*_NEMOTRON_H.required_keys, *parts.EXPERT_COUNTS),
)

_OLMO2 = LlamaCpp(
    "olmo2",
    names=_POST_MLP_NAMES,
    norms=("post_attention_norm", "post_ffw_norm"),
    norms_heads="together",
    needs_head=True,
    heads_fill_width=True,
)


def _has_moe_layer(config: Json) -> bool:
    return "moe" in str(config.get("layers_block_type")) or "E" in str(config.get("hybrid_override_pattern"))


FAMILIES = (
    Family("gemma2", vllm=Vllm(window_period=2)),
    Family(
        "gemma3_text",
        aliases=("gemma3",),
        vllm=Vllm(loads="text only", window_period=6),
        llama_cpp=LlamaCpp(
            "gemma3",
            names=_GEMMA_NAMES,
            keys=_GEMMA_KEYS,
            norms=_GEMMA_NORMS,
            norms_heads="each",
            shifts_norms=True,
            local_rotary_base="rope.freq_base_swa",
            window_period=6,
            scales_queries_by_width_at=62,
        ),
    ),
    Family("gemma4", aliases=("gemma4_unified",), holds_plain_decoder=True),
    Family("gemma4_text", aliases=("gemma4_unified_text",), vllm=Vllm(has_unequal_heads=True), llama_cpp=_GEMMA4),
    Family("gpt2", aliases=("imagegpt",), stores_in_out=True),
    Family("openai-gpt", stores_in_out=True, vllm=Vllm(loads="no")),
    Family("gpt_neo", vllm=Vllm(loads="no")),
    Family(
        "gpt_oss",
        interleaves_gate_up=True,
        has_eager_attention=True,
        vllm=Vllm(needs_stacked_experts=True),
        llama_cpp=LlamaCpp(
            "gpt-oss",
            names={
                **parts.POST_NORM_NAMES,
                "self_attn.sinks": "attn_sinks.weight",
                "mlp.experts.gate_up_proj_bias": "ffn_gate_up_exps.bias",
                "mlp.experts.down_proj_bias": "ffn_down_exps.bias",
            },
            keys=parts.LOCAL_EXPERT_KEYS | parts.WINDOW_KEYS | {"expert_feed_forward_length": "intermediate_size"},
            moe="mlp",
            router="router",
            required_keys=(*parts.EXPERT_COUNTS, "expert_feed_forward_length", *parts.WINDOW_KEYS),
            fixed_settings={"swiglu_limit": 7.0, "swiglu_alpha": 1.702},
            norms=parts.POST_NORMS,
            needs_head=True,
            widens_yarn_ramp=True,
            window_period=2,
            has_expert_biases=True,
        ),
    ),
    Family("axk2", vllm=Vllm(ignores_indexer=True)),
    Family("bailing", aliases=("bailing*",), fused=(FusedRow("qkvb_proj", (*parts.QKV, "b_proj"), "b_proj.weight"),)),
    Family("beam", fused=(FusedRow("qkv_gate_proj", (*parts.QKV, "gate_proj"), "q_proj.weight"),)),
    Family("bloom", embedding="transformer.word_embeddings"),
    Family("cohere2", vllm=Vllm(window_period=4)),
    Family("cosmos3_omni", vision=r"^\.(blocks|merger|deepstack_merger_list|pos_embed|patch_embed)\."),
    Family("falcon", embedding="transformer.word_embeddings"),
    Family("hy_v4_flash", aliases=("hy_v4_flash*",), kept=(KeepRow(r"indexer\.key_(value|gate)_projection$"),)),
    Family("idefics3", holds_plain_decoder=True, vllm=Vllm(loads="yes")),
    Family("inkling2", aliases=("inkling2*",), kept=(KeepRow(r"\.attn\."),)),
    Family("lfm2", llama_cpp=_LFM2),
    Family("lfm2_moe", expert_names=parts.NUMBERED_EXPERTS, llama_cpp=_LFM2_MOE),
    Family("lfm2_vl", holds_plain_decoder=True),
    Family("minicpm3", vllm=Vllm(expands_latent=True)),
    Family("mpt", vllm=Vllm(loads="no")),
    Family("nemotron_h", llama_cpp=replace(_NEMOTRON_H, variants=((_has_moe_layer, _NEMOTRON_H_MOE),))),
    Family("olmo2", llama_cpp=_OLMO2),
    Family(
        "olmo3", llama_cpp=replace(_OLMO2, keys=parts.WINDOW_KEYS, local_rotary_base="rope.freq_base", window_period=4)
    ),
    Family("olmo_hybrid", fused=(FusedRow("in_proj_qkvz", (*parts.QKV, "g_proj"), "g_proj.weight"),)),
    Family("olmoe", earlier_keys={"num_local_experts": "num_experts"}, loads_in_sinq=True),
    Family("ricursive", fused=(FusedRow("qkg_proj", ("q_proj", "k_proj", "g_proj")),)),
    # RWKV would divide its weights in place against float16's overflow, and its norms take that out again.
    Family("rwkv", run_settings={"rescale_every": 0}),
    Family("smolvlm", holds_plain_decoder=True),
    Family("starcoder2", vllm=Vllm(windows_every_layer=True)),
    Family("step5", aliases=("step5*",), kept=(KeepRow(r"\.sparse_indexer_w$"),)),
    Family("zaya", vllm=Vllm(needs_stacked_experts=True)),
    *(Family(model_type, runs_on_text=False) for model_type in _NOT_RUN_ON_TEXT),
    *(Family(model_type, vllm=Vllm(excludes_head=False)) for model_type in _HEAD_NOT_EXCLUDED),
)
