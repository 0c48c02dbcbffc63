"""Alibaba's Qwen."""

from dataclasses import replace

from quantize.families import parts
from quantize.families.family import Family, FusedRow, KeepRow, LlamaCpp, Mlx, Sglang, Vllm

_EXPERT_KEYS = {
    "expert_used_count": "num_experts_per_tok",
    "expert_count": "num_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_SHARED_EXPERT_KEYS = _EXPERT_KEYS | {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"}
_SHARED_EXPERT_NAMES = {f"mlp.shared_expert.{side}_proj": f"ffn_{side}_shexp" for side in ("gate", "up", "down")}
_SHARED_EXPERT_NAMES["mlp.shared_expert_gate"] = "ffn_gate_inp_shexp"
_LINEAR_ATTENTION_KEYS = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_LINEAR_ATTENTION_NAMES = parts.POST_NORM_NAMES | {
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.out_proj": "ssm_out",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
}
_QWEN35 = LlamaCpp(
    "qwen35",
    names=_LINEAR_ATTENTION_NAMES,
    keys=_LINEAR_ATTENTION_KEYS,
    required_keys=(*_LINEAR_ATTENTION_KEYS, "ssm.inner_size", "rope.dimension_sections"),
    norms=parts.POST_NORMS,
    norms_heads=True,
    shifts_norms=True,
    takes_tensor_scales=True,
    has_linear_attention=True,
)

_MLX_MLP = rf"mlp\.{parts.MLX_PROJECTIONS}"
_MLX_HEAD_NORMS = r"self_attn\.[qk]_norm\.weight"
_MLX_EXPERT_KEYS = ("head_dim", "num_experts", "num_experts_per_tok", "moe_intermediate_size")

FAMILIES = (
    Family(
        "qwen2",
        vllm=Vllm(loads="yes"),
        sglang=Sglang(finds_kv_scales=False, takes_compressed_tensors=True),
        llama_cpp=LlamaCpp("qwen2", heads_fill_width=True, has_70b_mix=True),
        mlx=Mlx((r"self_attn\.[qkv]_proj\.bias", _MLX_MLP)),
        loads_in_sinq=True,
    ),
    Family(
        "qwen2_moe",
        llama_cpp=LlamaCpp(
            "qwen2moe",
            names=_SHARED_EXPERT_NAMES,
            keys=_SHARED_EXPERT_KEYS,
            moe="mlp",
            required_keys=parts.EXPERT_COUNTS,
            fixed_settings={"norm_topk_prob": False},
            bias_settings={"qkv_bias": "attn_q.bias"},
            needs_head=True,
            heads_fill_width=True,
            has_gated_shared_expert=True,
        ),
    ),
    Family(
        "qwen3",
        vllm=Vllm(loads="yes"),
        sglang=Sglang(finds_fused_names=False, takes_compressed_tensors=True),
        llama_cpp=LlamaCpp("qwen3", norms_heads=True, takes_tensor_scales=True),
        mlx=Mlx((_MLX_HEAD_NORMS, _MLX_MLP), keys=("head_dim",)),
        loads_in_sinq=True,
    ),
    Family(
        "qwen3_moe",
        engines_skip_other_expert_names=True,
        earlier_keys={"num_local_experts": "num_experts"},
        vllm=Vllm(loads="yes", quantizes_router=True, needs_an_expert_a_rank=True),
        sglang=Sglang(),
        llama_cpp=LlamaCpp(
            "qwen3moe",
            keys=_EXPERT_KEYS,
            moe="mlp",
            windows_every_layer=True,
            required_keys=parts.EXPERT_COUNTS,
            fixed_settings={"norm_topk_prob": True},
            norms_heads=True,
            takes_tensor_scales=True,
        ),
        mlx=Mlx(
            (_MLX_HEAD_NORMS, _MLX_MLP, rf"mlp\.switch_mlp\.{parts.MLX_PROJECTIONS}", r"mlp\.gate\.weight"),
            keys=(*_MLX_EXPERT_KEYS, "decoder_sparse_step", "mlp_only_layers", "norm_topk_prob"),
            scales_rope=False,
        ),
        loads_in_sinq=True,
    ),
    Family("qwen3_5_text", aliases=("qwen3_5",), llama_cpp=_QWEN35),
    Family(
        "qwen3_5_moe_text",
        aliases=("qwen3_5_moe",),
        engines_skip_other_expert_names=True,
        vllm=Vllm(loads="yes", quantizes_router=False, needs_an_expert_a_rank=True),
        sglang=Sglang(),
        llama_cpp=replace(
            _QWEN35,
            architecture="qwen35moe",
            names=_LINEAR_ATTENTION_NAMES | _SHARED_EXPERT_NAMES,
            keys=_LINEAR_ATTENTION_KEYS | _SHARED_EXPERT_KEYS,
            moe="mlp",
            required_keys=_QWEN35.required_keys + parts.EXPERT_COUNTS,
            has_gated_shared_expert=True,
        ),
        mlx=Mlx(
            (
                _MLX_HEAD_NORMS,
                parts.MLX_ATTENTION_BIASES,
                r"linear_attn\.(A_log|dt_bias|(conv1d|norm|out_proj|in_proj_(qkv|z|a|b))\.weight)",
                rf"mlp\.((switch_mlp|shared_expert)\.{parts.MLX_PROJECTIONS}|(shared_expert_)?gate\.weight)",
            ),
            keys=(
                *_MLX_EXPERT_KEYS,
                *("shared_expert_intermediate_size", "linear_conv_kernel_dim"),
                *("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"),
            ),
            model_type="qwen3_5_moe",
            wrapped=True,
        ),
    ),
    Family(
        "qwen4_exp",
        aliases=("qwen4_exp*",),
        fused=(FusedRow("kv_proj", ("key_proj", "value_proj")),),
        kept=(KeepRow(r"_hyper_connection\.|\.self_attn\.[qkv]_proj$|\.index_qk_proj$"),),
    ),
)
