"""Turns what a rule asks for into the type that one matrix gets in the file."""

import re
from dataclasses import replace

from calibrators.formats import SCHEMES
from calibrators.formats.ggml import FORMATS, Ggml
from calibrators.registry import Chain
from calibrators.solvers.max import Max
from calibrators.solvers.mse import Mse
from quantize.config.recipe import Recipe
from quantize.errors import QuantizeError
from quantize.formats.gguf import blocks
from quantize.formats.gguf.mixes import Mix, fitted
from quantize.formats.gguf.transforms import Transforms, halves
from quantize.planning.plan import Choice
from quantize.source.matrices import Matrix
from quantize.source.weights import Weights

OTHER_TYPE = "Give them a rule with another type, such as iq4_nl."
# The tensors that llama.cpp multiplies by NVFP4's tensor scale, in the graphs that take one.
_SCALED = re.compile(r"blk\.\d+\.(attn_(q|k|v|output)|ffn_(gate|up|down))\.weight")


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
    is_no_smaller = kind in FORMATS and kind != "f16" and SCHEMES[fitted(kind, width)].bits >= 4
    if recipe.keep_codes and encoded and encoded.origin.upper() == "MXFP4" and (is_no_smaller or is_mix):
        kind = "mxfp4"
    elif is_mix:
        experts = len(next(iter(source.expert_blocks.values()), ())) // 3
        mix = Mix(kind, asked.chain.needs_data, transforms.family.architecture, transforms.config, experts)
        kind = mix.kind(name, width, is_tied or matrix.role == "lm_head")
    if kind == "nvfp4" and is_tied:  # llama.cpp stops at a tied table in it
        kind = "q8_0"
    return fitted(kind, width) if kind in FORMATS else kind


def _has_no_head(source: Weights) -> bool:
    return next((matrix.tied for matrix in reversed(source.matrices.values()) if matrix.role == "lm_head"), True)
