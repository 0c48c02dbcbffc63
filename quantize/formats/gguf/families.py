"""Translates between a family's tensor names on the hub and in llama.cpp."""

import re
from dataclasses import dataclass
from functools import cached_property

from quantize import families
from quantize.families.family import LlamaCpp
from quantize.formats.gguf.projector.towers import BY_MODEL_TYPE
from quantize.jsonfile import Json
from quantize.source.matrices import family, text_config

EMBEDDINGS, HEAD, RANKING_HEAD = "token_embd.weight", "output.weight", "cls.output.weight"
_SIDES = ("gate", "up", "down")
_ENDS = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output", "score": "cls.output"}
_LAYER = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{side}_proj": f"attn_{side}" for side in "qkv"},
    **{f"self_attn.{side}_norm": f"attn_{side}_norm" for side in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{side}_proj": f"ffn_{side}" for side in _SIDES},
}
_WRAPPERS = re.compile(r"^(model\.(?:language|text)_model\.|language_model\.model\.)|^language_model\.(?=lm_head)")
_IN_LAYER, _IN_BLOCK = re.compile(r"model\.layers\.(\d+)\.(.+)"), re.compile(r"blk\.(\d{1,4})\.(.+)")


@dataclass(frozen=True)
class GgufFamily:
    """A family that llama.cpp is known to run as transformers does."""

    model_type: str  # the decoder's
    graph: LlamaCpp
    expert_names: tuple[str, str, str]  # on the hub

    @property
    def architecture(self) -> str:
        return self.graph.architecture

    @cached_property
    def _gguf_names(self) -> dict[str, str]:
        router = {f"{self.graph.moe}.{self.graph.router}": "ffn_gate_inp"} if self.graph.moe else {}
        return {**_LAYER, **self.graph.names, **router}

    def to_gguf(self, tensor: str) -> str | None:
        """Return llama.cpp's name for a tensor, if it has one. An expert's matrix gets the name of its stack."""
        tensor = _WRAPPERS.sub(lambda match: "model." if match[1] else "", tensor)
        if not (match := _IN_LAYER.fullmatch(tensor)):
            return _renamed(tensor, _ENDS)
        expert = re.fullmatch(rf"{self.graph.moe}\.experts\.\d+\.(\w+)\.weight", match[2])
        if expert and expert[1] in self.expert_names:
            return f"blk.{match[1]}.ffn_{_SIDES[self.expert_names.index(expert[1])]}_exps.weight"
        name = _renamed(match[2], self._gguf_names)
        return name and f"blk.{match[1]}.{name}"

    def to_hub(self, tensor: str) -> str | None:
        """Return the hub's name for a tensor, if it has one. That of a stack has `{}` for the expert's number."""
        if not (match := _IN_BLOCK.fullmatch(tensor)):
            return _renamed(tensor, _inverse(_ENDS))
        if self.graph.moe and (stack := re.fullmatch(r"ffn_(gate|up|down)_exps\.weight", match[2])):
            leaf = self.expert_names[_SIDES.index(stack[1])]
            return f"model.layers.{match[1]}.{self.graph.moe}.experts.{{}}.{leaf}.weight"
        name = _renamed(match[2], _inverse(self._gguf_names))
        return name and f"model.layers.{match[1]}.{name}"


def _inverse(names: dict[str, str]) -> dict[str, str]:
    return {new: old for old, new in names.items()}


def _renamed(tensor: str, names: dict[str, str]) -> str | None:
    module, _, leaf = tensor.rpartition(".")
    return names.get(tensor) or (f"{names[module]}.{leaf}" if module in names and leaf in ("weight", "bias") else None)


FAMILIES = {
    name: GgufFamily(record.model_type, record.llama_cpp, record.expert_names)
    for name, record in families.FAMILIES.items()
    if record.llama_cpp
}
GRAPHS = {known.architecture: known.graph for known in FAMILIES.values()}


def family_of(config: Json) -> GgufFamily | None:
    """Return the family of the model, or of its decoder if a known vision tower is all that it has beside that."""
    decoder = FAMILIES.get(family(text_config(config))) if family(config) in BY_MODEL_TYPE else None
    return decoder or FAMILIES.get(family(config))


def family_in(architecture: object, has_experts: bool) -> GgufFamily | None:
    """Return the first family that has this architecture, with experts or without."""
    alike = (known for known in FAMILIES.values() if known.architecture == architecture)
    return next((known for known in alike if bool(known.graph.moe) == has_experts), None)


def is_stack(tensor: str) -> bool:
    return tensor.endswith("_exps.weight")
