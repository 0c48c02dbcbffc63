"""Alibaba's Qwen."""

from dataclasses import replace

from quantize.families import parts
from quantize.families.family import Family, FusedRow, KeepRow, LlamaCpp, Mlx, Mtp, Sglang, Vllm

_EXPERT_KEYS = {
    "expert_used_count": "num_experts_per_tok",
    "expert_count": "num_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_SHARED_EXPERT_KEYS = _EXPERT_KEYS | {"expert_shared_feed_forward_length": "shared_expert_intermediate_size"}
_SHARED_EXPERT_NAMES = parts.mlp_names("mlp.shared_expert", "_shexp") | {"mlp.shared_expert_gate": "ffn_gate_inp_shexp"}
_LINEAR_ATTENTION_KEYS = {
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_LINEAR_ATTENTION_NAMES = parts.POST_NORM_NAMES | {
    "linear_attn.out_proj": "ssm_out",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
}
_PROJECTION_NAMES = {
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
}
_SECTIONS = "rope.dimension_sections"
_MTP_NORMS = {"mtp.pre_fc_norm_embedding": "nextn.enorm", "mtp.pre_fc_norm_hidden": "nextn.hnorm"}
_MTP = Mtp(_MTP_NORMS | {"mtp.fc": "nextn.eh_proj", "mtp.norm": "nextn.shared_head_norm"}, "mtp.layers.0")

_QWEN3_MOE = LlamaCpp(
    "qwen3moe",
    keys=_EXPERT_KEYS,
    moe="mlp",
    windows_every_layer=True,
    required_keys=parts.EXPERT_COUNTS,
    fixed_settings={"norm_topk_prob": True},
    norms_heads="each",
    takes_tensor_scales=True,
)
_QWEN35 = LlamaCpp(
    "qwen35",
    names=_LINEAR_ATTENTION_NAMES | _PROJECTION_NAMES,
    mtp=_MTP,
    keys=_LINEAR_ATTENTION_KEYS,
    required_keys=(*parts.SSM_KEYS, _SECTIONS),
    traits=("delta_net", "rope_sections"),
    norms=parts.POST_NORMS,
    norms_heads="each",
    shifts_norms=True,
    takes_tensor_scales=True,
    rotates_part=True,
    tiles_value_heads=True,
)
_QWEN35_MOE = replace(
    _QWEN35,
    architecture="qwen35moe",
    names={**_QWEN35.names, **_SHARED_EXPERT_NAMES},
    keys=_LINEAR_ATTENTION_KEYS | _SHARED_EXPERT_KEYS,
    moe="mlp",
    required_keys=_QWEN35.required_keys + parts.EXPERT_COUNTS,
)
_QWEN3_NEXT = replace(
    _QWEN35_MOE,
    architecture="qwen3next",
    names=_LINEAR_ATTENTION_NAMES
    | _SHARED_EXPERT_NAMES
    | {"linear_attn.in_proj_qkvz": "ssm_in", "linear_attn.in_proj_ba": "ssm_ba"},
    split_rows={"ssm_in": ("attn_qkv", "attn_gate")},
    mtp=replace(_MTP, is_after_9222=True),
    required_keys=(*parts.SSM_KEYS, *parts.EXPERT_COUNTS),
    fixed_settings={"norm_topk_prob": True},
    traits=("delta_net",),
    takes_tensor_scales=False,
    tiles_value_heads=False,
)


def _with_images(graph: LlamaCpp, architecture: str, reads_as: str) -> LlamaCpp:
    """Qwen3-VL is Qwen3 with a rotary position on each of three axes, which are the same for text."""
    return replace(
        graph,
        architecture=architecture,
        reads_as=reads_as,
        required_keys=(*graph.required_keys, _SECTIONS),
        traits=("qwen3_vl",),
        takes_tensor_scales=False,
    )


def _mixer_names(module: str, theirs: str) -> dict[str, str]:
    """Return llama.cpp's names for the modules that mix Qwen4's residual streams."""
    ends = {"hc_norm": "norm", "input_mix_weight_down": "down", "input_mix_weight_up": "up"}
    return {f"{module}.{ours}": f"{theirs}_{end}" for ours, end in (ends | {"block_inject_weight": "inject"}).items()}


_QWEN4_KEYS = {
    "hyper_connection.count": "hc_count",
    "hyper_connection.low_rank": "hc_lowrank",
    "attention.indexer.head_count": "indexer_n_heads",
    "attention.indexer.key_length": "indexer_head_dim",
    "attention.indexer.top_k": "indexer_budget",
}
_QWEN4 = replace(
    _QWEN35_MOE,
    architecture="qwen4exp",
    is_after_9222=True,
    names={
        **_QWEN35_MOE.names,
        **_mixer_names("attn_hyper_connection", "hc_attn"),
        **_mixer_names("mlp_hyper_connection", "hc_ffn"),
        **{f"self_attn.indexer.{side}_layernorm": f"indexer.{side}_norm" for side in "qk"},
        "self_attn.indexer.index_qk_proj": "indexer.qk_proj",
        **{f"ple.{name}_proj": f"ple_{name}" for name in ("key", "value")},
        **{f"ple.{name}": f"ple_{name}" for name in ("norm_key", "norm_query", "norm_conv", "conv1d")},
    },
    ends=_mixer_names("model.hyper_connection_mixer", "output_hc"),
    split_rows={"indexer.qk_proj": ("indexer.q_proj", "indexer.k_proj")},
    mtp=Mtp(
        _MTP_NORMS
        | {"mtp.fc_embedding": "nextn.e_proj", "mtp.fc_hidden": "nextn.h_proj"}
        | _mixer_names("mtp.hyper_connection_mixer", "nextn.hc_head"),
        "mtp.layers.0",
    ),
    keys={**_QWEN35_MOE.keys, **_QWEN4_KEYS},
    required_keys=(*_QWEN35_MOE.required_keys, *_QWEN4_KEYS),
    fixed_settings={"norm_topk_prob": True, "output_gate_type": "sigmoid"},
    traits=("delta_net", "rope_sections", "qwen4"),
    norms=(),
    takes_tensor_scales=False,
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
        ),
    ),
    Family(
        "qwen3",
        vllm=Vllm(loads="yes"),
        sglang=Sglang(finds_fused_names=False, takes_compressed_tensors=True),
        llama_cpp=LlamaCpp("qwen3", norms_heads="each", takes_tensor_scales=True),
        mlx=Mlx((_MLX_HEAD_NORMS, _MLX_MLP), keys=("head_dim",)),
        loads_in_sinq=True,
    ),
    Family(
        "qwen3_moe",
        engines_skip_other_expert_names=True,
        earlier_keys={"num_local_experts": "num_experts"},
        vllm=Vllm(loads="yes", quantizes_router=True, needs_an_expert_a_rank=True),
        sglang=Sglang(),
        llama_cpp=_QWEN3_MOE,
        mlx=Mlx(
            (_MLX_HEAD_NORMS, _MLX_MLP, rf"mlp\.switch_mlp\.{parts.MLX_PROJECTIONS}", r"mlp\.gate\.weight"),
            keys=(*_MLX_EXPERT_KEYS, "decoder_sparse_step", "mlp_only_layers", "norm_topk_prob"),
            scales_rope=False,
        ),
        loads_in_sinq=True,
    ),
    Family("qwen3_vl", holds_plain_decoder=True),
    Family("qwen3_vl_text", llama_cpp=_with_images(LlamaCpp("qwen3", norms_heads="each"), "qwen3vl", "qwen3")),
    Family("qwen3_vl_moe", holds_plain_decoder=True),
    Family("qwen3_vl_moe_text", llama_cpp=_with_images(_QWEN3_MOE, "qwen3vlmoe", "qwen3_moe")),
    Family("qwen3_next", llama_cpp=_QWEN3_NEXT),
    Family("qwen3_5_text", aliases=("qwen3_5",), llama_cpp=_QWEN35),
    Family(
        "qwen3_5_moe_text",
        aliases=("qwen3_5_moe",),
        engines_skip_other_expert_names=True,
        vllm=Vllm(loads="yes", quantizes_router=False, needs_an_expert_a_rank=True),
        sglang=Sglang(),
        llama_cpp=_QWEN35_MOE,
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
        "qwen4_exp_text",
        aliases=("qwen4_exp", "qwen4_exp*"),
        fused=(FusedRow("kv_proj", ("key_proj", "value_proj")),),
        kept=(KeepRow(r"_hyper_connection\.|\.self_attn\.[qkv]_proj$|\.index_qk_proj$"),),
        llama_cpp=_QWEN4,
    ),
)
