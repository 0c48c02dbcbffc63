"""Turns what a rule asks for into the type that one matrix gets, with the mixes of llama.cpp's quantizer."""

import re
from dataclasses import dataclass, replace
from typing import Any

from calibrators.formats import SCHEMES
from calibrators.formats.ggml import FORMATS, Ggml
from calibrators.registry import Chain
from calibrators.solvers.max import Max
from calibrators.solvers.mse import Mse
from quantize.config.recipe import Recipe
from quantize.errors import QuantizeError
from quantize.formats.gguf import blocks
from quantize.formats.gguf.families import GRAPHS
from quantize.formats.gguf.transforms import Transforms, halves
from quantize.planning.plan import Choice
from quantize.source.matrices import Matrix
from quantize.source.weights import Weights

# The type that stands in where a block of 256 does not divide the width.
_FALLBACKS = {"q2_k": "q4_0", "q3_k": "q4_0", "iq4_xs": "iq4_nl", "q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0"}
# By a rule's scheme: llama.cpp's name for its mix.
MIXES = {name: name.upper() for name in ("q8_0", "q6_k", "q5_0", "q5_1", "q4_0", "iq4_nl", "iq4_xs")}
MIXES |= {name: f"{name.upper()}_M" for name in ("q3_k", "q4_k", "q5_k")}
_SEVENTY_B_LAYERS = 80
OTHER_TYPE = "Give them a rule with another type, such as iq4_nl."
# The tensors that llama.cpp multiplies by NVFP4's tensor scale, in the graphs that take one.
_SCALED = re.compile(r"blk\.\d+\.(attn_(q|k|v|output)|ffn_(gate|up|down))\.weight")


def _fitting_type(kind: str, width: int) -> str:
    """Return the type that llama.cpp takes in place of `kind` for rows of this width."""
    if kind in _FALLBACKS and width % 256:
        kind = _FALLBACKS[kind]
    return "f16" if width % 32 else kind


@dataclass(frozen=True)
class Mix:
    """The type that llama.cpp's quantizer gives each tensor, in the mix that is named after the type `base`."""

    base: str
    has_data: bool  # llama.cpp's mixes differ a little with an importance matrix
    architecture: str
    config: Any  # transformers' settings
    experts: int

    def kind(self, tensor: str, width: int, is_head: bool) -> str:
        if is_head:
            return "q8_0" if self.base == "q8_0" or width % 256 else "q6_k"
        if not tensor.startswith("blk."):
            return self.base
        _, layer, module, _ = tensor.split(".")
        if module in ("attn_v", "attn_qkv"):
            return self._values(int(layer))
        if module.startswith("ffn_down"):
            return self._down(int(layer))
        if module == "attn_k" and self.experts == 8:
            return "q8_0"
        if module == "attn_output" and self.experts == 8:
            return "q5_k" if self.base in ("q3_k", "q4_k", "iq4_nl", "iq4_xs") else self.base
        return "q4_k" if (module, self.base) == ("attn_output", "q3_k") else self.base

    def _values(self, layer: int) -> str:
        kind, group = self.base, self.config.num_attention_heads // self.config.num_key_value_heads
        if self.base == "q3_k":
            kind = "q5_k" if layer < 2 else "q4_k"
        elif self.base.startswith("iq4") and group >= 4:
            kind = "q5_k"
        elif self.base in ("q4_k", "q5_k") and self._is_favoured(layer):
            kind = "q6_k"
        is_70b = GRAPHS[self.architecture].has_70b_mix and self.config.num_hidden_layers == _SEVENTY_B_LAYERS
        if is_70b and group > 1 and kind in ("q3_k", "q4_k"):
            kind = "q5_k"
        return "q8_0" if self.experts == 8 else kind

    def _down(self, layer: int) -> str:
        layers = self.config.num_hidden_layers
        if self.base == "q3_k":
            return "q5_k" if layer < layers // 16 else "q4_k"
        if self.base in ("q4_k", "q5_k"):
            return "q6_k" if self._is_favoured(layer) else self.base
        early = {"q4_0": "q4_1", "q5_0": "q5_1"} if self.has_data else {"iq4_nl": "q5_k", "iq4_xs": "q5_k"}
        return early.get(self.base, self.base) if layer < layers // 8 else self.base

    def _is_favoured(self, layer: int) -> bool:
        layers = self.config.num_hidden_layers
        return layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2


def choice_for(transforms: Transforms, source: Weights, recipe: Recipe, matrix: Matrix, asked: Choice) -> Choice | str:
    """Return how the matrix is stored, or the reason why it is not quantized."""
    family = transforms.family
    name = family.to_gguf(f"{matrix.name}.weight")
    if name is None or len(matrix.shape) != 2:
        return asked
    if matrix.tied and not family.graph.needs_head:
        return "it is tied to the embedding table and is stored with it"
    if matrix.role == "router":
        return "llama.cpp runs it in float32"
    if halves(name):
        return "llama.cpp stores it as two, one transposed"
    kind, heads = _type(transforms, source, recipe, matrix, asked, name), transforms.heads(name)
    scheme = blocks.scheme_of(kind, family.graph.takes_tensor_scales and bool(_SCALED.fullmatch(name)), heads)
    assert scheme
    if matrix.shape[1] % blocks.block_width(scheme) or (heads and not isinstance(scheme.weights, Ggml)):
        raise QuantizeError(
            f"{matrix.name} cannot be stored as GGUF's {kind}, whose blocks do not fit its columns. {OTHER_TYPE}"
        )
    chain = asked.chain
    if kind != asked.scheme.name and scheme.bits >= 8 and not isinstance(chain.last, Max):
        chain = Chain(chain.methods, Max() if kind == "f16" else Mse())  # at this width a fit would gain nothing
    return replace(asked, scheme=scheme, chain=chain)


def _type(transforms: Transforms, source: Weights, recipe: Recipe, matrix: Matrix, asked: Choice, name: str) -> str:
    """Apply the source's own MXFP4, the rule's mix, and llama.cpp's fallback for widths that its blocks do not fit."""
    kind, width, rule = asked.scheme.name, matrix.shape[1], recipe.rules.get(asked.rule)
    encoded, is_mix = source.encoded(matrix), bool(rule and rule.mix)
    is_tied = matrix.role == "embedding" and _has_no_head(source) and not transforms.family.graph.needs_head
    is_no_smaller = kind in FORMATS and kind != "f16" and SCHEMES[_fitting_type(kind, width)].bits >= 4
    if recipe.keep_codes and encoded and encoded.origin.upper() == "MXFP4" and (is_no_smaller or is_mix):
        kind = "mxfp4"
    elif is_mix:
        experts = len(next(iter(source.expert_blocks.values()), ())) // 3
        mix = Mix(kind, asked.chain.needs_data, transforms.family.architecture, transforms.config, experts)
        kind = mix.kind(name, width, is_tied or matrix.role == "lm_head")
    if kind == "nvfp4" and is_tied:  # llama.cpp stops at a tied table in it
        kind = "q8_0"
    return _fitting_type(kind, width) if kind in FORMATS else kind


def _has_no_head(source: Weights) -> bool:
    return next((matrix.tied for matrix in reversed(source.matrices.values()) if matrix.role == "lm_head"), True)
