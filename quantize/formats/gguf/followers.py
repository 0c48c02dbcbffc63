"""Matrices that a recipe's roles do not select, and that a GGUF file quantizes all the same.

Each follows the rule for some role of the text decoder, unless a rule names it.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from calibrators.formats import SCHEMES
from calibrators.registry import Chain
from calibrators.solvers.max import Max
from calibrators.solvers.mse import Mse
from quantize.config.recipe import Recipe, Role
from quantize.formats.gguf import drafter
from quantize.formats.gguf.families import GgufFamily, module_of
from quantize.formats.gguf.joining import SIDE_BY_SIDE
from quantize.planning.plan import Choice, Draft
from quantize.source.matrices import Matrix
from quantize.source.weights import Weights

_LIKE_AN_MLP = re.compile(r"hc_(attn|ffn)_(down|up|inject)|ple_(key|value)")  # of Qwen4
_LEAST_WITHOUT_DATA = SCHEMES["iq4_xs"]  # smaller types need a fit


def roles(family: GgufFamily, source: Weights) -> dict[str, Role]:
    """Return the role that each such matrix follows."""
    found: dict[str, Role] = {}
    for matrix in (matrix for matrix in source.matrices.values() if matrix.part == "mtp" or not matrix.role):
        if len(matrix.shape) != 2 or not (name := family.to_gguf(f"{matrix.name}.weight")):
            continue
        if matrix.is_lookup_table:
            found[matrix.name] = "embedding"
        elif role := matrix.role or ("mlp" if _LIKE_AN_MLP.fullmatch(module_of(name)) else None):
            found[matrix.name] = role
    return found


def fitted(
    family: GgufFamily, recipe: Recipe, matrix: Matrix, asked: Choice, fit: Callable[[Choice], Choice | str]
) -> Choice | str:
    """Apply `fit`, and then allow for the lack of data: no input of an MTP layer or of a lookup table is ever seen."""
    if matrix.part != "mtp" and not matrix.is_lookup_table:
        return fit(asked)
    if module_of(family.to_gguf(f"{matrix.name}.weight") or "") in SIDE_BY_SIDE:
        return "llama.cpp stores it and another as one, side by side"
    if isinstance(choice := fit(asked), str):
        return choice
    rule = recipe.rules.get(asked.rule)
    is_named = rule and (rule.names or rule.part == "mtp")
    is_unscaled_table = matrix.is_lookup_table and choice.scheme.name == "nvfp4"  # small rows would underflow
    if is_unscaled_table or (choice.scheme.bits < 4 and not is_named):
        raised = fit(replace(asked, rule="", scheme=_LEAST_WITHOUT_DATA, chain=Chain((), Mse())))  # outside any mix
        assert isinstance(raised, Choice)
        choice = replace(raised, rule=asked.rule)
    solver = choice.chain.last if isinstance(choice.chain.last, Max) else Mse()
    return replace(choice, chain=Chain((), solver), is_best=False)


def notes(family: GgufFamily, draft: Draft) -> Iterator[str]:
    if mtp := family.graph.mtp:
        too_old = " Build 9222 of llama.cpp loads the file only with export.mtp=false." * mtp.is_after_9222
        where = f" in {drafter.FILE}" * mtp.is_apart
        yield f"The MTP layer is kept{where}, for llama-server {drafter.DRAFTING}. The scores leave it out.{too_old}"
    chosen = ((draft.source.matrices[name], choice.scheme) for name, choice in draft.choices.items())
    if tables := [(matrix, scheme) for matrix, scheme in chosen if matrix.is_lookup_table]:
        size = sum(scheme.weights.nbytes(matrix.shape) for matrix, scheme in tables)
        yield (
            f"The lookup table takes {size / 1e9:,.2f} GB in {tables[0][1].name}, of which a token reads only a few "
            "rows. No budget changes its type, and it counts in recipe.size but not in recipe.bits."
        )
