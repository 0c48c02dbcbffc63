"""Names and keys that the records of several vendors share."""

QKV = ("q_proj", "k_proj", "v_proj")
NUMBERED_EXPERTS = ("w1", "w3", "w2")

# llama.cpp's.
POST_NORM_NAMES = {"post_attention_layernorm": "post_attention_norm"}
POST_NORMS = ("attn_norm", "post_attention_norm")
EXPERT_COUNTS = ("expert_count", "expert_used_count")
LOCAL_EXPERT_KEYS = {"expert_used_count": "num_experts_per_tok", "expert_count": "num_local_experts"}
WINDOW_KEYS = {"attention.sliding_window": "sliding_window"}

# mlx-lm's.
MLX_PROJECTIONS = r"(gate|up|down)_proj\.weight"
MLX_ATTENTION_BIASES = r"self_attn\.[qkvo]_proj\.bias"
