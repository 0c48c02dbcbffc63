"""Names and keys that the records of several vendors share."""

from quantize.families.family import Mtp

QKV = ("q_proj", "k_proj", "v_proj")
NUMBERED_EXPERTS = ("w1", "w3", "w2")

# llama.cpp's.
POST_NORM_NAMES = {"post_attention_layernorm": "post_attention_norm"}
POST_NORMS = ("attn_norm", "post_attention_norm")
EXPERT_COUNTS = ("expert_count", "expert_used_count")
LOCAL_EXPERT_KEYS = {"expert_used_count": "num_experts_per_tok", "expert_count": "num_local_experts"}
WINDOW_KEYS = {"attention.sliding_window": "sliding_window"}
EXPERT_WIDTH, SHARED_WIDTH = "expert_feed_forward_length", "expert_shared_feed_forward_length"
EPSILON, KEY_HEADS = "attention.layer_norm_rms_epsilon", "attention.head_count_kv"
ROUTER_BIAS = "exp_probs_b.bias"
SIGMOID_KEYS = {"expert_gating_func": 2}
ROUTED_KEYS = {  # as DeepSeek names them
    "expert_used_count": "num_experts_per_tok",
    "expert_count": "n_routed_experts",
    EXPERT_WIDTH: "moe_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
}
SSM_KEYS = tuple(f"ssm.{key}" for key in ("conv_kernel", "state_size", "group_count", "time_step_rank", "inner_size"))
NUMBERED_MTP = Mtp(
    {f"model.layers.{{}}.{name}": f"nextn.{name}" for name in ("eh_proj", "enorm", "hnorm", "embed_tokens")}
    | {f"model.layers.{{}}.shared_head.{name}": f"nextn.shared_head_{name}" for name in ("norm", "head")}
)


def mlp_names(module: str, suffix: str = "", leaves: tuple[str, str, str] | None = None) -> dict[str, str]:
    """Return llama.cpp's names for an MLP's gate, up and down. Those of a shared expert end in `_shexp`."""
    sides = ("gate", "up", "down")
    ours = leaves or [f"{side}_proj" for side in sides]
    return {f"{module}.{leaf}": f"ffn_{side}{suffix}" for leaf, side in zip(ours, sides, strict=True)}


def mamba_names(module: str) -> dict[str, str]:
    names = {"in_proj": "ssm_in", "out_proj": "ssm_out", "conv1d": "ssm_conv1d", "norm": "ssm_norm"}
    names |= {"A_log": "ssm_a", "D": "ssm_d", "dt_bias": "ssm_dt.bias"}
    return {f"{module}.{ours}": theirs for ours, theirs in names.items()}


# mlx-lm's.
MLX_PROJECTIONS = r"(gate|up|down)_proj\.weight"
MLX_ATTENTION_BIASES = r"self_attn\.[qkvo]_proj\.bias"
