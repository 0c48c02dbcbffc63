"""Llama, and the families that are built like it: Mistral, Granite, Phi and MiniMax."""

from dataclasses import replace

from quantize.families import parts
from quantize.families.family import Family, LlamaCpp, Mlx, Sglang, Vllm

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
    ),
    Family("mistral", vllm=Vllm(windows_every_layer=True), llama_cpp=replace(_LLAMA, windows_every_layer=True)),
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
        llama_cpp=replace(
            _GRANITE,
            architecture="granitemoe",
            keys=_GRANITE_KEYS | parts.LOCAL_EXPERT_KEYS,
            moe="block_sparse_moe",
            router="router.layer",
            required_keys=("logit_scale", *parts.EXPERT_COUNTS),
            experts_have_mlp_width=True,
        ),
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
    Family("granitemoeshared", aliases=("granitemoehybrid",), renames=_GRANITE_RENAMES),
    Family("phi3", vllm=Vllm(loads="yes", windows_every_layer=True), loads_in_sinq=True),
    Family(
        "phimoe",
        expert_names=parts.NUMBERED_EXPERTS,
        renames=((r"\.mlp\.router\.", ".mlp.gate."), *_SPARSE_MOE),
        vllm=Vllm(windows_every_layer=True),
    ),
    Family("minimax", aliases=("minimax_m2",), expert_names=parts.NUMBERED_EXPERTS, renames=_SPARSE_MOE),
)
