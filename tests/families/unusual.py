"""By model_type, the settings that shrinking by name gets wrong, or that the defaults leave out."""

MOE = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 192}
ALTERNATING = ["sliding_attention", "full_attention"] * 2
VOCABULARY_MAP = {"<image>": 300, "<|extra_200|>": 301}
_CODEBOOK = {"base_channels": 32, "channel_multiplier": [1], "num_res_blocks": 1}


def _rope(*sections, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections), **more}}


_GEMMA4 = {"layer_types": ALTERNATING, "num_kv_shared_layers": 2, "sliding_window": 8}

UNUSUAL = {
    "bailing_hybrid": {"num_expert_group": 1, "layer_group_size": 2},
    "bigbird_pegasus": {"tie_word_embeddings": False},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "blt_local_decoder": {"hidden_size_global": 128},
    "blt_local_encoder": {"hidden_size_global": 128},
    "chameleon": {"vocabulary_map": VOCABULARY_MAP, "vq_config": _CODEBOOK},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _rope(4, 6, 6)["rope_parameters"]}},
    "cosmos3_edge_text": _rope(4, 6, 6),
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_sam_vision_model": {"downsample_channels": [64, 128], "output_channels": 64, "image_size": 64},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", *["sparse"] * 3], "num_experts_per_tok": 2},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "deepseek_v4": {"o_groups": 2, "head_dim": 512, "index_head_dim": 128},
    "diffusion_gemma_text": MOE,
    "dots1": {"n_shared_experts": 1, "n_routed_experts": 4, "num_experts_per_tok": 2},
    "emu3": {"vocabulary_map": VOCABULARY_MAP, "vq_config": _CODEBOOK | {"codebook_size": 64}},
    "ernie4_5_vl_moe_text": _rope(6, 6, 4) | {"moe_intermediate_size": [192, 64]},
    "falcon": {"ffn_hidden_size": 512},
    "falcon_h1": {"mamba_d_ssm": 256},
    "florence_vision": {"depths": [1] * 4, "embed_dim": [32] * 4, "num_heads": [4] * 4, "num_groups": [4] * 4},
    "gemma3n_text": _GEMMA4,
    "gemma4_text": _GEMMA4 | MOE | {"enable_moe_block": True},
    "gemma4_unified_text": _GEMMA4 | {"attention_k_eq_v": True},
    "glm4v_moe_text": _rope(2, 3, 3, partial_rotary_factor=0.5),
    "glm4v_text": _rope(4, 6, 6),
    "glm_ocr_text": _rope(4, 6, 6),
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/7", "spatial_target_layers": [1]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "hunyuan_v1_dense": {"head_dim": 32},
    "hunyuan_v1_moe": {"head_dim": 32},
    "hunyuan_vl_text": {"head_dim": 32} | _rope(4, 4, 4, 4),
    "inkling_text": {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "n_routed_experts": 24},
    "inkling_vision": {"patch_size": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "janus_vqgan": _CODEBOOK | {"num_embeddings": 64, "image_token_embed_dim": 128},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "block_auto_adjust_ff_dim": False},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_vision_model": {"vision_output_dim": 256, "projector_input_dim": 256, "projector_output_dim": 256},
    "longcat_flash": {"zero_expert_num": 2, "head_dim": 16},
    "mamba2": {"num_heads": 8, "n_groups": 2},
    "ministral": {"head_dim": 32},
    "molmo2_adapter": {"vision_feature_layer": [3, 2]},
    "muse_spark_audio": {"hidden_sizes": [32] * 4, "depths": [1] * 4},
    "muse_spark_text": {"moe_hidden_size": 64},
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"moe_latent_size": 64},
    "paddleocr_vl_text": _rope(4, 6, 6),
    "qwen2_5_omni_text": _rope(4, 6, 6),
    "qwen2_5_vl_text": _rope(4, 6, 6),
    "qwen2_vl_text": _rope(4, 6, 6),
    "qwen4_exp_text": {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 32, "hc_lowrank": 32}
    | {"indexer_budget": 16, "indexer_compress_ratio": 4},
    "radio": {"video_temporal_patch_size": 2},
    "reformer": {"is_decoder": True, "axial_pos_embds": False, "attn_layers": ["local"] * 4},
    "step3p5": {"sliding_window": 8},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"mamba_dt_rank": 8, "mamba_d_state": 4},
    "zaya": {"num_experts_per_tok": 1},
}

# What releases write in the decoder's config, transformers has no default for, and vLLM reads.
_SIGMOID = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_ONE_DENSE = {"first_k_dense_replace": 1, "mlp_layer_types": ["dense", *["sparse"] * 3]}
RELEASED = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "deepseek_v3": _SIGMOID,
    "deepseek_v4": {"topk_method": "noaux_tc", "num_hash_layers": 1, "mlp_layer_types": ["hash_moe", *["moe"] * 3]},
    "glm4_moe": {"head_dim": 32},
    "glm4_moe_lite": _SIGMOID | _ONE_DENSE,
    "glm4v_moe": {"head_dim": 32},
    "hy_v3": _ONE_DENSE | {"route_norm": True, "expert_hidden_dim": 192, "qk_norm": True},
    "lfm2": {"conv_dim": 128, "block_dim": 128, "block_ff_dim": 256},
    "lfm2_vl": {"conv_dim": 128, "block_dim": 128, "block_ff_dim": 256},
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "qwen4_exp": {"output_gate_type": "silu"},
    "qwen4_exp_text": {"output_gate_type": "silu"},
}
