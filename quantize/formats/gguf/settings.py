"""A model's settings as GGUF's keys, and back again as llama.cpp reads them.

The plan goes there and back, so that any setting that llama.cpp would not honour is refused.
"""

import math
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from quantize.engine.model.architecture import decoder_settings, head_size
from quantize.errors import brief
from quantize.formats.gguf import rotary
from quantize.formats.gguf.families import HEAD, GgufFamily
from quantize.formats.gguf.keys import BY_LAYER, PERIOD, with_defaults
from quantize.formats.gguf.rotary import Rotary
from quantize.jsonfile import Json

# Keys that hold one setting as it is.
_COMMON = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "vocab_size": "vocab_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_BIASES = {"attention_bias": "attn_output.bias", "mlp_bias": "ffn_down.bias"}  # settings that a tensor turns on
_WINDOW_KEY, _SOFTCAPPING = "attention.sliding_window", "final_logit_softcapping"
_FLOATS = ("epsilon", "scale", "softcapping")
# Settings that llama.cpp fixes, works out by itself, or replaces if they are zero.
_ASSUMED = (
    *("hidden_act", "hidden_activation", "use_bidirectional_attention"),
    *("query_pre_attn_scalar", "attn_logit_softcapping", "rope_interleave"),
    *("decoder_sparse_step", "mlp_only_layers", "routed_scaling_factor"),
    *("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"),
)
_FULL, _SLIDING, _LINEAR = "full_attention", "sliding_attention", "linear_attention"
_SIGMOID = 2
# transformers gives DeepSeek's two latent norms an epsilon of 1e-6, and llama.cpp that of the other norms.
_LARGEST_LATENT_EPSILON = 1e-5


def rotary_of(family: GgufFamily, config: Any, layer_type: str = _FULL) -> Rotary:
    parameters = config.rope_parameters.get(layer_type, config.rope_parameters)
    is_partial, scales_scores = family.graph.has_linear_attention, family.graph.has_latent_attention
    return Rotary(parameters, head_size(config), config.max_position_embeddings, is_partial, scales_scores)


def context_length(family: GgufFamily, config: Any) -> int:
    """Return the longest context in which llama.cpp attends as the model does."""
    spans = _spans(family, config, config.max_position_embeddings)
    return min(spans) if family.graph.ignores_window and spans else config.max_position_embeddings


def write(family: GgufFamily, config: Any) -> Json:
    """Return the keys for transformers' settings, without the architecture's prefix."""
    keys = {key: getattr(config, name, None) for key, name in _plain_keys(family).items()}
    keys = {key: float(value) if key.endswith(_FLOATS) else value for key, value in keys.items() if value is not None}
    graph, size, rotation = family.graph, head_size(config), rotary_of(family, config)
    keys |= {"context_length": context_length(family, config), "attention.key_length": size}
    keys |= {"attention.value_length": size} | rotation.keys()
    if graph.has_local_rotary:
        keys["rope.freq_base_swa"] = float(rotary_of(family, config, _SLIDING).parameters["rope_theta"])
    if graph.window_period:
        keys = {key: value for key, value in keys.items() if key != _WINDOW_KEY} | _window_keys(family, config)
    if graph.has_linear_attention:
        keys["ssm.inner_size"] = config.linear_value_head_dim * config.linear_num_value_heads
        keys["full_attention_interval"] = [*config.layer_types, _FULL].index(_FULL) + 1
        keys["rope.dimension_sections"] = _sections(rotation)
    if graph.has_latent_attention:
        keys |= {
            "attention.head_count_kv": 1,
            "attention.key_length": config.kv_lora_rank + config.qk_rope_head_dim,
            "attention.value_length": config.kv_lora_rank,
            "attention.key_length_mla": config.qk_nope_head_dim + config.qk_rope_head_dim,
            "attention.q_lora_rank": config.q_lora_rank or 0,
            "expert_gating_func": _SIGMOID,
        }
        if config.topk_group == config.n_group:  # that is no limit, and llama.cpp stops at it
            keys |= {"expert_group_count": 1, "expert_group_used_count": 1}
    return keys


def read(family: GgufFamily, given: Json, tensors: Collection[str], tokens: int, divisors: Tensor | None) -> Json:
    """Return the config.json of the model that llama.cpp runs. The keys must have no fault.

    A model that transformers cannot express raises KeyError or ValueError.
    """
    if varying := [key for key in BY_LAYER if isinstance(given.get(key), list)]:
        raise ValueError(f"it gives {varying[0]} layer by layer")
    if not given.get("attention.causal", True):
        raise ValueError("its attention is not causal")
    keys, graph = with_defaults(family.architecture, given), family.graph
    config = {name: keys[key] for key, name in _plain_keys(family).items() if key in keys}
    layers, heads, size = keys["block_count"], keys["attention.head_count"], keys["attention.key_length"]
    config |= {"model_type": family.model_type, "vocab_size": tokens, "pad_token_id": None}
    config |= {"tie_word_embeddings": HEAD not in tensors}
    for setting, bias in {**_BIASES, **graph.bias_settings}.items():
        config[setting] = any(name.endswith(bias) for name in tensors)
    config |= graph.fixed_settings
    rope = config["rope_parameters"] = rotary.read(keys, divisors, graph.has_latent_attention)
    if graph.window_period:
        config["layer_types"] = _every(keys[PERIOD] if config.get("sliding_window") else 1, layers, _SLIDING)
    if graph.has_linear_attention:
        config["linear_value_head_dim"] = keys["ssm.state_size"]
        config["layer_types"] = _every(keys["full_attention_interval"], layers, _LINEAR)
        rope |= {"mrope_section": keys["rope.dimension_sections"][:3], "mrope_interleaved": True}
        rope["partial_rotary_factor"] = (keys["rope.dimension_count"] + 1e-9) / size  # transformers rounds down
    if graph.scales_queries_by_width_at:
        is_by_width = layers == graph.scales_queries_by_width_at
        config["query_pre_attn_scalar"] = keys["embedding_length"] // heads if is_by_width else size
    if _SOFTCAPPING in graph.keys:
        config[_SOFTCAPPING] = keys.get(_SOFTCAPPING) or None
    if graph.has_local_rotary:
        unscaled = keys | {"rope.freq_base": keys["rope.freq_base_swa"], "rope.scaling.factor": 1.0}
        local = rotary.read(unscaled, None, scales_scores=False)
        if local.get("attention_factor", 1) == 1:
            local = {"rope_type": "default", "rope_theta": local["rope_theta"]}
        config["rope_parameters"] = {_FULL: rope, _SLIDING: local}
    if graph.has_latent_attention:
        if keys.get("expert_gating_func") != _SIGMOID:
            raise ValueError("it is a DeepSeek that routes by softmax, and only V3's kind is read")
        config["qk_nope_head_dim"] = keys["attention.key_length_mla"] - keys["rope.dimension_count"]
        config |= {"num_key_value_heads": heads, "head_dim": keys["rope.dimension_count"]}
        config["q_lora_rank"] = config["q_lora_rank"] or None
    return config


def unhonoured(family: GgufFamily, config: Any) -> Iterator[str]:
    """Say under which of the settings llama.cpp would compute something else. Their keys must have no fault."""
    divisors = rotary_of(family, config).divisors()
    if divisors is not None and not family.graph.takes_rope_factors:
        yield f"its {family.architecture} does not scale rotary frequencies as Llama 3 does"
        return
    try:
        served = decoder_settings(read(family, write(family, config), (), config.vocab_size, divisors))
    except ValueError as error:
        yield str(error)
        return
    # A family ignores a stray key, which then is in only one of the two.
    names = [name for name in _ASSUMED if hasattr(config, name) and hasattr(served, name)]
    context = served.max_position_embeddings
    wanted, got = (
        {name: getattr(side, name) for name in names} | _layers(family, side, context) for side in (config, served)
    )
    for name in (name for name in wanted if name in got and not _is_same(wanted[name], got[name])):
        yield f"it takes {name} to be {_shown(got[name])}, and the model has {_shown(wanted[name])}"
    for name, fixed in family.graph.fixed_settings.items():
        given = getattr(config, name, fixed)
        if not all(_is_same(value, fixed) for value in (given if isinstance(given, list) else [given])):
            yield f"it takes {name} to be {_shown(fixed)}, and the model has {_shown(given)}"
    if family.graph.has_latent_attention and config.rms_norm_eps > _LARGEST_LATENT_EPSILON:
        yield f"it gives the latent norms an rms_norm_eps of {config.rms_norm_eps}, and the model has 1e-06 there"


def has_shifted_ramp(family: GgufFamily, config: Any) -> bool:
    """Say whether this is the family's own YaRN, whose ramp llama.cpp widens to whole dimensions in every file."""
    rotation = rotary_of(family, config)
    return family.graph.widens_yarn_ramp and rotation.kind == "yarn" and not rotation.parameters.get("truncate", True)


def _plain_keys(family: GgufFamily) -> dict[str, str]:
    return {**_COMMON, **family.graph.keys}


def _every(interval: int, layers: int, otherwise: str) -> list[str]:
    """Return the layers' types, if one in `interval` has full attention. With 0, none has."""
    return [_FULL if interval and (layer + 1) % interval == 0 else otherwise for layer in range(layers)]


def _window_keys(family: GgufFamily, config: Any) -> Json:
    if _SLIDING not in config.layer_types or not config.sliding_window:
        # Some graphs must have a window, and one as long as the context hides nothing.
        is_required = _WINDOW_KEY in family.graph.required_keys
        return {_WINDOW_KEY: config.max_position_embeddings} if is_required else {}
    if config.layer_types == _every(family.graph.window_period, config.num_hidden_layers, _SLIDING):
        return {_WINDOW_KEY: config.sliding_window}
    return {_WINDOW_KEY: config.sliding_window, PERIOD: [*config.layer_types, _FULL].index(_FULL) + 1}


def _sections(rotation: Rotary) -> list[int]:
    """Return rotary sections that leave no dimension out. A text has one position on all three axes, so any do."""
    sections = [*rotation.parameters.get("mrope_section", (11, 11, 10)), 0][:4]
    pairs = rotation.dimensions // 2
    even = [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0]
    return sections if len(sections) == 4 and rotary.turns_every_pair(sections, rotation.dimensions) else even


def _spans(family: GgufFamily, config: Any, context: int) -> list[int]:
    """Return how many tokens each layer attends to, at most, in a context of that length."""
    window = min(getattr(config, "sliding_window", None) or context, context)
    if family.graph.windows_every_layer:
        return [window] * config.num_hidden_layers
    kinds = config.layer_types if hasattr(type(config), "layer_types") else [_FULL] * config.num_hidden_layers
    return [window if kind == _SLIDING else context for kind in kinds]


def _layers(family: GgufFamily, config: Any, context: int) -> Json:
    """Describe how the layers attend and rotate, under names that a message can show."""
    traits: Json = {"the layers' sliding_window (by layer_types)": _spans(family, config, context)}
    if family.graph.has_linear_attention:
        traits["layer_types"] = config.layer_types
    is_by_type = _FULL in config.rope_parameters
    for layer_type in dict.fromkeys(config.layer_types) if is_by_type else (_FULL,):
        rotation = rotary_of(family, config, layer_type)
        if has_shifted_ramp(family, config):
            rotation = replace(rotation, parameters=rotation.parameters | {"truncate": True})
        where = f"rope_parameters.{layer_type}" if is_by_type else "rope_parameters"
        traits |= {f"the {name} of {where}": value for name, value in rotation.effect().items()}
    return traits


def _is_same(wanted: Any, got: Any) -> bool:
    """Compare numbers in float32's precision, and take all that is empty or off for equal."""
    if isinstance(wanted, (int, float)) and isinstance(got, (int, float)) and float in (type(wanted), type(got)):
        return math.isclose(wanted, got, rel_tol=1e-5)
    return bool((wanted or None) == (got or None))


def _shown(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) else brief(str(value), 80)
