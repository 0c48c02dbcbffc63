"""Layers that keep a state in place of a cache: Qwen's delta net, Mamba 2, and LFM2's short convolution."""

import math
from collections.abc import Iterator
from typing import Any

from quantize.families import parts
from quantize.formats.gguf import layers
from quantize.formats.gguf.layers import Layer, Shapes, weights
from quantize.formats.gguf.traits.base import (
    FULL,
    LINEAR,
    Contents,
    Trait,
    by_layer,
    every,
    fixed_epsilon_faults,
    leading,
    only,
)
from quantize.jsonfile import Json

_INTERVAL, _MLP_WIDTH, _ROTATES = "full_attention_interval", "feed_forward_length", "rope.scaling.finetuned"
_USUAL_LEAST_STEP, _NO_LEAST_STEP = 0.001, 1e-30  # transformers takes the logarithm of time_step_min


def _sizes(keys: Json) -> Iterator[int]:
    """Yield the kernel's length, the state's size, the counts of groups and of heads, and the width of all heads."""
    return (keys[key] for key in parts.SSM_KEYS)


class DeltaNet(Trait):
    """The other layers have a gate beside their queries."""

    def write(self, config: Any, keys: Json) -> Json:
        return {
            "ssm.inner_size": config.linear_value_head_dim * config.linear_num_value_heads,
            _INTERVAL: leading(config.layer_types, LINEAR) + 1,
        }

    def unhonoured(self, config: Any) -> Iterator[str]:
        return fixed_epsilon_faults(config, "the linear attention's queries and keys")

    def compared(self, config: Any) -> Json:
        return {"layer_types": config.layer_types}

    def faults(self, keys: Json, given: Json) -> Iterator[str]:
        if not 1 < keys[_INTERVAL] <= keys["block_count"]:
            yield "it must have both layers with linear attention and layers with full attention"
        _, size, key_heads, heads, inner = _sizes(keys)
        if inner != size * heads or heads % key_heads:
            yield "its linear attention's value heads must have the size of its key heads, and be a multiple of them"

    def layer(self, layer: Layer) -> None:
        if layer.is_mtp or (layer.index + 1) % layer.keys[_INTERVAL] == 0:
            return
        (kernel, size, key_heads, heads, inner), width = _sizes(layer.keys), layer.width
        mixed = 2 * size * key_heads + inner
        shapes: Shapes = {"attn_qkv": (mixed, width), "attn_gate": (inner, width), "ssm_out": (width, inner)}
        shapes |= {"ssm_conv1d": (mixed, kernel), "ssm_norm": (size,)}
        if "ssm_ba" in self.graph.names.values():
            shapes["ssm_ba"] = 2 * heads, width
        else:
            shapes |= dict.fromkeys(("ssm_alpha", "ssm_beta"), (heads, width))
        layer.mixer = weights(shapes) | dict.fromkeys(("ssm_a", "ssm_dt.bias"), (heads,))

    def read(self, keys: Json, contents: Contents, config: Json) -> Json:
        kinds = every(keys[_INTERVAL], keys["block_count"], LINEAR)
        if (regular := [kind == LINEAR for kind in kinds]) != keys.get("attention.recurrent_layers", regular):
            raise ValueError(f"its recurrent_layers are not those of its {_INTERVAL}, so builds of llama.cpp disagree")
        return {"linear_value_head_dim": keys["ssm.state_size"], "layer_types": kinds}


class _WithoutKeyHeads(Trait):
    """llama.cpp tells the layers without attention by their having no key heads."""

    def write(self, config: Any, keys: Json) -> Json:
        return {parts.KEY_HEADS: [keys[parts.KEY_HEADS] * (kind == FULL) for kind in config.layer_types]}

    def faults(self, keys: Json, given: Json) -> Iterator[str]:
        if not any(heads := by_layer(keys, parts.KEY_HEADS)) or all(heads):
            yield "it must have both layers with full attention and layers without"

    def _settings(self, keys: Json, otherwise: str) -> Json:
        heads = by_layer(keys, parts.KEY_HEADS)
        kinds = [FULL if count else otherwise for count in heads]
        return {"num_key_value_heads": only(filter(None, heads), parts.KEY_HEADS), "layer_types": kinds}


class ShortConv(_WithoutKeyHeads):
    def write(self, config: Any, keys: Json) -> Json:
        width = config.intermediate_size
        if self.graph.moe is None and config.block_auto_adjust_ff_dim:
            width = int(2 * width / 3)
            if (multiplier := config.block_ffn_dim_multiplier) is not None:
                width = config.block_multiple_of * math.ceil(int(multiplier * width) / config.block_multiple_of)
        return super().write(config, keys) | {_MLP_WIDTH: width}

    def faults(self, keys: Json, given: Json) -> Iterator[str]:
        yield from super().faults(keys, given)
        if keys["shortconv.l_cache"] < 2:
            yield "its convolution must span two tokens or more"

    def layer(self, layer: Layer) -> None:
        if not layer.keys[parts.KEY_HEADS]:
            width = layer.width
            shapes: Shapes = {"in_proj": (3 * width, width), "out_proj": (width, width)}
            shapes["conv"] = width, layer.keys["shortconv.l_cache"]
            layer.mixer = weights({f"shortconv.{name}": shape for name, shape in shapes.items()})

    def read(self, keys: Json, contents: Contents, config: Json) -> Json:
        if keys.get("attention.sliding_window"):
            raise ValueError("it has a sliding window, which transformers' LFM2 has not")
        return self._settings(keys, "conv") | {"block_auto_adjust_ff_dim": False}


class Mamba2(_WithoutKeyHeads):
    def faults(self, keys: Json, given: Json) -> Iterator[str]:
        yield from super().faults(keys, given)
        _, size, groups, heads, inner = _sizes(keys)
        if inner % heads or heads % groups or inner % size:
            yield f"its Mamba layers' width of {inner} does not fit {heads} heads, {groups} groups and states of {size}"

    def layer(self, layer: Layer) -> None:
        if layer.keys[parts.KEY_HEADS]:
            return
        (kernel, size, groups, heads, inner), width = _sizes(layer.keys), layer.width
        mixed = inner + 2 * groups * size
        shapes: Shapes = {"ssm_in": (mixed + inner + heads, width), "ssm_out": (width, inner)}
        layer.mixer = weights(shapes | {"ssm_conv1d": (mixed, kernel), "ssm_norm": (groups, inner // groups)})
        layer.mixer |= {"ssm_conv1d.bias": (mixed,), "ssm_dt.bias": (heads,), "ssm_a": (heads, 1), "ssm_d": (heads, 1)}

    def read(self, keys: Json, contents: Contents, config: Json) -> Json:
        return self._settings(keys, LINEAR)


class GraniteHybrid(Trait):
    """Granite 4, which may or may not have Mamba layers, experts and rotary embeddings."""

    def write(self, config: Any, keys: Json) -> Json:
        inner = {"ssm.inner_size": config.mamba_expand * config.hidden_size} if self._has_mamba else {}
        return inner | {_ROTATES: config.position_embedding_type == "rope"}

    @property
    def _has_mamba(self) -> bool:
        return "mamba2" in self.graph.traits

    def unhonoured(self, config: Any) -> Iterator[str]:
        if self._has_mamba and tuple(config.time_step_limit or ()) != (0, math.inf):
            yield f"it has no time_step_limit, and the model has {config.time_step_limit}"

    def faults(self, keys: Json, given: Json) -> Iterator[str]:
        if self._has_mamba and keys["ssm.inner_size"] != 2 * keys["embedding_length"]:
            yield "its Mamba layers must be twice as wide as the model (mamba_expand)"

    def read(self, keys: Json, contents: Contents, config: Json) -> Json:
        if keys.get("ssm.group_count", 1) > 1:
            raise ValueError("it normalizes each of the mamba_n_groups apart, and transformers all of them together")
        without_mamba = {} if self._has_mamba else {"layer_types": [FULL] * keys["block_count"], "mamba_n_heads": 1}
        position = "rope" if keys.get(_ROTATES, True) else "nope"
        return without_mamba | {"num_local_experts": keys["expert_count"], "position_embedding_type": position}


class NemotronH(Trait):
    """Each layer is just one of Mamba, attention and an MLP. MLPs have no gate, and attention rotates nothing."""

    def write(self, config: Any, keys: Json) -> Json:
        widths = {"mlp": config.intermediate_size, "moe": config.moe_intermediate_size}
        return {
            _MLP_WIDTH: [widths.get(kind, 0) for kind in config.layer_types],
            "ssm.inner_size": config.mamba_num_heads * config.mamba_head_dim,
            "attention.layer_norm_epsilon": keys[parts.EPSILON],
            _ROTATES: False,
        }

    def unhonoured(self, config: Any) -> Iterator[str]:
        if config.time_step_min > _USUAL_LEAST_STEP:
            yield f"it has no time_step_min, and the model has {config.time_step_min:g}"

    def warnings(self, config: Any) -> Iterator[str]:
        if config.time_step_min > _NO_LEAST_STEP:
            yield (
                f"transformers raises Mamba's time steps to time_step_min, {config.time_step_min:g}, and llama.cpp "
                "does not, in any GGUF of Nemotron-H. The scores include that."
            )

    def settle(self, keys: Json) -> Json:
        return {parts.EPSILON: keys[parts.EPSILON] or keys["attention.layer_norm_epsilon"]}

    def faults(self, keys: Json, given: Json) -> Iterator[str]:
        if all(map(any, zip(by_layer(keys, parts.KEY_HEADS), by_layer(keys, _MLP_WIDTH), strict=True))):
            yield "it must have a Mamba layer"

    def layer(self, layer: Layer) -> None:
        keys = layer.keys
        if layer.is_mtp:
            layer.other["post_attention_norm.weight"] = (layer.width,)
            layer.optional.discard("nextn.shared_head_norm.weight")
        elif keys[_MLP_WIDTH]:
            layer.mixer = {}
        else:
            layer.mlp = {}
        if layer.mlp and (latent := keys.get("moe_latent_size")):
            routed = layers.mlp("_exps", keys[parts.EXPERT_WIDTH], latent)
            layer.mlp |= {name: (keys["expert_count"], *shape) for name, shape in routed.items()}
            layer.mlp |= weights({"ffn_latent_down": (latent, layer.width), "ffn_latent_up": (layer.width, latent)})
        is_gate = ("ffn_gate.", "ffn_gate_exps.", "ffn_gate_shexp.")
        layer.mlp = {name: shape for name, shape in layer.mlp.items() if not name.startswith(is_gate)}

    def rotation(self, keys: Json, contents: Contents) -> Json:
        return {}

    def read(self, keys: Json, contents: Contents, config: Json) -> Json:
        widths, mlp = by_layer(keys, _MLP_WIDTH), "moe" if keys["expert_count"] else "mlp"
        kinds = [mlp if width else kind for width, kind in zip(widths, config["layer_types"], strict=True)]
        return {
            "layers_block_type": kinds,
            "layer_types": kinds,
            "intermediate_size": only(filter(None, widths), _MLP_WIDTH) or 0,
            "mamba_head_dim": keys["ssm.inner_size"] // keys["ssm.time_step_rank"],
            "time_step_min": _NO_LEAST_STEP,
        }
