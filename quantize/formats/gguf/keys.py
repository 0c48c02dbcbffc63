"""An architecture's keys as llama.cpp takes them: their types, their limits, and what stands for a missing one.

Keys go by their names without the architecture's prefix. Only in a file does `block_count` count an MTP layer.
"""

import math
from collections.abc import Iterator, Mapping

from gguf import GGUFValue, GGUFValueType

from quantize.families import parts
from quantize.families.family import LlamaCpp
from quantize.formats.gguf.traits import traits_of
from quantize.formats.gguf.traits.qwen4 import HASH_KEYS, NGRAM_LAYERS, NGRAM_PARTS
from quantize.jsonfile import Json

_MOST_LAYERS, _MOST_EXPERTS = 512, 512
PERIOD = "attention.sliding_window_pattern"  # one layer in so many has full attention; or whether each has a window
MTP_LAYERS = "nextn_predict_layers"
_RATIOS, _HAS_INDEXER = "attention.compress_ratios", "attention.indexer.types"
_REQUIRED = ("context_length", "embedding_length", "block_count", "attention.head_count", parts.EPSILON)
_POSITIVE_COUNTS = (
    *("context_length", "embedding_length", "block_count", "full_attention_interval", "shortconv.l_cache"),
    *("rope.dimension_count", "rope.dimension_count_swa", "hyper_connection.count", "hyper_connection.low_rank"),
    *(f"attention.{key}" for key in ("head_count", "head_count_kv", "key_length", "value_length", "kv_lora_rank")),
    *(f"attention.{key}" for key in ("key_length_swa", "value_length_swa", "output_group_count", "output_lora_rank")),
    *(f"attention.indexer.{key}" for key in ("head_count", "key_length", "top_k")),
    *(f"ple.{key}" for key in ("ngram_size", "heads_per_ngram", "conv_kernel")),
    *parts.SSM_KEYS,
)
_COUNTS = (
    *("feed_forward_length", "leading_dense_block_count", "rope.scaling.original_context_length", MTP_LAYERS),
    *("embedding_length_per_layer_input", "interleave_moe_layer_step", "moe_latent_size", "hash_layer_count"),
    *("hyper_connection.sinkhorn_iterations", "ple.eos_token_id", NGRAM_PARTS),
    *(f"attention.{key}" for key in ("sliding_window", "sliding_window_pattern", "q_lora_rank", "shared_kv_layers")),
    *(f"attention.{key}" for key in ("key_length_mla", "value_length_mla", "compress_ratios", "indexer.types")),
    *(f"expert_{key}" for key in ("count", "used_count", "group_count", "group_used_count", "gating_func")),
    *(f"expert_{key}" for key in ("shared_count", "feed_forward_length", "shared_feed_forward_length")),
)
_POSITIVE_NUMBERS = ("rope.freq_base", "rope.freq_base_swa", "attention.compress_rope_freq_base", "logit_scale")
_CLAMPS = ("swiglu_clamp_exp", "swiglu_clamp_shexp")
_NUMBERS = (
    *(parts.EPSILON, "attention.scale", "embedding_scale", "residual_scale", "expert_weights_scale", *_CLAMPS),
    *("final_logit_softcapping", "rope.scale_linear", "rope.scaling.factor", "rope.scaling.attn_factor"),
    *("attention.temperature_scale", "attention.layer_norm_epsilon", "hyper_connection.epsilon"),
    *(f"rope.scaling.yarn_{key}" for key in ("log_multiplier", "beta_fast", "beta_slow")),
)
_TYPES = dict.fromkeys(_POSITIVE_COUNTS + _COUNTS, "UINT32") | dict.fromkeys(_POSITIVE_NUMBERS + _NUMBERS, "FLOAT32")
_TYPES |= dict.fromkeys(("expert_weights_norm", "attention.causal", "rope.scaling.finetuned"), "BOOL")
_TYPES |= {"rope.scaling.type": "STRING"} | dict.fromkeys(HASH_KEYS.values(), "ARRAY of UINT64")
_WHOLE_NUMBERS = ("ARRAY of INT32", "ARRAY of UINT32", "ARRAY of BOOL")
_VALUE_TYPES = {bool: "BOOL", int: "UINT32", float: "FLOAT32", str: "STRING", list: "ARRAY"}
# These may be arrays, with a value for each layer. Most architectures have no use for that in `SIZES_BY_LAYER`.
SIZES_BY_LAYER = (
    "feed_forward_length",
    "attention.head_count",
    parts.KEY_HEADS,
    parts.EXPERT_WIDTH,
    "expert_used_count",
)
_BY_LAYER = (*SIZES_BY_LAYER, PERIOD, _RATIOS, _HAS_INDEXER, "attention.recurrent_layers", *_CLAMPS)


def own_keys(architecture: str, entries: Mapping[str, object]) -> Json:
    """Return the entries that have the architecture's prefix, without it."""
    prefix = f"{architecture}."
    return {key.removeprefix(prefix): value for key, value in entries.items() if key.startswith(prefix)}


def typed(key: str, value: object) -> GGUFValue:
    """Return a value with the type in which it is stored."""
    element = GGUFValueType.UINT64 if key in HASH_KEYS.values() else None
    return GGUFValue(value, GGUFValueType[_VALUE_TYPES[type(value)]], element)


def with_mtp_layer(graph: LlamaCpp, keys: Json) -> Json:
    """Count an MTP layer among the blocks. It picks no tokens for later ones."""
    longer = {key: [*keys[key], value] for key, value in _of_mtp_layer(graph, keys).items() if key != _HAS_INDEXER}
    return keys | longer | {"block_count": keys["block_count"] + 1, MTP_LAYERS: 1}


def _lists(keys: Json) -> Json:
    return {key: keys[key] for key in _BY_LAYER if isinstance(keys.get(key), list)}


def _of_mtp_layer(graph: LlamaCpp, keys: Json) -> Json:
    """Return an MTP layer's value for each key that is a list. As a rule it has all that any layer has."""
    own = graph.mtp.keys if graph.mtp else {}
    return {key: own.get(key, max(values)) for key, values in _lists(keys).items()}


def unread_lists(graph: LlamaCpp, keys: Json) -> list[str]:
    """Name the keys that have a value for each layer, although transformers' model of this family has just one."""
    keys = _without_even_lists(keys)
    return [key for key in SIZES_BY_LAYER if isinstance(keys.get(key), list) and key not in graph.keys_by_layer]


def _without_even_lists(keys: Json) -> Json:
    """Give a size that is the same in every layer as one number."""
    lists = {key: keys[key] for key in SIZES_BY_LAYER if isinstance(keys.get(key), list)}
    return keys | {key: values[0] for key, values in lists.items() if len(set(values)) == 1 and values[0]}


def with_defaults(graph: LlamaCpp, keys: Json) -> Json:
    """Return the values that llama.cpp runs with. The keys must have no `faults`."""
    keys = _without_even_lists(keys)
    heads, inner = keys["attention.head_count"], keys.get("feed_forward_length", 0)
    inner = max(inner) if isinstance(inner, list) else inner
    lengths = dict.fromkeys(("attention.key_length", "attention.value_length"), keys["embedding_length"] // heads)
    lists = {key: values[: keys["block_count"]] for key, values in _lists(keys).items()}
    keys = lengths | dict(graph.default_keys) | keys | lists
    defaults = {
        parts.KEY_HEADS: heads,
        "rope.dimension_count": keys["attention.key_length"],
        "rope.freq_base": 10000.0,
        "rope.freq_base_swa": 10000.0,
        PERIOD: graph.window_period,
        "full_attention_interval": 4,
        "expert_weights_norm": False,
    }
    zeros = ("feed_forward_length", "expert_count", "expert_used_count", "attention.q_lora_rank")
    keys = defaults | dict.fromkeys((*zeros, "leading_dense_block_count"), 0) | keys
    scales = ("embedding_scale", "residual_scale", "expert_weights_scale")
    in_place_of_zero = {
        "attention.scale": keys["attention.key_length"] ** -0.5,
        parts.EXPERT_WIDTH: inner // (keys["expert_used_count"] or 1),
        parts.SHARED_WIDTH: inner,
        **dict.fromkeys(scales, 1.0),
        **dict.fromkeys(("expert_group_count", "expert_group_used_count"), 1),
    }
    keys |= {key: value for key, value in in_place_of_zero.items() if not keys.get(key)}
    if graph.experts_have_mlp_width:
        keys[parts.EXPERT_WIDTH] = inner
    for trait in traits_of(graph):
        keys |= trait.settle(keys)
    return keys


def of_layer(graph: LlamaCpp, keys: Json, index: int) -> Json:
    """Return the values in one layer, given those `with_defaults`."""
    own = {key: values[index] for key, values in _lists(keys).items() if index < len(values)}
    keys = keys | _of_mtp_layer(graph, keys) | own
    for trait in traits_of(graph):
        keys |= trait.layer_keys(keys, index)
    return keys


def faults(graph: LlamaCpp, keys: Json, types: Mapping[str, str]) -> list[str]:
    """Say why llama.cpp would stop at these keys. `types` has GGUF's name for each one's type."""
    if (lone_faults := list(_lone_faults(graph, keys, types))) or unread_lists(graph, keys):
        return lone_faults
    settled = with_defaults(graph, keys)
    if found := [fault for trait in traits_of(graph) for fault in trait.faults(settled, keys)]:
        return found
    layers = (of_layer(graph, settled, index) for index in range(keys["block_count"]))
    in_layers = dict.fromkeys(fault for layer in layers for fault in _attention_faults(graph, layer))
    return [*in_layers, *_window_faults(graph, settled), *_expert_faults(_without_even_lists(keys))]


def _lone_faults(graph: LlamaCpp, keys: Json, types: Mapping[str, str]) -> Iterator[str]:
    required = (key for key in (*_REQUIRED, *graph.required_keys) if key not in graph.default_keys)
    yield from (f"it lacks the key {key}" for key in required if key not in keys)
    for key, value in keys.items():
        if key == NGRAM_LAYERS or (key in _BY_LAYER and isinstance(value, list)):
            yield from _array_faults(key, keys, types[key])
        elif key not in _TYPES:
            continue
        elif types[key] != _TYPES[key]:
            yield f"its {key} is stored as {types[key]}, and must be {_TYPES[key]}"
        elif key in _POSITIVE_COUNTS + _POSITIVE_NUMBERS and not value > 0:
            yield f"its {key} is {value}, and must be positive"
        elif isinstance(value, int) and not 0 <= value < 2**32:
            yield f"its {key} of {value:,} does not fit {_TYPES[key]}"
        elif isinstance(value, float) and not (math.isfinite(value) and (key != parts.EPSILON or value >= 0)):
            yield f"its {key} is {value}"
        elif key == "block_count" and value > _MOST_LAYERS:
            yield f"it has {value:,} layers, and {_MOST_LAYERS} are the most"
        elif key == "rope.scaling.type" and value not in ("none", "linear", "yarn", "longrope"):
            yield f"its {key} is unknown"
    sections = keys.get("rope.dimension_sections", [0] * 4)
    if not (isinstance(sections, list) and [type(section) for section in sections] == [int] * 4):
        yield "its rope.dimension_sections are not four whole numbers"


def _array_faults(key: str, keys: Json, kind: str) -> Iterator[str]:
    wanted = ("ARRAY of FLOAT32",) if key in _CLAMPS else _WHOLE_NUMBERS
    layers, extra = keys.get("block_count"), keys.get(MTP_LAYERS, 0)
    if kind not in wanted:
        yield f"its {key} is stored as {kind}, and must be {wanted[0]}"
    elif not all(0 <= value < 2**31 for value in keys[key]):
        yield f"its {key} has a value that is negative or too large"
    elif key != NGRAM_LAYERS and isinstance(layers, int) and isinstance(extra, int):
        most = _MOST_LAYERS if key == _RATIOS else layers + extra
        if not layers <= len(keys[key]) <= most:
            yield f"its {key} has {len(keys[key])} values for {layers} layers"


def _attention_faults(graph: LlamaCpp, keys: Json) -> Iterator[str]:
    heads, shared, size, value_size = (
        keys[f"attention.{key}"] for key in ("head_count", "head_count_kv", "key_length", "value_length")
    )
    width, rotated = keys["embedding_length"], keys["rope.dimension_count"]
    is_latent = "latent_attention" in graph.traits
    if shared and heads % shared:
        yield f"its {heads} heads cannot share {shared} key heads"
    if graph.heads_fill_width and heads * size != width:
        yield f"its {heads} heads of size {size} (head_dim) must together be as wide as the model, which is {width}"
    if size != value_size and not is_latent:
        yield f"its keys have heads of size {size}, and its values of {value_size}"
    is_amiss = rotated % 2 or rotated > size or (rotated < size and not (graph.rotates_part or is_latent))
    if is_amiss and (keys.get("rope.scaling.finetuned", True) or "mamba2" not in graph.traits):
        yield f"it rotates {rotated} dimensions of heads of size {size}"


def _window_faults(graph: LlamaCpp, keys: Json) -> Iterator[str]:
    if graph.window_period and keys.get("attention.sliding_window"):
        period = keys[PERIOD]
        if all(period) if isinstance(period, list) else not 1 < period <= keys["block_count"]:
            yield "it must have both layers with a sliding window and layers with full attention"


def _expert_faults(keys: Json) -> Iterator[str]:
    count, used, groups, used_groups = (
        keys.get(f"expert_{key}", 0) for key in ("count", "used_count", "group_count", "group_used_count")
    )
    if count > _MOST_EXPERTS:
        yield f"it has {count:,} experts, and {_MOST_EXPERTS} are the most"
    if used > count or (count and not used):
        yield f"it uses {used} of {count} experts"
    if groups and (groups >= count or count % groups or (groups > 1 and not 0 < used_groups < groups)):
        yield f"it uses {used_groups} of {groups} groups of its {count} experts"
