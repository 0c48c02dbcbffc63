"""DeepSeek, and the families that have its latent attention: Kimi and GLM."""

from quantize.families.family import Family, FusedRow, KeepRow, LlamaCpp, Vllm

_SIGMOID_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_COMPRESSOR = KeepRow(r"\.compressor\.|\.indexer\.weights_proj$")
_DEEPSEEK2 = LlamaCpp(
    "deepseek2",
    names={
        "self_attn.q_a_proj": "attn_q_a",
        "self_attn.q_a_layernorm": "attn_q_a_norm",
        "self_attn.q_b_proj": "attn_q_b",
        "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
        "self_attn.kv_a_layernorm": "attn_kv_a_norm",
        "self_attn.kv_b_proj": "attn_kv_b",
        "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
        **{f"mlp.shared_experts.{side}_proj": f"ffn_{side}_shexp" for side in ("gate", "up", "down")},
    },
    keys={
        "expert_used_count": "num_experts_per_tok",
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
    moe="mlp",
    required_keys=("attention.kv_lora_rank", "expert_feed_forward_length", "expert_shared_count"),
    has_latent_attention=True,
)

FAMILIES = (
    Family(
        "deepseek_v3",
        engines_skip_other_expert_names=True,
        vllm=Vllm(loads="yes", quantizes_router=False, routing_keys=_SIGMOID_ROUTING),
        llama_cpp=_DEEPSEEK2,
    ),
    Family("deepseek_v32", vllm=Vllm(routing_keys=_SIGMOID_ROUTING)),
    Family("deepseek_v4", aliases=("deepseek_v4*",), kept=(_COMPRESSOR,)),
    Family("deepseek_v41", aliases=("deepseek_v41*",), kept=(_COMPRESSOR, KeepRow(r"\.indexer\.wk$"))),
    Family("kimi_k2", built_as="deepseek_v3"),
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
    Family("glm4_moe_lite", vllm=Vllm(routing_keys=_SIGMOID_ROUTING)),
    Family("glm_moe_dsa", vllm=Vllm(routing_keys=_SIGMOID_ROUTING, fp8_cache_on_b200=True)),
    Family("glm5_next", vllm=Vllm(quantizes_router=False, quantizes_vision=False, fp8_cache_on_b200=True)),
    Family("glm5_next_text", vllm=Vllm(fp8_cache_on_b200=True)),
)
