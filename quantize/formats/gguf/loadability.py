"""Whether llama.cpp would load a model, judged by its header and the tensors that each architecture's keys call for."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import dropwhile

from quantize.errors import brief, some
from quantize.families.family import LlamaCpp
from quantize.formats.description import Shape
from quantize.formats.gguf import rotary
from quantize.formats.gguf.families import EMBEDDINGS, GRAPHS, HEAD
from quantize.formats.gguf.keys import own_keys, with_defaults
from quantize.formats.gguf.pooling import ranking_shapes
from quantize.formats.gguf.stored_vocabulary import GEMMA_4, PHI_3_NAME, PHI_3_TOKENS
from quantize.jsonfile import Json
from quantize.module_names import condense

_PREFIX = "tokenizer.ggml."
_VOCABULARY_TYPES = {
    "model": ("STRING",),
    "pre": ("STRING",),
    "tokens": ("ARRAY of STRING",),
    "merges": ("ARRAY of STRING",),
    "token_type": ("ARRAY of INT32",),
    "scores": ("ARRAY of FLOAT32", "ARRAY of INT32"),
    **{f"{token}_token_id": ("UINT32",) for token in ("bos", "eos", "eot", "eom", "unknown", "padding")},
    **dict.fromkeys(("add_bos_token", "add_eos_token", "add_space_prefix"), ("BOOL",)),
}
_WITHOUT_MERGES = "kimi-k2"
Shapes = dict[str, Shape]


def vocabulary_faults(metadata: Json, types: Mapping[str, str]) -> Iterator[str]:
    given = own_keys(_PREFIX.rstrip("."), metadata)
    malformed = [f"it lacks the key {_PREFIX}{key}" for key in ("model", "tokens") if key not in given]
    for key, wanted in _VOCABULARY_TYPES.items():
        if key in given and types[_PREFIX + key] not in wanted:
            malformed.append(f"its {_PREFIX}{key} is stored as {types[_PREFIX + key]}, and must be {wanted[0]}")
    if malformed:
        yield from malformed
        return
    tokens: list[str] = given["tokens"]
    if given["model"] not in ("gpt2", "llama", GEMMA_4):
        yield f"its tokenizer is {brief(given['model'], 40)!r}, where these families have gpt2, llama or {GEMMA_4}"
    if given["model"] in ("gpt2", GEMMA_4) and "merges" not in given and given.get("pre") != _WITHOUT_MERGES:
        yield "its tokenizer has no merges"
    if PHI_3_NAME.search(str(metadata.get("general.name"))) and (absent := PHI_3_TOKENS.difference(tokens)):
        yield f"its general.name makes it a Phi-3, and its tokenizer lacks {some(sorted(absent))}"
    for key in ("token_type", "scores"):
        if len(given.get(key, tokens)) < len(tokens):
            yield f"it has {len(tokens):,} tokens, and {_PREFIX}{key} has {len(given[key]):,} entries"
    if repeated := sum(count - 1 for token, count in Counter(tokens).items() if token):
        yield f"{repeated:,} of its tokens repeat an earlier one"


def network_faults(
    architecture: str, metadata: Json, tensors: Mapping[str, tuple[Shape, str]], shown: Callable[[str], str] = str
) -> Iterator[str]:
    """Say which tensors llama.cpp would stop at, each by its `shown` name. The keys must have no fault.

    `tensors` has the shape and the type of each.
    """
    settled = with_defaults(architecture, own_keys(architecture, metadata))
    tokens = tensors[EMBEDDINGS][0][0] if EMBEDDINGS in tensors else 0
    required, optional = _tensors_of(GRAPHS[architecture], settled, tokens)
    required |= ranking_shapes(architecture, metadata, settled["embedding_length"])
    expected, faults = required | optional, defaultdict(list)  # by a message, with a place for the names
    faults["it lacks {}"] = [name for name in required if name not in tensors]
    for name, (shape, kind) in tensors.items():
        module, _, leaf = name.rpartition(".")
        if leaf in ("scale", "input_scale") and f"{module}.weight" in expected:
            continue
        if name not in expected:
            faults[f"its {architecture} has no place for {{}}"].append(name)
        elif 0 in shape:
            faults["{} is empty"].append(name)
        elif squeezed(shape) != squeezed(expected[name]):
            faults[f"{{}} has the shape {list(shape)}, where the keys ask for {list(expected[name])}"].append(name)
        elif kind != "f32" and _is_elementwise(name):
            faults[f"{{}} is {kind}, and must be f32"].append(name)
    yield from (fault.format(some(condense(map(shown, names)))) for fault, names in faults.items() if names)


def misreadings(architecture: str, metadata: Json) -> Iterator[str]:
    """Say where llama.cpp would load the model, and then compute something that its keys do not mean."""
    settled = with_defaults(architecture, own_keys(architecture, metadata))
    yield from rotary.ignored_keys(settled)
    sections = settled.get("rope.dimension_sections")
    if sections and not rotary.turns_every_pair(sections, settled["rope.dimension_count"]):
        yield f"With rope.dimension_sections of {sections}, llama.cpp leaves some dimensions of a text unrotated"


def squeezed(shape: Shape) -> Shape:
    """Drop leading axes of one, as llama.cpp does."""
    return tuple(dropwhile((1).__eq__, shape))


def _is_elementwise(name: str) -> bool:
    """Say whether llama.cpp uses the tensor otherwise than in a matrix product, which it can only in float32."""
    endings = ("norm.weight", "conv1d.weight", "sinks.weight", rotary.FACTORS)
    return not name.endswith(".weight") or name.endswith(endings)


def _tensors_of(graph: LlamaCpp, keys: Json, tokens: int) -> tuple[Shapes, Shapes]:
    """Return the tensors that must be in a file, and those that may be. `keys` hold llama.cpp's defaults too."""
    width = keys["embedding_length"]
    required: Shapes = {EMBEDDINGS: (tokens, width), "output_norm.weight": (width,)}
    optional: Shapes = {rotary.FACTORS: (keys["rope.dimension_count"] // 2,)} if graph.takes_rope_factors else {}
    (required if graph.needs_head else optional)[HEAD] = tokens, width
    for layer in range(keys["block_count"]):
        for name, shape, is_required in _layer(graph, keys, layer):
            (required if is_required else optional)[f"blk.{layer}.{name}"] = shape
    return required, optional


def _layer(graph: LlamaCpp, keys: Json, layer: int) -> Iterator[tuple[str, Shape, bool]]:
    """Yield each tensor's name, its shape and whether it is required."""
    weights: Shapes = dict.fromkeys(graph.norms, (keys["embedding_length"],))
    if graph.has_latent_attention:
        weights |= _latent_attention(keys)
    elif graph.has_linear_attention and (layer + 1) % keys["full_attention_interval"]:
        weights |= _linear_attention(keys)
        yield from ((name, (keys["ssm.time_step_rank"],), True) for name in ("ssm_a", "ssm_dt.bias"))
    else:
        weights |= _attention(graph, keys)
        yield from ((f"attn_{side}.bias", weights[f"attn_{side}"][:1], False) for side in "qkv")
    is_sparse = keys["expert_count"] and layer >= keys["leading_dense_block_count"]
    weights |= _experts(graph, keys) if is_sparse else _mlp("", keys["feed_forward_length"], keys["embedding_length"])
    yield from ((f"{name}.weight", shape, True) for name, shape in weights.items())

    if graph.takes_biases:
        biased = (name for name in ("attn_output", "ffn_gate", "ffn_up", "ffn_down") if name in weights)
        yield from ((f"{name}.bias", weights[name][:1], False) for name in biased)
    if graph.has_expert_biases:
        always_biased = (name for name in weights if name.startswith(("attn_output", "ffn_")))
        yield from ((f"{name}.bias", weights[name][:-1], True) for name in always_biased)
        yield "attn_sinks.weight", (keys["attention.head_count"],), True
    if graph.has_latent_attention and is_sparse:
        yield "exp_probs_b.bias", (keys["expert_count"],), False


def _attention(graph: LlamaCpp, keys: Json) -> Shapes:
    width, size = keys["embedding_length"], keys["attention.key_length"]
    queries = width if graph.heads_fill_width else size * keys["attention.head_count"]
    shapes: Shapes = dict.fromkeys(("attn_k", "attn_v"), (size * keys["attention.head_count_kv"], width))
    shapes["attn_q"] = 2 * queries if graph.has_linear_attention else queries, width
    shapes["attn_output"] = width, queries
    return shapes | ({"attn_q_norm": (size,), "attn_k_norm": (size,)} if graph.norms_heads else {})


def _linear_attention(keys: Json) -> Shapes:
    width, size, heads = keys["embedding_length"], keys["ssm.state_size"], keys["ssm.time_step_rank"]
    mixed = size * (2 * keys["ssm.group_count"] + heads)
    return {
        "attn_qkv": (mixed, width),
        "attn_gate": (size * heads, width),
        "ssm_conv1d": (mixed, keys["ssm.conv_kernel"]),
        "ssm_alpha": (heads, width),
        "ssm_beta": (heads, width),
        "ssm_norm": (size,),
        "ssm_out": (width, size * heads),
    }


def _latent_attention(keys: Json) -> Shapes:
    width, heads, rotated = keys["embedding_length"], keys["attention.head_count"], keys["rope.dimension_count"]
    key_size, value_size = keys["attention.key_length_mla"], keys["attention.value_length_mla"]
    rank, query_rank = keys["attention.kv_lora_rank"], keys["attention.q_lora_rank"]
    shapes: Shapes = {
        "attn_kv_a_mqa": (rank + rotated, width),
        "attn_kv_a_norm": (rank,),
        "attn_k_b": (heads, rank, key_size - rotated),
        "attn_v_b": (heads, value_size, rank),
        "attn_output": (width, heads * value_size),
    }
    if not query_rank:
        return shapes | {"attn_q": (heads * key_size, width)}
    shapes |= {"attn_q_a": (query_rank, width), "attn_q_a_norm": (query_rank,)}
    return shapes | {"attn_q_b": (heads * key_size, query_rank)}


def _experts(graph: LlamaCpp, keys: Json) -> Shapes:
    width, count, inner = keys["embedding_length"], keys["expert_count"], keys["expert_feed_forward_length"]
    shapes: Shapes = {name: (count, *shape) for name, shape in _mlp("_exps", inner, width).items()}
    shapes["ffn_gate_inp"] = count, width
    if graph.has_gated_shared_expert:
        shapes |= _mlp("_shexp", keys["expert_shared_feed_forward_length"], width) | {"ffn_gate_inp_shexp": (width,)}
    if graph.has_latent_attention:
        shapes |= _mlp("_shexp", inner * keys["expert_shared_count"], width)
    return shapes


def _mlp(suffix: str, inner: int, width: int) -> Shapes:
    return {f"ffn_gate{suffix}": (inner, width), f"ffn_up{suffix}": (inner, width), f"ffn_down{suffix}": (width, inner)}
