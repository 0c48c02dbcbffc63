"""A model's settings as GGUF's keys, and back again as llama.cpp reads them.

The plan goes there and back, so that any setting that llama.cpp would not honour is refused.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from quantize.engine.model.architecture import decoder_settings, head_size
from quantize.errors import brief
from quantize.families import parts
from quantize.formats.gguf import rotary
from quantize.formats.gguf.families import HEAD, GgufFamily
from quantize.formats.gguf.keys import PERIOD, unread_lists, with_defaults
from quantize.formats.gguf.rotary import Rotary
from quantize.formats.gguf.traits import traits_of
from quantize.formats.gguf.traits.base import FULL, SLIDING, Contents, every
from quantize.jsonfile import Json

# Keys that hold one setting as it is.
_COMMON = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "vocab_size": "vocab_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    parts.KEY_HEADS: "num_key_value_heads",
    "attention.key_length": "head_dim",
    parts.EPSILON: "rms_norm_eps",
}
_BIASES = {"attention_bias": "attn_output.bias", "mlp_bias": "ffn_down.bias"}  # settings that a tensor turns on
_WINDOW_KEY, _SOFTCAPPING = "attention.sliding_window", "final_logit_softcapping"
_GROUPS = ("expert_group_count", "expert_group_used_count")
_FLOATS = ("epsilon", "scale", "softcapping")
# Settings that llama.cpp fixes, works out by itself, or replaces if they are zero.
_ASSUMED = (
    *("hidden_act", "hidden_activation", "use_bidirectional_attention"),
    *("query_pre_attn_scalar", "attn_logit_softcapping", "rope_interleave"),
    *("decoder_sparse_step", "mlp_only_layers", "mlp_layer_types", "routed_scaling_factor"),
    *("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"),
)


def rotaries(family: GgufFamily, config: Any) -> dict[str, Rotary]:
    """Return the model's rotations, by their places in config.json. The one that the general keys hold comes first."""
    given = config.rope_parameters if hasattr(type(config), "rope_parameters") else {}
    places = {"rope_parameters": given} if given else {}
    if any(isinstance(value, dict) for value in given.values()):
        kinds = sorted(given, key=lambda kind: kind != FULL)
        places = {f"rope_parameters.{kind}": given[kind] for kind in kinds if isinstance(given[kind], dict)}
    sizes = head_size(config), config.max_position_embeddings
    return {place: Rotary(parameters, *sizes, family.graph) for place, parameters in places.items()}


def _rotary(family: GgufFamily, config: Any) -> Rotary | None:
    return next(iter(rotaries(family, config).values()), None)


def rotary_tensors(family: GgufFamily, config: Any) -> dict[str, Tensor]:
    """Return the tensors that a file holds for its rotary embeddings, which transformers computes from settings."""
    divisors = rotation.divisors() if (rotation := _rotary(family, config)) else None
    tensors = {} if divisors is None else {rotary.FACTORS: divisors}
    for trait in traits_of(family.graph):
        tensors |= trait.rotary_tensors(config)
    return tensors


def context_length(family: GgufFamily, config: Any) -> int:
    """Return the longest context in which llama.cpp attends as the model does."""
    spans = _spans(family, config, config.max_position_embeddings)
    return min(spans) if family.graph.ignores_window and spans else config.max_position_embeddings


def write(family: GgufFamily, config: Any) -> Json:
    """Return the keys for transformers' settings, without the architecture's prefix."""
    keys = {key: getattr(config, name, None) for key, name in _plain_keys(family).items()}
    keys = {key: float(value) if key.endswith(_FLOATS) else value for key, value in keys.items() if value is not None}
    graph, size, rotation = family.graph, head_size(config), _rotary(family, config)
    keys |= {"context_length": context_length(family, config), "attention.key_length": size}
    keys |= {"attention.value_length": size, **(rotation.keys() if rotation else {}), **graph.fixed_keys}
    if graph.local_rotary_base and graph.local_rotary_base not in keys:
        keys[graph.local_rotary_base] = float(config.rope_parameters[SLIDING]["rope_theta"])
    if graph.window_period:
        keys = {key: value for key, value in keys.items() if key != _WINDOW_KEY} | _window_keys(family, config)
    if _GROUPS[0] in keys and keys[_GROUPS[0]] == keys.get(_GROUPS[1]):  # that is no limit, and llama.cpp stops at it
        keys |= dict.fromkeys(_GROUPS, 1)
    for trait in traits_of(graph):
        keys |= trait.write(config, keys)
    return {key: value for key, value in keys.items() if value is not None}


def read(family: GgufFamily, given: Json, contents: Contents, tokens: int) -> Json:
    """Return the config.json of the model that llama.cpp runs. The keys must have no fault.

    A model that transformers cannot express raises KeyError or ValueError.
    """
    graph = family.graph
    if varying := unread_lists(graph, given):
        raise ValueError(f"it gives {varying[0]} layer by layer")
    if not given.get("attention.causal", True):
        raise ValueError("its attention is not causal")
    keys = with_defaults(graph, given)
    if other := [key for key, value in graph.fixed_keys.items() if keys.get(key) != value]:
        raise ValueError(f"its {other[0]} is {keys.get(other[0])}, and only {graph.fixed_keys[other[0]]} is read")
    config = {name: keys[key] for key, name in _plain_keys(family).items() if key in keys}
    layers, heads, size = keys["block_count"], keys["attention.head_count"], keys["attention.key_length"]
    config |= {"model_type": graph.reads_as or family.model_type, "vocab_size": tokens, "pad_token_id": None}
    config |= {"tie_word_embeddings": HEAD not in contents.shapes}
    for setting, bias in {**_BIASES, **graph.bias_settings}.items():
        config[setting] = any(name.endswith(bias) for name in contents.shapes)
    config |= graph.fixed_settings
    if graph.ignores_window and graph.windows_every_layer:  # unset, Mistral would get a window of 4,096
        config.setdefault("sliding_window", None)
    if rope := _rope_parameters(family, keys, contents):
        config["rope_parameters"] = rope
    if graph.window_period:
        period = keys[PERIOD] if config.get("sliding_window") else 1
        if isinstance(period, list):
            config["layer_types"] = [SLIDING if is_local else FULL for is_local in period]
        else:
            config["layer_types"] = every(period, layers, SLIDING)
    if graph.scales_queries_by_width_at:
        is_by_width = layers == graph.scales_queries_by_width_at
        config["query_pre_attn_scalar"] = keys["embedding_length"] // heads if is_by_width else size
    if _SOFTCAPPING in graph.keys:
        config[_SOFTCAPPING] = keys.get(_SOFTCAPPING) or None
    for trait in traits_of(graph):
        config |= trait.read(keys, contents, config)
    return config


def _rope_parameters(family: GgufFamily, keys: Json, contents: Contents) -> Json:
    graph = family.graph
    own = (rope for trait in traits_of(graph) if (rope := trait.rotation(keys, contents)) is not None)
    if (rope := next(own, None)) is None:
        rope = rotary.read(keys, contents.rotary.get(rotary.FACTORS), graph)
    if graph.rotates_part and "rope_type" in rope:
        rope["partial_rotary_factor"] = rotary.share(keys)
    if not graph.local_rotary_base:
        return rope
    local = {"rope_type": "default", "rope_theta": keys[graph.local_rotary_base]}
    if graph.local_rotary_base != "rope.freq_base":  # such layers still get an attention factor that a key gives
        unscaled = rotary.read(keys | {"rope.freq_base": local["rope_theta"], "rope.scaling.factor": 1.0}, None, graph)
        local = local if unscaled.get("attention_factor", 1) == 1 else unscaled
    return {FULL: rope, SLIDING: local}


def unhonoured(family: GgufFamily, config: Any) -> Iterator[str]:
    """Say under which of the settings llama.cpp would compute something else. Their keys must have no fault."""
    if evident := list(_evidently_unhonoured(family, config)):
        yield from evident
        return
    try:
        contents = Contents(rotary=rotary_tensors(family, config))
        served = decoder_settings(read(family, write(family, config), contents, config.vocab_size))
    except ValueError as error:
        yield str(error)
        return
    # A family ignores a stray key, which then is in only one of the two.
    names = [name for name in (*_ASSUMED, *family.graph.assumed) if hasattr(config, name) and hasattr(served, name)]
    context = served.max_position_embeddings
    wanted, got = (
        {name: getattr(side, name) for name in names} | _layers(family, side, context) for side in (config, served)
    )
    for name in (name for name in wanted if name in got and not _is_same(wanted[name], got[name])):
        yield f"it takes {name} to be {_shown(got[name])}, and the model has {_shown(wanted[name])}"
    rope = getattr(config, "rope_parameters", None) or {}
    for name, fixed in family.graph.fixed_settings.items():
        given = rope.get(name, getattr(config, name, fixed))
        if not all(_is_same(value, fixed) for value in (given if isinstance(given, list) else [given])):
            yield f"it takes {name} to be {_shown(fixed)}, and the model has {_shown(given)}"


def _evidently_unhonoured(family: GgufFamily, config: Any) -> Iterator[str]:
    graph, rotation = family.graph, _rotary(family, config)
    if rotation and rotation.kind == "llama3" and not graph.takes_rope_factors:
        yield f"its {family.architecture} does not scale rotary frequencies as Llama 3 does"
    if varying := {*getattr(config, "by_layer", [{}])[0]} - set(graph.settings_by_layer):
        yield f"it takes {min(varying)} to be the same in all layers, and the model has it in per_layer_config"
    for trait in traits_of(graph):
        yield from trait.unhonoured(config)


def warnings(family: GgufFamily, config: Any) -> Iterator[str]:
    """Say where llama.cpp differs from transformers in a way that no file can prevent."""
    if (context := context_length(family, config)) < config.max_position_embeddings:
        yield (
            f"The file's context length is {context:,} tokens, and not {config.max_position_embeddings:,}: "
            "that is the model's sliding window, which llama.cpp does not apply."
        )
    if _has_shifted_ramp(_rotary(family, config)):
        yield (
            "llama.cpp widens YaRN's ramp to whole dimensions, in every GGUF of gpt-oss, so some rotary "
            "frequencies differ from the source's. The scores include that."
        )
    for trait in traits_of(family.graph):
        yield from trait.warnings(config)


def _has_shifted_ramp(rotation: Rotary | None) -> bool:
    """Say whether this is the family's own YaRN, whose ramp llama.cpp widens to whole dimensions in every file."""
    is_widened = rotation and rotation.graph.widens_yarn_ramp and rotation.kind == "yarn"
    return bool(is_widened and rotation and not rotation.parameters.get("truncate", True))


def _plain_keys(family: GgufFamily) -> dict[str, str]:
    return {key: name for key, name in {**_COMMON, **family.graph.keys}.items() if name}


def _window_keys(family: GgufFamily, config: Any) -> Json:
    if SLIDING not in config.layer_types or not config.sliding_window:
        # Some graphs must have a window, and one as long as the context hides nothing.
        is_required = _WINDOW_KEY in family.graph.required_keys
        return {_WINDOW_KEY: config.max_position_embeddings} if is_required else {}
    if config.layer_types == every(family.graph.window_period, config.num_hidden_layers, SLIDING):
        return {_WINDOW_KEY: config.sliding_window}
    return {_WINDOW_KEY: config.sliding_window, PERIOD: [*config.layer_types, FULL].index(FULL) + 1}


def _spans(family: GgufFamily, config: Any, context: int) -> list[int]:
    """Return how many tokens each layer attends to, at most, in a context of that length."""
    window = min(getattr(config, "sliding_window", None) or context, context)
    if family.graph.windows_every_layer:
        return [window] * config.num_hidden_layers
    kinds = config.layer_types if hasattr(type(config), "layer_types") else [FULL] * config.num_hidden_layers
    return [window if kind == SLIDING else context for kind in kinds]


def _layers(family: GgufFamily, config: Any, context: int) -> Json:
    """Describe how the layers attend and rotate, under names that a message can show."""
    described: Json = {"the layers' sliding_window (by layer_types)": _spans(family, config, context)}
    unused = {f"rope_parameters.{kind}" for kind in {FULL, SLIDING} - set(getattr(config, "layer_types", None) or ())}
    for place, rotation in rotaries(family, config).items():
        if _has_shifted_ramp(rotation):
            rotation = replace(rotation, parameters=rotation.parameters | {"truncate": True})
        if place not in unused:
            described |= {f"the {name} of {place}": value for name, value in rotation.effect().items()}
    for trait in traits_of(family.graph):
        described |= trait.compared(config)
    return described


def _is_same(wanted: Any, got: Any) -> bool:
    """Compare numbers in float32's precision, and take all that is empty or off for equal."""
    if isinstance(wanted, (int, float)) and isinstance(got, (int, float)) and float in (type(wanted), type(got)):
        return math.isclose(wanted, got, rel_tol=1e-5)
    return bool((wanted or None) == (got or None))


def _shown(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else brief(str(value), 80)
