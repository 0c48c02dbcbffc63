"""Gemma 4: two sizes of head, layers that share a cache, embeddings for each layer, and experts beside an MLP."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from quantize.families import parts
from quantize.formats.gguf import layers, rotary
from quantize.formats.gguf.families import LOOKUP_TABLE
from quantize.formats.gguf.layers import Layer, Shapes, weights
from quantize.formats.gguf.traits.base import FULL, SLIDING, Contents, Trait, by_layer, only
from quantize.jsonfile import Json

_PATTERN, _SHARING = "attention.sliding_window_pattern", "attention.shared_kv_layers"
_PER_LAYER, _MLP_WIDTH = "embedding_length_per_layer_input", "feed_forward_length"
_HEAD_KEYS = ("attention.key_length", "attention.value_length", "rope.dimension_count")
_EXPERT_KEYS = {
    "expert_count": "num_experts",
    "expert_used_count": "top_k_experts",
    parts.EXPERT_WIDTH: "moe_intermediate_size",
}
_STILL = 1e30  # the divisor of a frequency that is not to rotate


def _of_layers(config: Any, name: str) -> list[int]:
    overrides = getattr(config, "by_layer", None) or [{}] * config.num_hidden_layers
    return [layer.get(name, getattr(config, name)) for layer in overrides]


class Gemma4(Trait):
    """The last layer always has full attention, so the keys without `_swa` are its."""

    def write(self, config: Any, keys: Json) -> Json:
        is_sliding = [kind == SLIDING for kind in config.layer_types]
        sizes, key_heads = _of_layers(config, "head_dim"), _of_layers(config, "num_key_value_heads")
        local_size = sizes[is_sliding.index(True)] if any(is_sliding) else config.head_dim
        own, inner = config.num_hidden_layers - config.num_kv_shared_layers, config.intermediate_size
        widths = [inner * (1 + (layer >= own)) for layer in range(config.num_hidden_layers)]
        has_experts = getattr(config, "enable_moe_block", False)
        return {
            **dict.fromkeys(_HEAD_KEYS, sizes[-1]),
            **{f"{key}_swa": local_size for key in _HEAD_KEYS},
            **({key: getattr(config, name) for key, name in _EXPERT_KEYS.items()} if has_experts else {}),
            parts.KEY_HEADS: key_heads if len(set(key_heads)) > 1 else key_heads[0],
            _MLP_WIDTH: widths if config.use_double_wide_mlp else inner,
            _PATTERN: is_sliding,
            _PER_LAYER: getattr(config, "hidden_size_per_layer_input", None) or 0,
            "rope.freq_base_swa": float(config.rope_parameters[SLIDING]["rope_theta"]),
            "final_logit_softcapping": float(config.final_logit_softcapping or 0),
        }

    def rotary_tensors(self, config: Any) -> dict[str, Tensor]:
        rope, size = config.rope_parameters[FULL], _of_layers(config, "head_dim")[-1]
        divisors = torch.full((size // 2,), _STILL)
        divisors[: int(rope.get("partial_rotary_factor", 1) * size // 2)] = rope.get("factor") or 1
        return {rotary.FACTORS: divisors}

    def unhonoured(self, config: Any) -> Iterator[str]:
        for layer_type, wanted in ((FULL, "proportional"), (SLIDING, "default")):
            if (kind := config.rope_parameters[layer_type]["rope_type"]) != wanted:
                yield f"it takes the rope_type of rope_parameters.{layer_type} to be {wanted}, and the model has {kind}"

    def compared(self, config: Any) -> Json:
        by_name = {f"the layers' {name}": _of_layers(config, name) for name in self.graph.settings_by_layer}
        # With "vision", only the tokens of an image see each other, which llama.cpp does for any Gemma 4.
        return by_name | {"use_bidirectional_attention": config.use_bidirectional_attention == "all"}

    def settle(self, keys: Json) -> Json:
        return {"rope.dimension_count_swa": keys.get("rope.dimension_count_swa", keys["attention.key_length_swa"])}

    def faults(self, keys: Json, given: Json) -> Iterator[str]:
        if not isinstance(is_sliding := keys[_PATTERN], list):
            yield f"its {_PATTERN} must have a value for each layer"
        elif (own := keys["block_count"] - keys[_SHARING]) < 2:
            yield "it must have two layers or more with a cache of their own (num_kv_shared_layers)"
        elif any(bool(is_sliding[own - (2 if is_local else 1)]) != bool(is_local) for is_local in is_sliding[own:]):
            yield (
                "the layers that share a cache (num_kv_shared_layers) must follow one with a sliding window "
                "and one with full attention"
            )

    def ends(self, keys: Json, required: Shapes, optional: Shapes, found: Shapes) -> None:
        required[rotary.FACTORS] = (keys["attention.key_length"] // 2,)
        if size := keys[_PER_LAYER]:
            required[LOOKUP_TABLE] = keys["vocab_size"], (of_all := size * keys["block_count"])
            required |= weights({"per_layer_model_proj": (of_all, keys["embedding_length"])})
            required |= weights({"per_layer_proj_norm": (size,)})

    def layer_keys(self, keys: Json, index: int) -> Json:
        return {key: keys[f"{key}_swa"] for key in _HEAD_KEYS} if keys[_PATTERN] else {}

    def layer(self, layer: Layer) -> None:
        keys, width = layer.keys, layer.width
        layer.other["layer_output_scale.weight"] = (1,)
        if layer.index >= keys["block_count"] - keys[_SHARING]:
            layer.optional.update(("attn_k.weight", "attn_k_norm.weight"))
        if count := keys["expert_count"]:
            norms = dict.fromkeys(("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"), (width,))
            layer.mlp |= layers.dense(self.graph, keys) | weights({**norms})
            layer.mlp |= {"ffn_gate_inp.scale": (width,), "ffn_down_exps.scale": (count,)}
        if size := keys[_PER_LAYER]:
            layer.other |= weights({"inp_gate": (size, width), "proj": (width, size), "post_norm": (width,)})

    def rotation(self, keys: Json, contents: Contents) -> Json:
        if rotary.read(keys, None, self.graph)["rope_type"] != "default":
            raise ValueError("it scales its rotary embeddings, which is not read for Gemma 4")
        turning = (divisors := contents.rotary[rotary.FACTORS])[divisors < _STILL / 2]
        if not torch.equal(turning, divisors[: len(turning)]):
            raise ValueError(f"its {rotary.FACTORS} are not those of proportional rotary embeddings")
        share = min((len(turning) + 1e-9) / len(divisors), 1.0)  # transformers rounds down
        full = {"rope_type": "proportional", "rope_theta": keys["rope.freq_base"], "partial_rotary_factor": share}
        if (factor := only(turning.tolist(), rotary.FACTORS) or 1) != 1:
            full["factor"] = factor
        return {FULL: full, SLIDING: {"rope_type": "default", "rope_theta": keys["rope.freq_base_swa"]}}

    def read(self, keys: Json, contents: Contents, config: Json) -> Json:
        is_sliding, own = keys[_PATTERN], keys["block_count"] - keys[_SHARING]
        heads, widths = by_layer(keys, parts.KEY_HEADS), by_layer(keys, _MLP_WIDTH)
        inner, shared_inner = only(widths[:own], _MLP_WIDTH), only(widths[own:], _MLP_WIDTH)
        if is_sliding[-1] or shared_inner not in (None, inner, 2 * inner):
            raise ValueError("its last layer has a sliding window, or its MLPs have widths that Gemma 4 cannot have")
        full = [layer for layer, is_local in enumerate(is_sliding) if not is_local]
        local_heads = only((count for layer, count in enumerate(heads) if layer not in full), parts.KEY_HEADS)
        overrides = {"head_dim": keys["attention.key_length"]}
        overrides["num_key_value_heads"] = only((heads[layer] for layer in full), parts.KEY_HEADS)
        has_experts = bool(keys["expert_count"])
        return ({name: keys[key] for key, name in _EXPERT_KEYS.items()} if has_experts else {}) | {
            "enable_moe_block": has_experts,
            "layer_types": [SLIDING if is_local else FULL for is_local in is_sliding],
            "head_dim": keys["attention.key_length_swa"],
            "num_key_value_heads": local_heads or heads[-1],
            "per_layer_config": {str(layer): overrides for layer in full},
            "attention_k_eq_v": f"blk.{full[0]}.attn_v.weight" not in contents.shapes,
            "intermediate_size": inner,
            "use_double_wide_mlp": shared_inner == 2 * inner,
            "hidden_size_per_layer_input": keys[_PER_LAYER],
            "vocab_size_per_layer_input": config["vocab_size"],
        }
