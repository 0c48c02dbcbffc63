"""Whether llama.cpp would load a model, judged by its header and the tensors that each architecture's keys call for."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import dropwhile

from quantize.errors import brief, some
from quantize.families.family import LlamaCpp
from quantize.formats.description import Shape
from quantize.formats.gguf import rotary
from quantize.formats.gguf.families import EMBEDDINGS, HEAD, GgufFamily, module_of
from quantize.formats.gguf.keys import of_layer, own_keys, with_defaults
from quantize.formats.gguf.layers import Layer, Shapes, plain_layer
from quantize.formats.gguf.pooling import ranking_shapes
from quantize.formats.gguf.stored_vocabulary import GEMMA_4, PHI_3_NAME, PHI_3_TOKENS
from quantize.formats.gguf.traits import traits_of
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
    family: GgufFamily, metadata: Json, tensors: Mapping[str, tuple[Shape, str]], shown: Callable[[str], str] = str
) -> Iterator[str]:
    """Say which tensors llama.cpp would stop at, each by its `shown` name. The keys must have no fault.

    `tensors` has the shape and the type of each. They must include an MTP layer if the family has one.
    """
    given = own_keys(family.architecture, metadata) | ({"block_count": family.layers} if family.graph.mtp else {})
    found, settled = {name: shape for name, (shape, _) in tensors.items()}, with_defaults(family.graph, given)
    required, optional = _tensors_of(family, settled, found)
    required |= ranking_shapes(family.architecture, metadata, settled["embedding_length"])
    expected, faults = required | optional, defaultdict(list)  # by a message, with a place for the names
    faults["it lacks {}"] = [name for name in required if name not in tensors]
    for name, (shape, kind) in tensors.items():
        module, _, leaf = name.rpartition(".")
        if leaf in ("scale", "input_scale") and f"{module}.weight" in expected and name not in expected:
            continue
        if name not in expected:
            faults[f"its {family.architecture} has no place for {{}}"].append(name)
        elif 0 in shape:
            faults["{} is empty"].append(name)
        elif squeezed(shape) != squeezed(expected[name]):
            faults[f"{{}} has the shape {list(shape)}, where the keys ask for {list(expected[name])}"].append(name)
        elif kind != "f32" and _is_elementwise(name, shape):
            faults[f"{{}} is {kind}, and must be f32"].append(name)
    yield from (fault.format(some(condense(map(shown, names)))) for fault, names in faults.items() if names)


def misreadings(family: GgufFamily, keys: Json) -> Iterator[str]:
    """Say where llama.cpp would load the model, and then compute something that its keys do not mean."""
    settled = with_defaults(family.graph, keys)
    yield from rotary.ignored_keys(settled)
    is_dealt = "rope.dimension_sections" in family.graph.required_keys  # GLM's are runs, which leave nothing out
    sections = is_dealt and settled.get("rope.dimension_sections")
    if sections and rotary.loses_rotation(sections, settled["rope.dimension_count"], settled["rope.freq_base"]):
        yield f"With rope.dimension_sections of {sections}, llama.cpp leaves some dimensions of a text unrotated"


def squeezed(shape: Shape) -> Shape:
    """Drop leading axes of one, as llama.cpp does."""
    return tuple(dropwhile((1).__eq__, shape))


def _is_elementwise(name: str, shape: Shape) -> bool:
    """Say whether llama.cpp uses the tensor otherwise than in a matrix product, which it can only in float32."""
    is_vector = len(squeezed(shape)) < 2 and not name.endswith(("_shexp.weight", "ssm_alpha.weight", "ssm_beta.weight"))
    return is_vector or not name.endswith(".weight") or module_of(name) in ("ssm_norm", "ssm_conv1d", "shortconv.conv")


def _tensors_of(family: GgufFamily, keys: Json, found: Shapes) -> tuple[Shapes, Shapes]:
    """Return the tensors that must be in a file, and those that may be. `keys` hold llama.cpp's defaults too."""
    graph, width, tokens = family.graph, keys["embedding_length"], found.get(EMBEDDINGS, (0,))[0]
    keys, last_norm = keys | {"vocab_size": tokens}, "token_embd_norm" in graph.ends.values()
    required: Shapes = {EMBEDDINGS: (tokens, width), f"{'token_embd' if last_norm else 'output'}_norm.weight": (width,)}
    optional: Shapes = {rotary.FACTORS: (keys["rope.dimension_count"] // 2,)} if graph.takes_rope_factors else {}
    (required if graph.needs_head else optional)[HEAD] = tokens, width
    for trait in traits_of(graph):
        trait.ends(keys, required, optional, found)
    for index in range(keys["block_count"] + bool(graph.mtp)):
        layer = _layer(graph, of_layer(graph, keys, index), index)
        for name, shape in (layer.other | layer.mixer | layer.mlp).items():
            (optional if name in layer.optional else required)[f"blk.{index}.{name}"] = shape
    return required, optional


def _layer(graph: LlamaCpp, keys: Json, index: int) -> Layer:
    layer = plain_layer(graph, keys, index)
    for trait in traits_of(graph):
        trait.layer(layer)
    matrices = {module_of(name): shape for name, shape in (layer.mixer | layer.mlp).items() if name.endswith(".weight")}
    if graph.takes_biases:
        biased = (name for name in ("attn_output", "ffn_gate", "ffn_up", "ffn_down") if name in matrices)
        layer.other |= (biases := {f"{name}.bias": matrices[name][:1] for name in biased})
        layer.optional.update(biases)
    if graph.has_expert_biases:
        always_biased = (name for name in matrices if name.startswith(("attn_output", "ffn_")))
        layer.other |= {f"{name}.bias": matrices[name][:-1] for name in always_biased}
        layer.other["attn_sinks.weight"] = (keys["attention.head_count"],)
    return layer
