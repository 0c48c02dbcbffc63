"""The tensors that llama.cpp expects in a layer of the plainest decoder, which traits then change."""

from dataclasses import dataclass, field

from quantize.families import parts
from quantize.families.family import LlamaCpp
from quantize.formats.description import Shape
from quantize.jsonfile import Json

Shapes = dict[str, Shape]


@dataclass
class Layer:
    """Tensors go by their names within the block."""

    index: int
    keys: Json  # with this layer's value for each
    mixer: Shapes  # attention, or what stands in its place
    mlp: Shapes
    other: Shapes
    optional: set[str] = field(default_factory=set)  # those of the above that it can do without

    @property
    def is_mtp(self) -> bool:
        return bool(self.index == self.keys["block_count"])

    @property
    def width(self) -> int:
        return int(self.keys["embedding_length"])


def weights(shapes: Shapes) -> Shapes:
    return {f"{module}.weight": shape for module, shape in shapes.items()}


def plain_layer(graph: LlamaCpp, keys: Json, index: int) -> Layer:
    width = keys["embedding_length"]
    is_sparse = keys["expert_count"] and index >= keys["leading_dense_block_count"]
    norms = weights(dict.fromkeys(graph.norms, (width,)))
    layer = Layer(
        index, keys, _attention(graph, keys), experts(graph, keys) if is_sparse else dense(graph, keys), norms
    )
    layer.optional = {*graph.optional, *(f"attn_{side}.bias" for side in ("q", "k", "v", "qkv"))}
    if layer.is_mtp:
        layer.other |= weights({"nextn.eh_proj": (width, 2 * width), "nextn.enorm": (width,), "nextn.hnorm": (width,)})
        ends = dict.fromkeys(("nextn.embed_tokens", "nextn.shared_head_head"), (keys["vocab_size"], width))
        layer.other |= (spare := weights({"nextn.shared_head_norm": (width,), **ends}))
        layer.optional.update(spare)
    return layer


def _attention(graph: LlamaCpp, keys: Json) -> Shapes:
    width, size = keys["embedding_length"], keys["attention.key_length"]
    queries = width if graph.heads_fill_width else size * keys["attention.head_count"]
    shared = size * keys[parts.KEY_HEADS]
    rows = {"attn_q": 2 * queries if "delta_net" in graph.traits else queries, "attn_k": shared, "attn_v": shared}
    if graph.fuses_projections:
        rows = {"attn_qkv": sum(rows.values())}
    shapes: Shapes = {name: (count, width) for name, count in rows.items()}
    if graph.norms_heads != "no":
        sizes = (size, size) if graph.norms_heads == "each" else (queries, shared)
        shapes |= {"attn_q_norm": sizes[:1], "attn_k_norm": sizes[1:]}
    biases: Shapes = {f"{name}.bias": (count,) for name, count in rows.items()}
    return weights(shapes | {"attn_output": (width, queries)}) | biases


def dense(graph: LlamaCpp, keys: Json) -> Shapes:
    inner, width = keys["feed_forward_length"], keys["embedding_length"]
    if graph.fuses_projections:
        return weights({"ffn_up": (2 * inner, width), "ffn_down": (width, inner)})
    return mlp("", inner, width)


def experts(graph: LlamaCpp, keys: Json) -> Shapes:
    """Return the routed experts, with what the record's names show to stand beside them."""
    width, count, inner = keys["embedding_length"], keys["expert_count"], keys[parts.EXPERT_WIDTH]
    shapes: Shapes = {name: (count, *shape) for name, shape in mlp("_exps", inner, width).items()}
    shapes["ffn_gate_inp.weight"], named = (count, width), graph.names.values()
    if "ffn_down_shexp" in named:
        shared_count = keys["expert_shared_count"] if "expert_shared_count" in graph.required_keys else 1
        has_own_width = parts.SHARED_WIDTH in graph.keys
        shapes |= mlp("_shexp", keys[parts.SHARED_WIDTH] if has_own_width else inner * shared_count, width)
    if "ffn_gate_inp_shexp" in named:
        shapes["ffn_gate_inp_shexp.weight"] = (width,)
    return shapes | ({parts.ROUTER_BIAS: (count,)} if parts.ROUTER_BIAS in named else {})


def mlp(suffix: str, inner: int, width: int) -> Shapes:
    wide, narrow = (inner, width), (width, inner)
    return weights({f"ffn_gate{suffix}": wide, f"ffn_up{suffix}": wide, f"ffn_down{suffix}": narrow})
