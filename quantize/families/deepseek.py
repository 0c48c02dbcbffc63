"""DeepSeek, and the families that have its latent attention: Kimi and GLM."""

from dataclasses import replace

from quantize.families import parts
from quantize.families.family import Family, FusedRow, KeepRow, LlamaCpp, Mtp, Vllm

_SIGMOID_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_COMPRESSOR = KeepRow(r"\.compressor\.|\.indexer\.weights_proj$")

_MOE_NAMES = parts.mlp_names("mlp.shared_experts", "_shexp") | {"mlp.gate.e_score_correction_bias": parts.ROUTER_BIAS}
_MOE_KEYS = parts.ROUTED_KEYS | {"leading_dense_block_count": "first_k_dense_replace"}
_INDEXER_KEYS = {
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk",
}
_DEEPSEEK2 = LlamaCpp(
    "deepseek2",
    names={
        **_MOE_NAMES,
        "self_attn.q_a_proj": "attn_q_a",
        "self_attn.q_a_layernorm": "attn_q_a_norm",
        "self_attn.q_b_proj": "attn_q_b",
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "self_attn.kv_a_layernorm": "attn_kv_a_norm",
        "self_attn.kv_b_proj": "attn_kv_b",
    },
    keys={
        **_MOE_KEYS,
        "attention.q_lora_rank": "q_lora_rank",
        "attention.kv_lora_rank": "kv_lora_rank",
        "attention.value_length_mla": "v_head_dim",
        "rope.dimension_count": "qk_rope_head_dim",
    },
    moe="mlp",
    required_keys=("attention.kv_lora_rank", parts.EXPERT_WIDTH, "expert_shared_count"),
    default_keys={"expert_gating_func": 1},
    fixed_keys=parts.SIGMOID_KEYS,
    traits=("latent_attention",),
    optional=(parts.ROUTER_BIAS,),
    yarn="deepseek2",
)
_DEEPSEEK32 = replace(
    _DEEPSEEK2,
    architecture="deepseek32",
    is_after_9222=True,
    names={
        **_DEEPSEEK2.names,
        "self_attn.indexer.wq_b": "indexer.attn_q_b",
        "self_attn.indexer.wk": "indexer.attn_k",
        "self_attn.indexer.k_norm": "indexer.k_norm",
        "self_attn.indexer.weights_proj": "indexer.proj",
    },
    mtp=parts.NUMBERED_MTP,
    keys={**_DEEPSEEK2.keys, **_INDEXER_KEYS},
    required_keys=(*_DEEPSEEK2.required_keys, *_INDEXER_KEYS, "attention.key_length_mla"),
    traits=("latent_attention", "indexer"),
    yarn="deepseek32",
)
_GLM4_MOE = LlamaCpp(
    "glm4moe",
    names=_MOE_NAMES | parts.POST_NORM_NAMES,
    moe="mlp",
    mtp=parts.NUMBERED_MTP,
    keys=_MOE_KEYS,
    required_keys=(*parts.EXPERT_COUNTS, parts.EXPERT_WIDTH, "expert_shared_count"),
    default_keys=parts.SIGMOID_KEYS,
    fixed_keys=parts.SIGMOID_KEYS,
    bias_settings={"attention_bias": "attn_q.bias", "use_qk_norm": "attn_q_norm.weight"},
    norms=parts.POST_NORMS,
    norms_heads="each",
    optional=("attn_q_norm.weight", "attn_k_norm.weight"),
    rotates_part=True,
)

_HYPER_CONNECTION = ("fn", "base", "scale")
_COMPRESSOR_NAMES = {"wkv": "kv", "wgate": "gate", "norm": "norm", "ape": "ape.weight"}
_V4_KEYS = {
    **_INDEXER_KEYS,
    **parts.WINDOW_KEYS,
    **{key: parts.ROUTED_KEYS[key] for key in (*parts.EXPERT_COUNTS, parts.EXPERT_WIDTH, "expert_weights_scale")},
    "attention.q_lora_rank": "q_lora_rank",
    "attention.output_group_count": "o_groups",
    "attention.output_lora_rank": "o_lora_rank",
    "hyper_connection.count": "hc_mult",
    "hyper_connection.sinkhorn_iterations": "hc_sinkhorn_iters",
    "hyper_connection.epsilon": "hc_eps",
}
_V4_FIXED_KEYS = {"expert_gating_func": 4, "expert_shared_count": 1, "expert_weights_norm": True}
# Where transformers saves a tensor under another name than the release has, that name comes first.
_DEEPSEEK4 = LlamaCpp(
    "deepseek4",
    is_after_9222=True,
    names={
        **{f"hc_{at}_{end}": f"hc_{at}_{end}.weight" for at in ("attn", "ffn") for end in _HYPER_CONNECTION},
        **{f"attn.compressor.{ours}": f"attn_compressor_{name}" for ours, name in _COMPRESSOR_NAMES.items()},
        **{f"attn.indexer.compressor.{ours}": f"indexer_compressor_{name}" for ours, name in _COMPRESSOR_NAMES.items()},
        **{"attn.indexer.wq_b": "indexer.attn_q_b", "attn.indexer.weights_proj": "indexer.proj"},
        **{"attn.wq_a": "attn_q_a", "attn.q_norm": "attn_q_a_norm", "attn.wq_b": "attn_q_b"},
        **{"attn.wkv": "attn_kv", "attn.norm": "attn_kv_a_norm", "attn.kv_norm": "attn_kv_a_norm"},
        **{"attn.wo_a": "attn_output_a", "attn.wo_b": "attn_output_b", "attn.attn_sink": "attn_sinks.weight"},
        **{"attn_norm": "attn_norm", "ffn_norm": "ffn_norm"},
        **{"ffn.gate.bias": parts.ROUTER_BIAS, "ffn.gate.tid2eid": "ffn_gate_tid2eid.weight"},
        **parts.mlp_names("ffn.shared_experts", "_shexp", parts.NUMBERED_EXPERTS),
    },
    ends={
        **{
            f"{at}_{end}": f"output_hc_{end}.weight"
            for at in ("model.hc_head.hc", "hc_head")
            for end in _HYPER_CONNECTION
        },
        **{"embed": "token_embd", "norm": "output_norm", "head": "output"},
    },
    layers="layers",
    moe="ffn",
    expert_names=parts.NUMBERED_EXPERTS,
    mtp=Mtp(
        {f"mtp.0.{name}": f"nextn.{name}" for name in ("e_proj", "h_proj", "enorm", "hnorm")}
        | {f"mtp.0.hc_head_{end}": f"nextn.hc_head_{end}.weight" for end in _HYPER_CONNECTION}
        | {"mtp.0.norm": "nextn.shared_head_norm"},
        "mtp.0",
        copies=("mtp.0.emb.tok_emb", "mtp.0.head"),
        keys={"attention.compress_ratios": 0},
        is_apart=True,
    ),
    keys={**_V4_KEYS, "feed_forward_length": None},
    required_keys=(
        *(*_V4_KEYS, *_V4_FIXED_KEYS, "hash_layer_count", "swiglu_clamp_exp"),
        *("attention.compress_ratios", "attention.compress_rope_freq_base"),
    ),
    fixed_keys=_V4_FIXED_KEYS,
    assumed=("scoring_func", "compress_rates"),
    traits=("deepseek4",),
    needs_head=True,
    rotates_part=True,
    yarn="deepseek4",
)

FAMILIES = (
    Family(
        "deepseek_v3",
        engines_skip_other_expert_names=True,
        vllm=Vllm(loads="yes", quantizes_router=False, routing_keys=_SIGMOID_ROUTING),
        llama_cpp=_DEEPSEEK2,
    ),
    Family(
        "deepseek_v32",
        vllm=Vllm(routing_keys=_SIGMOID_ROUTING),
        llama_cpp=replace(
            _DEEPSEEK32, default_keys={}, required_keys=(*_DEEPSEEK32.required_keys, *parts.SIGMOID_KEYS)
        ),
    ),
    Family("deepseek_v4", aliases=("deepseek_v4*",), kept=(_COMPRESSOR,), llama_cpp=_DEEPSEEK4),
    Family("deepseek_v41", aliases=("deepseek_v41*",), kept=(_COMPRESSOR, KeepRow(r"\.indexer\.wk$"))),
    Family("kimi_k2", built_as="deepseek_v3"),
    Family("kimi_k25", holds_plain_decoder=True),
    Family(
        "kimi_linear",
        fused=(FusedRow("fused_qkv_a_proj", ("q_a_proj", "kv_a_proj_with_mqa", "g_proj"), "q_a_proj.weight"),),
        not_fused=("in_proj_qkvbfg_a",),
        kept=(KeepRow(r"\.indexer\.(wk|weights_proj)$"),),
    ),
    Family(
        "chatglm",
        aliases=("glm4v",),
        fused=(FusedRow("merged_proj", ("gate_proj", "dense_h_to_4h"), "dense_h_to_4h.weight"),),
    ),
    Family("glm4_moe", llama_cpp=_GLM4_MOE),
    Family("glm4v_moe", holds_plain_decoder=True),
    Family("glm4v_moe_text", llama_cpp=replace(_GLM4_MOE, reads_as="glm4_moe", traits=("rope_runs",))),
    Family(
        "glm4_moe_lite",
        vllm=Vllm(routing_keys=_SIGMOID_ROUTING),
        llama_cpp=replace(
            _DEEPSEEK2,
            mtp=replace(parts.NUMBERED_MTP, is_after_9222=True),
            fixed_settings={"partial_rotary_factor": 1.0},  # the other families with latent attention ignore it
        ),
    ),
    Family(
        "glm_moe_dsa",
        vllm=Vllm(routing_keys=_SIGMOID_ROUTING, fp8_cache_on_b200=True),
        llama_cpp=replace(
            _DEEPSEEK32,
            architecture="glm-dsa",
            default_keys=parts.SIGMOID_KEYS,
            traits=("latent_attention", "shared_indexer"),
            yarn="plain",
        ),
    ),
    Family("glm5_next", vllm=Vllm(quantizes_router=False, quantizes_vision=False, fp8_cache_on_b200=True)),
    Family("glm5_next_text", vllm=Vllm(fp8_cache_on_b200=True)),
)
