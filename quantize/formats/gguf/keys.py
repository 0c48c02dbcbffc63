"""An architecture's keys as llama.cpp takes them: their types, their limits, and what stands for a missing one.

Keys go by their names without the architecture's prefix.
"""

import math
from collections.abc import Iterator, Mapping

from quantize.families.family import LlamaCpp
from quantize.formats.gguf.families import GRAPHS
from quantize.jsonfile import Json

_MOST_LAYERS, _MOST_EXPERTS = 512, 512
PERIOD = "attention.sliding_window_pattern"  # one layer in so many has full attention
_EPSILON = "attention.layer_norm_rms_epsilon"
_REQUIRED = ("context_length", "embedding_length", "block_count", "attention.head_count", _EPSILON)
_POSITIVE_COUNTS = (
    *("context_length", "embedding_length", "block_count", "full_attention_interval", "rope.dimension_count"),
    *(f"attention.{key}" for key in ("head_count", "head_count_kv", "key_length", "value_length", "kv_lora_rank")),
    *(f"ssm.{key}" for key in ("conv_kernel", "inner_size", "state_size", "time_step_rank", "group_count")),
)
_COUNTS = (
    *("feed_forward_length", "leading_dense_block_count", "rope.scaling.original_context_length"),
    *(f"attention.{key}" for key in ("sliding_window", "sliding_window_pattern", "q_lora_rank")),
    *(f"attention.{key}" for key in ("key_length_mla", "value_length_mla")),
    *(f"expert_{key}" for key in ("count", "used_count", "group_count", "group_used_count", "gating_func")),
    *(f"expert_{key}" for key in ("shared_count", "feed_forward_length", "shared_feed_forward_length")),
)
_POSITIVE_NUMBERS = ("rope.freq_base", "rope.freq_base_swa", "logit_scale")
_NUMBERS = (
    *(_EPSILON, "attention.scale", "embedding_scale", "residual_scale", "expert_weights_scale"),
    *("final_logit_softcapping", "rope.scale_linear", "rope.scaling.factor", "rope.scaling.attn_factor"),
    *(f"rope.scaling.yarn_{key}" for key in ("log_multiplier", "beta_fast", "beta_slow")),
)
_TYPES = dict.fromkeys(_POSITIVE_COUNTS + _COUNTS, "UINT32") | dict.fromkeys(_POSITIVE_NUMBERS + _NUMBERS, "FLOAT32")
_TYPES |= {"expert_weights_norm": "BOOL", "attention.causal": "BOOL", "rope.scaling.type": "STRING"}
# These may also be arrays, with a value for each layer.
BY_LAYER = ("feed_forward_length", "attention.head_count", "attention.head_count_kv", PERIOD)
# llama.cpp takes a DeepSeek of this many layers for V2-Lite, whose queries have no low rank.
_LITE_LAYERS, _LITE_KANANA = (26, 27), (48, 128_256)


def own_keys(architecture: str, entries: Mapping[str, object]) -> Json:
    """Return the entries that have the architecture's prefix, without it."""
    prefix = f"{architecture}."
    return {key.removeprefix(prefix): value for key, value in entries.items() if key.startswith(prefix)}


def with_defaults(architecture: str, keys: Json) -> Json:
    """Return the values that llama.cpp runs with. The keys must have no `faults`."""
    graph, heads, inner = GRAPHS[architecture], keys["attention.head_count"], keys.get("feed_forward_length", 0)
    lengths = dict.fromkeys(("attention.key_length", "attention.value_length"), keys["embedding_length"] // heads)
    keys = lengths | keys
    defaults = {
        "attention.head_count_kv": heads,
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
        "expert_feed_forward_length": inner // (keys["expert_used_count"] or 1),
        "expert_shared_feed_forward_length": inner,
        **dict.fromkeys(scales, 1.0),
        **dict.fromkeys(("expert_group_count", "expert_group_used_count"), 1),
    }
    keys |= {key: value for key, value in in_place_of_zero.items() if not keys.get(key)}
    if graph.experts_have_mlp_width:
        keys["expert_feed_forward_length"] = inner
    if _is_lite(keys):
        keys["attention.q_lora_rank"] = 0
    return keys


def faults(architecture: str, keys: Json, types: Mapping[str, str]) -> list[str]:
    """Say why llama.cpp would stop at these keys. `types` has GGUF's name for each one's type."""
    graph = GRAPHS[architecture]
    if lone_faults := list(_lone_faults(graph, keys, types)):
        return lone_faults
    if any(isinstance(keys.get(key), list) for key in BY_LAYER):
        return []
    if graph.has_latent_attention and "attention.q_lora_rank" not in keys and not _is_lite(keys):
        return ["it lacks the key attention.q_lora_rank"]
    if (
        len(absent := [key for key in ("attention.key_length_mla", "attention.value_length_mla") if key not in keys])
        == 1
    ):
        return [f"it lacks the key {absent[0]}"]
    return [*_attention_faults(graph, with_defaults(architecture, keys)), *_expert_faults(keys)]


def _is_lite(keys: Json) -> bool:
    return keys["block_count"] in _LITE_LAYERS or (keys["block_count"], keys.get("vocab_size")) == _LITE_KANANA


def _lone_faults(graph: LlamaCpp, keys: Json, types: Mapping[str, str]) -> Iterator[str]:
    yield from (f"it lacks the key {key}" for key in (*_REQUIRED, *graph.required_keys) if key not in keys)
    for key, value in keys.items():
        if key not in _TYPES or (key in BY_LAYER and isinstance(value, list)):
            continue
        if types[key] != _TYPES[key]:
            yield f"its {key} is stored as {types[key]}, and must be {_TYPES[key]}"
        elif key in _POSITIVE_COUNTS + _POSITIVE_NUMBERS and not value > 0:
            yield f"its {key} is {value}, and must be positive"
        elif isinstance(value, int) and not 0 <= value < 2**32:
            yield f"its {key} of {value:,} does not fit {_TYPES[key]}"
        elif isinstance(value, float) and not (math.isfinite(value) and (key != _EPSILON or value >= 0)):
            yield f"its {key} is {value}"
        elif key == "block_count" and value > _MOST_LAYERS:
            yield f"it has {value:,} layers, and {_MOST_LAYERS} are the most"
        elif key == "rope.scaling.type" and value not in ("none", "linear", "yarn", "longrope"):
            yield f"its {key} is unknown"
    sections = keys.get("rope.dimension_sections", [0] * 4)
    if not (isinstance(sections, list) and [type(section) for section in sections] == [int] * 4):
        yield "its rope.dimension_sections are not four whole numbers"


def _attention_faults(graph: LlamaCpp, keys: Json) -> Iterator[str]:
    heads, shared, size, value_size = (
        keys[f"attention.{key}"] for key in ("head_count", "head_count_kv", "key_length", "value_length")
    )
    width, rotated = keys["embedding_length"], keys["rope.dimension_count"]
    if heads % shared:
        yield f"its {heads} heads cannot share {shared} key heads"
    if graph.heads_fill_width and heads * size != width:
        yield f"its {heads} heads of size {size} (head_dim) must together be as wide as the model, which is {width}"
    if size != value_size and not graph.has_latent_attention:
        yield f"its keys have heads of size {size}, and its values of {value_size}"
    rank = keys.get("attention.kv_lora_rank") if "attention.key_length_mla" in keys else None
    if rank and (shared, size) != (1, rank + rotated):
        yield f"its latent attention must be one key head of size {rank + rotated}"
    may_be_partial = graph.has_linear_attention or graph.has_latent_attention
    if rotated % 2 or rotated > size or (rotated < size and not may_be_partial):
        yield f"it rotates {rotated} dimensions of heads of size {size}"
    period = keys[PERIOD]
    if graph.window_period and keys.get("attention.sliding_window") and not 1 < period <= keys["block_count"]:
        yield "it must have both layers with a sliding window and layers with full attention"
    if graph.has_linear_attention:
        if not 1 < keys["full_attention_interval"] <= keys["block_count"]:
            yield "it must have both layers with linear attention and layers with full attention"
        size, value_heads = keys["ssm.state_size"], keys["ssm.time_step_rank"]
        if keys["ssm.inner_size"] != size * value_heads or value_heads % keys["ssm.group_count"]:
            yield "its linear attention's value heads must have the size of its key heads, and be a multiple of them"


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
