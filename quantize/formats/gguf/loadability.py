"""Whether llama.cpp would load a model, judged by its header. `plan` and `verify` both ask here."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import dropwhile
from typing import Protocol

from quantize.errors import brief, some
from quantize.formats.gguf import keys, rotary
from quantize.formats.gguf.families import GRAPHS
from quantize.formats.gguf.graphs import EMBEDDINGS, Shape, tensors_of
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


class Entry(Protocol):
    """What a header says of a tensor."""

    @property
    def kind(self) -> str: ...

    @property
    def shape(self) -> Shape: ...


def key_faults(architecture: str, metadata: Json, types: Mapping[str, str]) -> list[str]:
    """Say what is wrong with the keys that describe the network. With such a fault, nothing else can be judged."""
    return keys.faults(architecture, keys.own_keys(architecture, metadata), keys.own_keys(architecture, types))


def vocabulary_faults(metadata: Json, types: Mapping[str, str]) -> Iterator[str]:
    given = keys.own_keys(_PREFIX.rstrip("."), metadata)
    malformed = [f"it lacks the key {_PREFIX}{key}" for key in ("model", "tokens") if key not in given]
    for key, wanted in _VOCABULARY_TYPES.items():
        if key in given and types[_PREFIX + key] not in wanted:
            malformed.append(f"its {_PREFIX}{key} is stored as {types[_PREFIX + key]}, and must be {wanted[0]}")
    if malformed:
        yield from malformed
        return
    tokens: list[str] = given["tokens"]
    if given["model"] not in ("gpt2", "llama"):
        yield f"its tokenizer is {brief(given['model'], 40)!r}, where these families have gpt2 or llama"
    if given["model"] == "gpt2" and "merges" not in given and given.get("pre") != _WITHOUT_MERGES:
        yield "its tokenizer has no merges"
    for key in ("token_type", "scores"):
        if len(given.get(key, tokens)) < len(tokens):
            yield f"it has {len(tokens):,} tokens, and {_PREFIX}{key} has {len(given[key]):,} entries"
    if repeated := sum(count - 1 for token, count in Counter(tokens).items() if token):
        yield f"{repeated:,} of its tokens repeat an earlier one"


def network_faults(
    architecture: str, metadata: Json, tensors: Mapping[str, Entry], shown: Callable[[str], str] = str
) -> Iterator[str]:
    """Say which tensors llama.cpp would stop at, each by its `shown` name. The keys must have no fault."""
    settled = keys.with_defaults(architecture, keys.own_keys(architecture, metadata))
    tokens = tensors[EMBEDDINGS].shape[0] if EMBEDDINGS in tensors else 0
    required, optional = tensors_of(GRAPHS[architecture], settled, tokens)
    expected, faults = required | optional, defaultdict(list)  # by a message, with a place for the names
    faults["it lacks {}"] = [name for name in required if name not in tensors]
    for name, tensor in tensors.items():
        module, _, leaf = name.rpartition(".")
        if leaf in ("scale", "input_scale") and f"{module}.weight" in expected:
            continue
        if name not in expected:
            faults[f"its {architecture} has no place for {{}}"].append(name)
        elif 0 in tensor.shape:
            faults["{} is empty"].append(name)
        elif _squeezed(tensor.shape) != _squeezed(expected[name]):
            fault = f"{{}} has the shape {list(tensor.shape)}, where the keys ask for {list(expected[name])}"
            faults[fault].append(name)
        elif tensor.kind != "f32" and _is_elementwise(name):
            faults[f"{{}} is {tensor.kind}, and must be f32"].append(name)
    yield from (fault.format(some(condense(map(shown, names)))) for fault, names in faults.items() if names)


def misreadings(architecture: str, metadata: Json) -> Iterator[str]:
    """Say where llama.cpp would load the model, and then compute something that its keys do not mean."""
    settled = keys.with_defaults(architecture, keys.own_keys(architecture, metadata))
    yield from rotary.ignored_keys(settled)
    sections = settled.get("rope.dimension_sections")
    if sections and not rotary.turns_every_pair(sections, settled["rope.dimension_count"]):
        yield f"With rope.dimension_sections of {sections}, llama.cpp leaves some dimensions of a text unrotated"


def _squeezed(shape: Shape) -> Shape:
    return tuple(dropwhile((1).__eq__, shape))


def _is_elementwise(name: str) -> bool:
    """Say whether llama.cpp uses the tensor otherwise than in a matrix product, which it can only in float32."""
    endings = ("norm.weight", "conv1d.weight", "sinks.weight", rotary.FACTORS)
    return not name.endswith(".weight") or name.endswith(endings)
