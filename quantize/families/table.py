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
    KeepRow(r"\.compressor\.|\.indexer\.weights_proj$", "plain", "deepseek_v4.*"),
    KeepRow(r"\.indexer\.wk$", "plain", "deepseek_v41.*|kimi_linear"),
    KeepRow(r"\.indexer\.weights_proj$", "plain", "kimi_linear"),
    KeepRow(r"indexer\.key_(value|gate)_projection$", "plain", "hy_v4_flash.*"),
    KeepRow(r"\.attn\.", "plain", "inkling2.*"),
    KeepRow(r"\.sparse_indexer_w$", "plain", "step5.*"),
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
_LATENT_INPUTS = ("q_a_proj", "kv_a_proj_with_mqa")
_SPARSE_INDEXER = ("sparse_indexer_q", "sparse_indexer_k", "sparse_indexer_z")
# The first row that holds gives the group. Members are in the order in which vLLM stacks them.
FUSED = (
    FusedRow("in_proj_qkvbfg_a", (*_QKV, "b_proj", "f_a_proj", "g_a_proj"), "g_a_proj.weight", "(?!kimi_linear).*"),
    FusedRow("in_proj_qkvgfab", (*_QKV, "g_proj", "f_a_proj", "b_proj"), "f_a_proj.weight"),
    FusedRow("qkvb_proj", (*_QKV, "b_proj"), "b_proj.weight", "bailing.*"),
    FusedRow("in_proj_qkvz", (*_QKV, "g_proj"), "g_proj.weight", "olmo_hybrid"),
    FusedRow("qkv_gate_proj", (*_QKV, "gate_proj"), "q_proj.weight", "beam"),
    FusedRow("qkg_proj", ("q_proj", "k_proj", "g_proj"), families="ricursive"),
    FusedRow("qkv_indexer_proj", (*_QKV, *_SPARSE_INDEXER, "g_proj"), "sparse_indexer_q.weight"),
    FusedRow("qkv_proj", (*_QKV, "index_q_proj", "index_k_proj")),
    FusedRow("qkv_proj", ("query", "key", "value"), "query.weight"),
    FusedRow("qkv_proj", ("query_net", "key_net", "value_net")),
    FusedRow("qkv_proj", ("wq", "wk", "wv"), "wv.weight"),
    FusedRow("qkv", ("q", "k", "v"), "v.weight"),
    FusedRow("qkvr", ("wq_du", "wk_dv", "wv_dv", "wr_du")),
    FusedRow("kv_proj", ("key_proj", "value_proj"), families="qwen4_exp.*"),
    FusedRow("merged_proj", ("gate_proj", "dense_h_to_4h"), "dense_h_to_4h.weight", "chatglm|glm4v"),
    FusedRow("gate_up_proj", ("gate_proj", "up_proj")),
    FusedRow("w13", ("w1", "w3")),
    FusedRow("fc13", ("fc1", "fc3"), "fc3.weight"),
    FusedRow("in_proj_qkvz", ("in_proj_qkv", "in_proj_z")),
    FusedRow("in_proj_ba", ("in_proj_b", "in_proj_a")),
    FusedRow("fused_qkv_a_proj", (*_LATENT_INPUTS, "g_proj"), "q_a_proj.weight", "kimi_linear"),
    FusedRow("fused_qkv_a_proj", _LATENT_INPUTS),
    FusedRow("fused_wqa_wkv", ("wq_a", "wkv"), "wq_a.weight"),
    # Where vLLM runs transformers' own model, it merges the layers that read one input, and makes up these names.
    FusedRow("merged_proj_8_linear_y_8_linear_x", ("linear_y", "linear_x")),
    FusedRow("merged_proj_4_wi_0_4_wi_1", ("wi_0", "wi_1")),
)

# By config.json's model_type: what no name or shape reveals.
STORED_AS_IN_OUT = frozenset({"gpt2", "openai-gpt", "imagegpt"})  # the layers' matrices are [in, out]
GATE_UP_INTERLEAVED = frozenset({"gpt_oss"})  # gate and up alternate in a stack, instead of being its halves
COPIES_TOKENS = frozenset({"llama4_text"})  # every expert is handed a copy of every token
EAGER_ATTENTION = frozenset({"gpt_oss"})  # transformers forms all of its attention scores at once
# transformers routes these by a sigmoid and a correction bias whatever the config says, and vLLM only if it says so.
SIGMOID_ROUTING = frozenset({"deepseek_v3", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa"})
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
# How vLLM caches some families, by the decoder's model_type.
FULL_ATTENTION_EVERY = {"gemma2": 2, "gemma3": 6, "gemma3_text": 6, "cohere2": 4}  # their configs need not list layers
EXPANDS_ITS_LATENT = frozenset({"minicpm3"})  # it caches whole keys and values
IGNORES_ITS_INDEXER = frozenset({"axk2"})  # it has no sparse backend of its own for these
FP8_CACHE_ON_B200 = frozenset({"glm_moe_dsa", "glm5_next", "glm5_next_text"})  # unless it is told otherwise
ONLY_TRITON_ON_AMPERE = frozenset({"gemma4_text", "gemma4_unified_text"})  # since their heads differ in size
SLIDES_IN_EVERY_LAYER = frozenset({"mistral", "mixtral", "phi3", "phimoe", "starcoder2"})  # if they have a window
