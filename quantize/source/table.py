"""All that the product knows about architectures' tensor names. A new architecture needs rows here, at most."""

from dataclasses import dataclass
from typing import Literal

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
    """Experts stored as 3-D tensors, such as `<moe>.<down>`.

    Where gate and up share one, the shapes give the orientation. Three stacks may be square, and are [out, in].
    """

    gate_up: str  # or the gate alone
    down: str
    up: str | None = None
    interleaved: bool = False  # gate and up alternate, instead of being the halves


@dataclass(frozen=True)
class KeepRow:
    """Linear layers that a rule's roles do not take. `pattern` is searched in "." + a module's name.

    A `spare` one is never quantized, and an `uncalled` one never by a scheme that rounds inputs. A `plain` one is not
    written quantized for a serving engine, unless a rule names it.
    """

    pattern: str
    kind: Literal["spare", "uncalled", "plain"]
    families: str = ".*"  # a pattern of the decoder's model_type
    sibling: str | None = None
    in_layer_with: str | None = None  # a tensor that must lie in the same numbered layer

    @property
    def reason(self) -> str:
        return {
            "spare": "the model never uses it",
            "uncalled": "its layer does not call it on text, so its input cannot be calibrated or rounded",
            "plain": "vLLM builds it unquantized",
        }[self.kind]


@dataclass(frozen=True)
class FusedRow:
    """Sibling modules that serving engines run as one matrix, called `name`."""

    name: str
    members: tuple[str, ...]
    sibling: str | None = None
    families: str = ".*"


_ATTENTION = r"\.(self_attn|attn|attentions?|self_attention|multi_head_attention|mixer)\."
_MLP = r"\.(mlp\w*|feed_forward|ffns?|mixer|block_sparse_moe)\."

ROLES = (
    RoleRow(r"\.(merger|\w*merger_list|connector|\w*projector|vision_adapter)(\.|$)", "projector", in_layer=False),
    RoleRow(r"\.(lm_head|embed_out|shared_head\.head|unembed)$|^\.head$", "lm_head", in_layer=False),
    RoleRow(r"^(\.model\.llm)?\.embed$|^\.transformer\.w$", "embedding", in_layer=False),
    RoleRow(r"\.(embed_tokens|wte|embed_in|word_embeddings|tok_embeddings|embeddings)$", "embedding", in_layer=False),
    RoleRow(r"\.experts\.\d+\.\w+$", "routed_expert"),
    RoleRow(r"\.(shared_experts?|shared_mlp|share_expert)\.\w+$", "shared_expert"),
    RoleRow(r"\.(router(\.\w+)?|gate(\.[\w.]+)?|shared_expert_gate)$", "router"),
    RoleRow(r"\.indexer\.", "indexer"),
    RoleRow(r"\.(linear_attn|mlstm_layer)\.|\.conv\.(in|out)_proj$|\.temporal_block\.linear_", "linear_attention"),
    RoleRow(r"", "linear_attention", sibling="slope_rate"),  # MiniMax's
    RoleRow(r"", "linear_attention", sibling="A_log"),  # GLM's lives under self_attn; Mamba's under mixer
    RoleRow(_MLP + r"(gate|up|down)_proj$", "mlp"),
    RoleRow(r"\.fc[12]_latent_proj$", "mlp"),
    RoleRow(_ATTENTION + r"|\.temporal_block\.", "attention"),
    RoleRow(_MLP, "mlp"),
    RoleRow(r"\.fc[12]$|\.\d+\.(intermediate|output)\.dense$", "mlp"),
    RoleRow(r"\.per_layer_(input_gate|projection)$|\.\d+\.linear$", "mlp"),
)

SHARED_KV = KeepRow(r"\.self_attn\.[kv]_proj$", "spare")  # only in a layer that reads another's cache
KEPT = (
    KeepRow(r"\.(encoder_attn|cross_attn|crossattention)\.", "uncalled"),
    KeepRow(r"_adapter_list\.", "uncalled"),  # Zamba2 stores every layer's adapters in the first
    KeepRow(r"\.dt_proj$", "uncalled", sibling="A_log"),
    KeepRow(r"\.mlp\.", "uncalled", in_layer_with="cross_attn_mlp_gate"),  # the whole layer waits for an image
    KeepRow(r"\.compressor\.|\.indexer\.weights_proj$", "plain", "deepseek_v4"),
    KeepRow(r"_hyper_connection\.|\.self_attn\.[qkv]_proj$|\.index_qk_proj$", "plain", "qwen4_exp.*"),
)

# Searched in "." + a tensor's name. What matches none belongs to the text decoder; None is a part no rule can take.
PARTS: tuple[tuple[str, Part | None], ...] = (
    (r"\.(visual|vit|vit_model|vision_\w+|connector|\w*projectors?|(image|video)_tower|qformer)\.", "vision"),
    (r"\.(sam_model|qwen2_model|image_embed|resampler_model|patch_merge_mlp|embed_vision)\.", "vision"),
    (r"\.(mtp|mtp_\w+)\.", "mtp"),
    (r"\.(audio\w*|speech\w*|talker|token2wav|code2wav|vqmodel)\.", None),
)
# By the model_type of the whole model, where its vision tower has no name of its own.
VISION = {"cosmos3_omni": r"^\.(blocks|merger|deepstack_merger_list|pos_embed|patch_embed)\."}

STACKS = (
    StackRow("experts.gate_up_proj", "experts.down_proj"),
    StackRow("experts.gate_up_proj.weight", "experts.down_proj.weight"),
    StackRow("input_linear.weight", "output_linear.weight"),
    StackRow("experts.fc1.weight", "experts.fc2.weight"),
    StackRow("experts.w13_weight", "experts.w2_weight", interleaved=True),
    StackRow("gate_proj.weight", "down_proj.weight", "up_proj.weight"),
)

# What an expert's matrices are called when each is a tensor of its own.
PROJECTIONS = {"gate_proj": "gate", "w1": "gate", "up_proj": "up", "w3": "up", "down_proj": "down", "w2": "down"}

_QKV = ("q_proj", "k_proj", "v_proj")
FUSED = (
    FusedRow("in_proj_qkvgfab", (*_QKV, "g_proj", "f_a_proj", "b_proj"), "f_a_proj.weight", "kimi_linear"),
    FusedRow("in_proj_qkvbfg_a", (*_QKV, "b_proj", "f_a_proj", "g_a_proj"), "g_a_proj.weight", "(?!kimi_linear).*"),
    FusedRow("in_proj_qkvz", (*_QKV, "g_proj"), "g_proj.weight", "olmo_hybrid"),
    FusedRow("qkv_gate_proj", (*_QKV, "gate_proj"), "q_proj.weight", "beam"),
    FusedRow("qkv_proj", _QKV),
    FusedRow("qkv_proj", ("query", "key", "value"), "query.weight"),
    FusedRow("qkvr", ("wq_du", "wk_dv", "wv_dv", "wr_du")),
    FusedRow("kv_proj", ("key_proj", "value_proj"), families="qwen4_exp.*"),
    FusedRow("gate_up_proj", ("gate_proj", "up_proj")),
    FusedRow("w13", ("w1", "w3")),
    FusedRow("in_proj_qkvz", ("in_proj_qkv", "in_proj_z")),
    FusedRow("in_proj_ba", ("in_proj_b", "in_proj_a")),
    FusedRow("fused_qkv_a_proj", ("q_a_proj", "kv_a_proj_with_mqa")),
    FusedRow("fused_wqa_wkv", ("wq_a", "wkv"), "wq_a.weight"),
)

# By config.json's model_type: what no name or shape reveals.
STORED_AS_IN_OUT = frozenset({"gpt2", "openai-gpt", "imagegpt"})  # the layers' matrices are [in, out]
GATE_UP_INTERLEAVED = frozenset({"gpt_oss"})  # gate and up alternate in a stack, instead of being its halves
COPIES_TOKENS = frozenset({"llama4_text"})  # every expert is handed a copy of every token
EAGER_ATTENTION = frozenset({"gpt_oss"})  # transformers forms all of its attention scores at once
BUILT_AS = {"kimi_k2": "deepseek_v3"}  # as vLLM builds it, with no remote code
# Their forward pass needs more than token ids, or gives no logits for the next token.
NOT_RUN_ON_TEXT = frozenset(
    {"blip", "blip-2", "diffusion_gemma", "evolla", "gemma4_assistant", "gemma4_unified_assistant", "idefics"}
    | {"instructblip", "instructblipvideo", "kosmos-2", "musicgen", "musicgen_melody", "pi0"}
)

LAYER_COUNT_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
TEXT_CONFIG_KEYS = ("text_config", "llm_config", "language_config")
THINKER = "thinker_config"  # of a model that also speaks: the part that reads and writes text

# Ends of the names of modules that have attention's matrices, but keep no cache of their own: DeepSeek V4's.
NO_KV_CACHE = (".compressor",)
