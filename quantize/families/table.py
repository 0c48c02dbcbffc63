"""The patterns that give the tensors of any family their roles, parts, stacks and fused groups."""

from dataclasses import dataclass

from quantize.config.recipe import Part, Role
from quantize.families.family import Family, FusedRow, KeepRow
from quantize.families.parts import QKV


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
)

# Searched in "." + a tensor's name. What matches none belongs to the text decoder; None is a part no rule can take.
PARTS: tuple[tuple[str, Part | None], ...] = (
    (r"\.(visual|vit|vit_model|vision_\w+|connector|\w*projectors?|(image|video)_tower|qformer)\.", "vision"),
    (r"\.(sam_model|qwen2_model|image_embed|resampler_model|patch_merge_mlp|embed_vision)\.", "vision"),
    (r"\.(mtp|mtp_\w+)\.", "mtp"),
    (r"\.(audio\w*|embed_audio|speech\w*|talker|token2wav|code2wav|vqmodel)\.", None),
)

# Tables of embeddings beside that of the tokens: Gemma 4's for each layer, and the parts of Qwen4's for n-grams.
LOOKUP_TABLES = (".embed_tokens_per_layer", ".ngram_embedding")

STACKS = (
    StackRow("experts.gate_up_proj", "experts.down_proj"),
    StackRow("experts.gate_up_proj.weight", "experts.down_proj.weight"),
    StackRow("input_linear.weight", "output_linear.weight"),
    StackRow("experts.fc1.weight", "experts.fc2.weight"),
    StackRow("experts.w13_weight", "experts.w2_weight", interleaved=True),
    StackRow("gate_proj.weight", "down_proj.weight", "up_proj.weight"),
)

# By the name of the list of layers: the embedding table, where that is not `embed_tokens` beside the list.
EMBEDDINGS = {
    "transformer.h": "transformer.wte",
    "transformer.blocks": "transformer.wte",
    "backbone.layers": "backbone.embeddings",
    "gpt_neox.layers": "gpt_neox.embed_in",
    "gpt_neox_japanese.layers": "gpt_neox_japanese.embed_in",
}

# What an expert's matrices are called when each is a tensor of its own.
PROJECTIONS = {"gate_proj": "gate", "w1": "gate", "up_proj": "up", "w3": "up", "down_proj": "down", "w2": "down"}

_SPARSE_INDEXER = ("sparse_indexer_q", "sparse_indexer_k", "sparse_indexer_z")
# Kimi's delta attention, which other families have taken over beside attention of their own.
_DELTA_FUSED = (
    FusedRow("in_proj_qkvbfg_a", (*QKV, "b_proj", "f_a_proj", "g_a_proj"), "g_a_proj.weight"),
    FusedRow("in_proj_qkvgfab", (*QKV, "g_proj", "f_a_proj", "b_proj"), "f_a_proj.weight"),
)
FUSED = (
    FusedRow("qkv_indexer_proj", (*QKV, *_SPARSE_INDEXER, "g_proj"), "sparse_indexer_q.weight"),
    FusedRow("qkv_proj", (*QKV, "index_q_proj", "index_k_proj")),
    FusedRow("qkv_proj", ("query", "key", "value"), "query.weight"),
    FusedRow("qkv_proj", ("query_net", "key_net", "value_net")),
    FusedRow("qkv_proj", ("wq", "wk", "wv"), "wv.weight"),
    FusedRow("qkv", ("q", "k", "v"), "v.weight"),
    FusedRow("qkvr", ("wq_du", "wk_dv", "wv_dv", "wr_du")),
    FusedRow("gate_up_proj", ("gate_proj", "up_proj")),
    FusedRow("w13", ("w1", "w3")),
    FusedRow("fc13", ("fc1", "fc3"), "fc3.weight"),
    FusedRow("in_proj_qkvz", ("in_proj_qkv", "in_proj_z")),
    FusedRow("in_proj_ba", ("in_proj_b", "in_proj_a")),
    FusedRow("fused_qkv_a_proj", ("q_a_proj", "kv_a_proj_with_mqa")),
    FusedRow("fused_wqa_wkv", ("wq_a", "wkv"), "wq_a.weight"),
    # Where vLLM runs transformers' own model, it merges the layers that read one input, and makes up these names.
    FusedRow("merged_proj_8_linear_y_8_linear_x", ("linear_y", "linear_x")),
    FusedRow("merged_proj_4_wi_0_4_wi_1", ("wi_0", "wi_1")),
)

LAYER_COUNT_KEYS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")
TEXT_CONFIG_KEYS = ("text_config", "llm_config", "language_config")
THINKER = "thinker_config"  # of a model that also speaks: the part that reads and writes text

# Ends of the names of modules that have attention's matrices, but keep no cache of their own: DeepSeek V4's.
NO_KV_CACHE = (".compressor",)


def fused_rows(family: Family) -> list[FusedRow]:
    """Return the groups that engines fuse in this family. The first row that holds gives a module its group."""
    return [row for row in (*_DELTA_FUSED, *family.fused, *FUSED) if row.name not in family.not_fused]
