"""All that the product knows about architectures' tensor names. A new architecture needs rows here, at most."""

from dataclasses import dataclass

from quantize.config.recipe import Part, Role


@dataclass(frozen=True)
class RoleRow:
    """`pattern` is searched in "." + a module's name. The first row that holds gives the role."""

    pattern: str
    role: Role
    in_layer: bool = True  # the module lies in a numbered layer
    sibling: str | None = None  # a tensor that must lie in the same parent module


@dataclass(frozen=True)
class StackRow:
    """Experts stored as two 3-D tensors, `<moe>.<gate_up>` and `<moe>.<down>`. Their shapes give the orientation."""

    gate_up: str
    down: str


@dataclass(frozen=True)
class FusedRow:
    """Sibling modules that serving engines run as one matrix, called `name`."""

    name: str
    members: tuple[str, ...]
    sibling: str | None = None


_ATTENTION = r"\.(self_attn|attn|attention|self_attention|mixer)\."
_MLP = r"\.(mlp\w*|feed_forward|ffn|mixer)\."

ROLES = (
    RoleRow(r"\.(merger|\w*merger_list|connector|\w*projector|vision_adapter)(\.|$)", "projector", in_layer=False),
    RoleRow(r"\.(lm_head|embed_out|shared_head\.head)$", "lm_head", in_layer=False),
    RoleRow(r"\.(embed_tokens|wte|embed_in|word_embeddings|tok_embeddings|embeddings)$", "embedding", in_layer=False),
    RoleRow(r"\.experts\.\d+\.\w+$", "routed_expert"),
    RoleRow(r"\.(shared_experts?|shared_mlp)\.\w+$", "shared_expert"),
    RoleRow(r"\.(router(\.\w+)?|gate(\.wg)?|shared_expert_gate)$", "router"),
    RoleRow(r"\.indexer\.", "indexer"),
    RoleRow(r"\.linear_attn\.", "linear_attention"),
    RoleRow(r"", "linear_attention", sibling="A_log"),  # GLM's lives under self_attn; Mamba's under mixer
    RoleRow(_MLP + r"(gate|up|down)_proj$", "mlp"),
    RoleRow(_ATTENTION, "attention"),
    RoleRow(_MLP, "mlp"),
    RoleRow(r"\.fc[12]$", "mlp"),
)

# Searched in "." + a tensor's name. What matches none belongs to the text decoder; None is a part no rule can take.
PARTS: tuple[tuple[str, Part | None], ...] = (
    (r"\.(visual|vit|vit_model|vision_\w+|connector|\w*projector)\.", "vision"),
    (r"\.(mtp|mtp_\w+)\.", "mtp"),
    (r"\.(audio\w*|speech\w*|talker|token2wav)\.", None),
)

STACKS = (
    StackRow("experts.gate_up_proj", "experts.down_proj"),
    StackRow("experts.gate_up_proj.weight", "experts.down_proj.weight"),
    StackRow("input_linear.weight", "output_linear.weight"),
)

# What an expert's matrices are called when each is a tensor of its own.
PROJECTIONS = {"gate_proj": "gate", "w1": "gate", "up_proj": "up", "w3": "up", "down_proj": "down", "w2": "down"}

FUSED = (
    FusedRow("in_proj_qkvbfg_a", ("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "g_a_proj"), "g_a_proj.weight"),
    FusedRow("qkv_proj", ("q_proj", "k_proj", "v_proj")),
    FusedRow("gate_up_proj", ("gate_proj", "up_proj")),
    FusedRow("w13", ("w1", "w3")),
    FusedRow("in_proj_qkvz", ("in_proj_qkv", "in_proj_z")),
    FusedRow("in_proj_ba", ("in_proj_b", "in_proj_a")),
    FusedRow("fused_qkv_a_proj", ("q_a_proj", "kv_a_proj_with_mqa")),
)

# By config.json's model_type: what no name or shape reveals.
STORED_AS_IN_OUT = frozenset({"gpt2", "openai-gpt", "imagegpt"})  # the layers' matrices are [in, out]
GATE_UP_INTERLEAVED = frozenset({"gpt_oss"})  # gate and up alternate in a stack, instead of being its halves
COPIES_TOKENS = frozenset({"llama4_text"})  # every expert is handed a copy of every token
EAGER_ATTENTION = frozenset({"gpt_oss"})  # transformers forms all of its attention scores at once

LAYER_COUNT_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
TEXT_CONFIG_KEYS = ("text_config", "llm_config", "language_config")
