"""Llama, and the families that are built like it: Mistral, SmolLM, Granite, Phi and MiniMax."""

from dataclasses import replace

from quantize.families import parts
from quantize.families.family import Family, LlamaCpp, Mlx, Sglang, Vllm
from quantize.jsonfile import Json

_LLAMA = LlamaCpp(
    "llama",
    takes_biases=True,
    takes_tensor_scales=True,
    takes_rope_factors=True,
    pairs_rotary=True,
    ignores_window=True,
    experts_have_mlp_width=True,
    has_70b_mix=True,
)
_SPARSE_MOE = ((r"\.mlp\.", ".block_sparse_moe."),)
_MLX_EXPERTS = rf"block_sparse_moe\.switch_mlp\.{parts.MLX_PROJECTIONS}"

_GRANITE_KEYS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_GRANITE = LlamaCpp(
    "granite",
    keys=_GRANITE_KEYS,
    required_keys=("logit_scale",),
    takes_biases=True,
    takes_rope_factors=True,
    pairs_rotary=True,
)
_GRANITE_MOE = replace(
    _GRANITE,
    architecture="granitemoe",
    keys=_GRANITE_KEYS | parts.LOCAL_EXPERT_KEYS,
    moe="block_sparse_moe",
    router="router.layer",
    required_keys=("logit_scale", *parts.EXPERT_COUNTS),
    experts_have_mlp_width=True,
)
_GRANITE_MAMBA_KEYS = {
    "ssm.conv_kernel": "mamba_d_conv",
    "ssm.state_size": "mamba_d_state",
    "ssm.group_count": "mamba_n_groups",
    "ssm.time_step_rank": "mamba_n_heads",
}


def _granite4(has_experts: bool, has_mamba: bool) -> LlamaCpp:
    """Granite 4's `shared_mlp` is its only MLP, unless it has experts. Without Mamba it runs as Granite 3 does."""
    base, suffix = (_GRANITE_MOE, "_shexp") if has_experts else (_GRANITE, "")
    graph = replace(
        base,
        names_itself=not has_mamba,
        names={"shared_mlp.input_linear": f"ffn_gate_up{suffix}", "shared_mlp.output_linear": f"ffn_down{suffix}"},
        split_rows={f"ffn_gate_up{suffix}": (f"ffn_gate{suffix}", f"ffn_up{suffix}")},
        keys={**base.keys, parts.SHARED_WIDTH if has_experts else "feed_forward_length": "shared_intermediate_size"},
        traits=("granite_hybrid",),
    )
    with_mamba = replace(
        graph,
        architecture="granitehybrid",
        names={**graph.names, **parts.mamba_names("mamba")},
        keys={**graph.keys, **_GRANITE_MAMBA_KEYS},
        required_keys=parts.SSM_KEYS,
        default_keys={"logit_scale": 1.0},
        keys_by_layer=(parts.KEY_HEADS,),
        traits=("mamba2", "granite_hybrid"),
    )
    return with_mamba if has_mamba else graph


def _is_dense(config: Json) -> bool:
    return config.get("num_local_experts") == 0


def _has_no_mamba(config: Json) -> bool:
    kinds = config.get("layer_types") or config.get("layers_block_type")
    return isinstance(kinds, list) and all(kind in ("attention", "full_attention") for kind in kinds)


_GRANITE4 = replace(
    _granite4(has_experts=True, has_mamba=True),
    variants=(
        (lambda config: _is_dense(config) and _has_no_mamba(config), _granite4(has_experts=False, has_mamba=False)),
        (_is_dense, _granite4(has_experts=False, has_mamba=True)),
        (_has_no_mamba, _granite4(has_experts=True, has_mamba=False)),
    ),
)
_GRANITE_RENAMES = (
    (r"\.experts\.gate_up_proj$", ".input_linear.weight"),
    (r"\.experts\.down_proj$", ".output_linear.weight"),
    (r"\.router\.weight$", ".router.layer.weight"),
)

FAMILIES = (
    Family(
        "llama",
        vllm=Vllm(loads="yes"),
        sglang=Sglang(finds_fused_names=False, renames_mxfp8_scales=True, takes_compressed_tensors=True),
        llama_cpp=_LLAMA,
        mlx=Mlx(
            (parts.MLX_ATTENTION_BIASES, r"mlp\.(gate|up|down)_proj\.(weight|bias)"),
            keys=("head_dim",),
            ignores_rope_parameters=True,
        ),
        loads_in_sinq=True,
    ),
    Family(
        "llama4_text",
        aliases=("llama4",),
        swaps_expert_lora=True,
        copies_tokens=True,
        unstacks_compressed_experts=True,
        vllm=Vllm(loads="text only", reorders_qkv=True),
        llama_cpp=LlamaCpp(
            "llama4",
            names=parts.mlp_names("feed_forward") | parts.mlp_names("feed_forward.shared_expert", "_shexp"),
            moe="feed_forward",
            router="router",
            keys={
                **parts.LOCAL_EXPERT_KEYS,
                "feed_forward_length": "intermediate_size_mlp",
                parts.EXPERT_WIDTH: "intermediate_size",
                "interleave_moe_layer_step": "interleave_moe_layer_step",
            },
            required_keys=(*parts.EXPERT_COUNTS, parts.EXPERT_WIDTH, "interleave_moe_layer_step"),
            fixed_settings={"attention_chunk_size": 8192, "floor_scale": 8192, "attn_scale": 0.1},
            assumed=("moe_layers", "no_rope_layers", "layer_types", "use_qk_norm"),
            traits=("llama4",),
            takes_rope_factors=True,
        ),
    ),
    Family("mistral", vllm=Vllm(windows_every_layer=True), llama_cpp=replace(_LLAMA, windows_every_layer=True)),
    Family("ministral", llama_cpp=_LLAMA),
    Family(
        "ministral3",
        llama_cpp=replace(
            _LLAMA,
            architecture="mistral3",
            windows_every_layer=True,
            traits=("query_temperature",),
            yarn="mistral3",
            has_70b_mix=False,
        ),
    ),
    Family("mistral3", holds_plain_decoder=True),
    Family(
        "smollm3",
        llama_cpp=LlamaCpp("smollm3", assumed=("no_rope_layers",), pairs_rotary=True),
    ),
    Family(
        "mixtral",
        expert_names=parts.NUMBERED_EXPERTS,
        engines_skip_other_expert_names=True,
        renames=_SPARSE_MOE,
        vllm=Vllm(loads="yes", quantizes_router=False, windows_every_layer=True),
        sglang=Sglang(finds_fused_names=False, finds_kv_scales=False),
        llama_cpp=replace(_LLAMA, keys=parts.LOCAL_EXPERT_KEYS, moe="block_sparse_moe", windows_every_layer=True),
        mlx=Mlx(
            (_MLX_EXPERTS, r"block_sparse_moe\.gate\.weight"),
            keys=(*parts.LOCAL_EXPERT_KEYS.values(),),
            scales_rope=False,
        ),
        loads_in_sinq=True,
    ),
    Family("granite", llama_cpp=_GRANITE),
    Family(
        "granitemoe",
        engines_skip_other_expert_names=True,
        renames=_GRANITE_RENAMES,
        vllm=Vllm(loads="yes", quantizes_router=False),
        sglang=Sglang(finds_kv_scales=False),
        llama_cpp=_GRANITE_MOE,
        mlx=Mlx(
            (parts.MLX_ATTENTION_BIASES, _MLX_EXPERTS, r"block_sparse_moe\.router\.layer\.weight"),
            keys=(
                *parts.LOCAL_EXPERT_KEYS.values(),
                *("attention_bias", "logits_scaling"),
                *("attention_multiplier", "embedding_multiplier", "residual_multiplier"),
            ),
        ),
        loads_in_sinq=True,
    ),
    Family("granitemoeshared", renames=_GRANITE_RENAMES),
    Family("granitemoehybrid", renames=_GRANITE_RENAMES, llama_cpp=_GRANITE4),
    Family(
        "phi3",
        vllm=Vllm(loads="yes", windows_every_layer=True),
        llama_cpp=LlamaCpp(
            "phi3",
            names={"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"},
            windows_every_layer=True,
            traits=("long_rope",),
            heads_fill_width=True,
            fuses_projections=True,
            rotates_part=True,
            ignores_window=True,
        ),
        loads_in_sinq=True,
    ),
    Family(
        "phimoe",
        expert_names=parts.NUMBERED_EXPERTS,
        renames=((r"\.mlp\.router\.", ".mlp.gate."), *_SPARSE_MOE),
        vllm=Vllm(windows_every_layer=True),
    ),
    Family("minimax", expert_names=parts.NUMBERED_EXPERTS, renames=_SPARSE_MOE),
    Family(
        "minimax_m2",
        expert_names=parts.NUMBERED_EXPERTS,
        renames=_SPARSE_MOE,
        llama_cpp=LlamaCpp(
            "minimax-m2",
            names={"block_sparse_moe.e_score_correction_bias": parts.ROUTER_BIAS},
            moe="block_sparse_moe",
            keys=parts.LOCAL_EXPERT_KEYS | {parts.EXPERT_WIDTH: "intermediate_size"},
            required_keys=(*parts.EXPERT_COUNTS, parts.EXPERT_WIDTH, *parts.SIGMOID_KEYS),
            fixed_keys=parts.SIGMOID_KEYS,
            norms_heads="together",
            needs_head=True,
            rotates_part=True,
            experts_have_mlp_width=True,
        ),
    ),
)
