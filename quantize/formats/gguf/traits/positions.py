"""Ways of telling positions apart that go beyond one rotation of every head."""

import math
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from quantize.engine.model.architecture import head_size
from quantize.families.family import LlamaCpp
from quantize.formats.gguf import layers, rotary
from quantize.formats.gguf.layers import Layer, Shapes
from quantize.formats.gguf.traits.base import Contents, Trait
from quantize.jsonfile import Json

_SECTIONS, _TEMPERATURE = "rope.dimension_sections", "attention.temperature_scale"
_ORIGINAL = "original_max_position_embeddings"
_MAVERICK_EXPERTS = 128


def _rotation(config: Any, graph: LlamaCpp) -> rotary.Rotary:
    return rotary.Rotary(config.rope_parameters, head_size(config), config.max_position_embeddings, graph)


class RopeSections(Trait):
    """Pairs of dimensions are dealt to three axes of position, on all of which a text has the same."""

    usual: ClassVar = 11, 11, 10

    def write(self, config: Any, keys: Json) -> Json:
        """Write sections that leave no dimension out. For a text any such do."""
        sections, pairs = self._given(config), keys["rope.dimension_count"] // 2
        is_whole = len(sections) == 4 and not rotary.unturned_pairs(sections, 2 * pairs)
        return {_SECTIONS: sections if is_whole else [(pairs + 2) // 3, (pairs + 1) // 3, pairs // 3, 0]}

    def _given(self, config: Any) -> list[int]:
        return [*config.rope_parameters.get("mrope_section", self.usual), 0][:4]

    def warnings(self, config: Any) -> Iterator[str]:
        rotation = _rotation(config, self.graph)
        if rotary.loses_rotation([*self._given(config), 0, 0], rotation.dimensions, rotation.parameters["rope_theta"]):
            yield (
                "The file has even sections in place of mrope_section, with which llama.cpp would leave some "
                "dimensions unrotated. That is exact for text, and not for images."
            )

    def read(self, keys: Json, contents: Contents, config: Json) -> Json:
        sections = {"mrope_section": keys[_SECTIONS][:3], "mrope_interleaved": True}
        return {} if self.graph.reads_as else {"rope_parameters": config["rope_parameters"] | sections}


class RopeRuns(Trait):
    """GLM-4.5V gives each of the three axes one run of pairs."""

    def write(self, config: Any, keys: Json) -> Json:
        return {_SECTIONS: [*self._runs(config), 0]}

    def _runs(self, config: Any) -> list[int]:
        return list(config.rope_parameters.get("mrope_section", (8, 12, 12)))

    def unhonoured(self, config: Any) -> Iterator[str]:
        """transformers cannot run a model whose runs are too long or too short, and llama.cpp cuts or repeats them."""
        if sum(runs := self._runs(config)) != (pairs := _rotation(config, self.graph).dimensions // 2):
            yield f"it rotates {pairs} pairs of dimensions, and the model's mrope_section of {runs} has {sum(runs)}"


class Qwen3Vl(RopeSections):
    """Its first layers are also given features from within the vision tower."""

    usual: ClassVar = 24, 20, 20

    def write_outer(self, whole_config: Json) -> Json:
        tapped = (whole_config.get("vision_config") or {}).get("deepstack_visual_indexes", (8, 16, 24))
        return {"n_deepstack_layers": len(tapped)}


class QueryTemperature(Trait):
    """Ministral 3 scales its queries up with each multiple of the context that it was first trained on."""

    def write(self, config: Any, keys: Json) -> Json:
        rope = config.rope_parameters
        return {_TEMPERATURE: float(rope["llama_4_scaling_beta"]), rotary.ORIGINAL: int(rope[_ORIGINAL])}

    def read(self, keys: Json, contents: Contents, config: Json) -> Json:
        original = {_ORIGINAL: keys.get(rotary.ORIGINAL) or keys["context_length"]}
        rope = original | config["rope_parameters"] | {"llama_4_scaling_beta": keys.get(_TEMPERATURE, 0.0)}
        return {"rope_parameters": rope}


class LongRope(Trait):
    """Phi has two sets of frequencies: one for the context that it was first trained on, and one for longer ones."""

    def write(self, config: Any, keys: Json) -> Json:
        if not (factors := self.compared(config)):
            return {}
        return {rotary.ORIGINAL: factors[_ORIGINAL], rotary.ATTENTION: factors["attention_factor"]}

    def rotary_tensors(self, config: Any) -> dict[str, Tensor]:
        rope = config.rope_parameters
        names = rotary.LONG_ROPE_FACTORS if rope["rope_type"] == "longrope" else {}
        return {name: torch.tensor(rope[setting], dtype=torch.float32) for name, setting in names.items()}

    def compared(self, config: Any) -> Json:
        if (rope := config.rope_parameters)["rope_type"] != "longrope":
            return {}
        factor = rope.get("factor") or config.max_position_embeddings / rope[_ORIGINAL]
        usual = math.sqrt(1 + math.log(factor, rope[_ORIGINAL])) if factor > 1 else 1.0
        return {_ORIGINAL: int(rope[_ORIGINAL]), "attention_factor": float(rope.get("attention_factor") or usual)}

    def warnings(self, config: Any) -> Iterator[str]:
        if original := self.compared(config).get(_ORIGINAL):
            yield (
                f"llama.cpp uses LongRoPE's long factors whenever it is given a context of over {original:,} tokens, "
                f"and transformers only once a text is that long. For short texts, run it with -c {original}."
            )

    def ends(self, keys: Json, required: Shapes, optional: Shapes, found: Shapes) -> None:
        optional |= dict.fromkeys(rotary.LONG_ROPE_FACTORS, (keys["rope.dimension_count"] // 2,))

    def rotation(self, keys: Json, contents: Contents) -> Json | None:
        if not contents.rotary:
            return None
        factors = {setting: contents.rotary[name].tolist() for name, setting in rotary.LONG_ROPE_FACTORS.items()}
        original = keys.get(rotary.ORIGINAL) or keys["context_length"]
        sizes = {_ORIGINAL: original, "factor": keys["context_length"] / original}
        scaling = {"rope_type": "longrope", "attention_factor": keys.get(rotary.ATTENTION, 1.0)}
        return {"rope_theta": keys["rope.freq_base"]} | scaling | sizes | factors

    def read(self, keys: Json, contents: Contents, config: Json) -> Json:
        return {_ORIGINAL: keys.get(rotary.ORIGINAL) or keys["context_length"]}


class Llama4(Trait):
    """Every fourth layer has no rotation, and scales its queries by their position. The others attend in chunks."""

    def compared(self, config: Any) -> Json:
        return {"attn_temperature_tuning": bool(config.attn_temperature_tuning)}

    def layer(self, layer: Layer) -> None:
        if not (step := layer.keys["interleave_moe_layer_step"]) or (layer.index + 1) % step:
            layer.mlp = layers.dense(self.graph, layer.keys)

    def read(self, keys: Json, contents: Contents, config: Json) -> Json:
        if keys.get("attention.sliding_window") == 0:
            raise ValueError("it is a Llama 4 that does not attend in chunks")
        return {"use_qk_norm": keys["expert_count"] != _MAVERICK_EXPERTS}
