"""Turns what a rule asks for into the type that one matrix gets."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from calibrators.formats import SCHEMES
from calibrators.formats.ggml import FORMATS, Ggml
from calibrators.registry import Chain
from calibrators.solvers.max import Max
from calibrators.solvers.mse import Mse
from quantize.config.recipe import Recipe
from quantize.errors import QuantizeError, some
from quantize.formats.gguf import blocks
from quantize.formats.gguf.families import EMBEDDINGS, HEAD
from quantize.formats.gguf.mixes import Mixer, fitting_type, mix_of
from quantize.formats.gguf.transforms import Transforms, halves
from quantize.module_names import condense
from quantize.planning.plan import Choice, Draft
from quantize.source.matrices import Matrix
from quantize.source.weights import Weights

_SEVENTY_B_LAYERS = 80
OTHER_TYPE = "Give them a rule with another type, such as iq4_nl."
# The tensors that llama.cpp multiplies by NVFP4's tensor scale, in the graphs that take one.
_SCALED = re.compile(r"blk\.\d+\.(attn_(q|k|v|output)|ffn_(gate|up|down))\.weight")


def mixer_of(transforms: Transforms, source: Weights) -> Mixer:
    family, config = transforms.family, transforms.config
    names = filter(None, {family.to_gguf(f"{name}.weight") for name in source.matrices})
    layers, group = config.num_hidden_layers, config.num_attention_heads // config.num_key_value_heads
    experts = len({matrix.expert.index for matrix in next(iter(source.expert_blocks.values()), ()) if matrix.expert})
    is_70b = family.graph.has_70b_mix and layers == _SEVENTY_B_LAYERS and group > 1
    return Mixer(frozenset(piece for name in names for piece in family.pieces(name)), layers, group, experts, is_70b)


def choice_for(
    transforms: Transforms, mixer: Mixer, source: Weights, recipe: Recipe, matrix: Matrix, asked: Choice
) -> Choice | str:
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
    kind, heads = _type(transforms, mixer, source, recipe, matrix, asked, name), transforms.heads(name)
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


def _type(
    transforms: Transforms, mixer: Mixer, source: Weights, recipe: Recipe, matrix: Matrix, asked: Choice, name: str
) -> str:
    """Apply the source's own MXFP4, the rule's mix, and llama.cpp's fallback for widths that its blocks do not fit."""
    kind, width, rule = asked.scheme.name, matrix.shape[1], recipe.rules.get(asked.rule)
    encoded, mix = source.encoded(matrix), rule and mix_of(rule)
    is_tied = name == EMBEDDINGS and _has_no_head(source) and not transforms.family.graph.needs_head
    is_no_smaller = kind in FORMATS and kind != "f16" and SCHEMES[fitting_type(kind, width)].bits >= 4
    if recipe.keep_codes and encoded and encoded.origin.upper() == "MXFP4" and (is_no_smaller or mix):
        kind = "mxfp4"
    elif mix:
        is_head, (name, *_) = is_tied or name == HEAD, transforms.family.pieces(name)  # pieces get the first's type
        is_narrow = is_head and width % asked.scheme.block
        kind = "q8_0" if is_narrow else mixer.kind(mix, asked.chain.needs_data, name, is_head)
    if kind == "nvfp4" and is_tied:  # llama.cpp stops at a tied table in it
        kind = "q8_0"
    return fitting_type(kind, width) if kind in FORMATS else kind


def type_warnings(draft: Draft) -> Iterator[str]:
    """Say which matrices are larger than their rule asks, and what needs a new llama.cpp."""
    matrices, choices, rules = draft.source.matrices, draft.choices, draft.recipe.rules
    sizes = {name: math.prod(matrices[name].shape) for name in choices}
    asked = {name: SCHEMES[rules[choice.rule].scheme] for name, choice in choices.items()}
    kept = {name for name, choice in choices.items() if choice.scheme.name == "mxfp4" != asked[name].name}
    if larger := sorted(n for n in kept if SCHEMES[fitting_type(asked[n].name, matrices[n].shape[1])].bits < 4):
        yield (
            f"{sum(sizes[name] for name in larger) / sum(sizes.values()):.0%} of the quantized weights stay in the "
            "source's MXFP4, at 4.25 bits, so the file is larger than its mix's name says. To round them again, set "
            f"recipe.keep_codes=false: {some(condense(larger))}"
        )
    if narrow := [name for name in choices if name not in kept and matrices[name].shape[1] % asked[name].block]:
        total, kinds = sum(sizes.values()), Counter[str]()
        for name in narrow:
            kinds[choices[name].scheme.name] += sizes[name]
        bits = 8 * sum(choice.scheme.weights.nbytes(matrices[name].shape) for name, choice in choices.items()) / total
        shares = ", ".join(f"{count / total:.0%} in {kind}" for kind, count in kinds.most_common())
        yield (
            f"The quantized matrices take {bits:.2f} bits a weight, since some have a width that their type's blocks "
            f"do not divide. Those are in llama.cpp's fallback types ({shares}, of all weights): "
            f"{some(condense(narrow))}"
        )
    if any(choice.scheme.name == "q2_0" for choice in choices.values()):
        yield "q2_0 is a new type. llama.cpp's build 9222 does not load it, nor do programs that are built on that."


def _has_no_head(source: Weights) -> bool:
    heads = (m for m in reversed(source.matrices.values()) if m.role == "lm_head" and m.part == "text")
    return next((head.tied for head in heads), True)
