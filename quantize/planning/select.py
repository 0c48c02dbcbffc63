"""Which matrices each rule selects."""

import difflib
import fnmatch
import re
from collections.abc import Callable, Iterable

from quantize.config.recipe import Rule, layer_bounds
from quantize.errors import QuantizeError, some
from quantize.source.matrices import Matrix
from quantize.source.weights import Weights

_WORD = re.compile(r"[A-Za-z_]\w*")


def select(name: str, rule: Rule, source: Weights) -> list[Matrix]:
    """A matrix that has no role is selected only by name."""
    selected = in_part = [matrix for matrix in source.matrices.values() if matrix.part == rule.part]
    if rule.names:
        named = {matrix.name for glob in rule.names for matrix in _named(name, glob, rule, source)}
        selected = [matrix for matrix in selected if matrix.name in named]
    else:
        selected = [matrix for matrix in selected if matrix.role]
    if rule.roles:
        selected = [matrix for matrix in selected if matrix.role in rule.roles]
    if rule.layers and in_part:
        layers = _layers(name, rule, in_part, source)
        selected = [matrix for matrix in selected if matrix.layer in layers]
    if rule.required and not selected:
        roles = sorted({matrix.role for matrix in in_part if matrix.role})
        has = f"Its {rule.part} part has the roles {', '.join(roles)}" if roles else f"It has no {rule.part} part"
        raise QuantizeError(
            f"Rule {name!r} is required but selects nothing in {source.files.name}. {has}. "
            "Choose a recipe that suits this model."
        )
    return selected


def _matcher(glob: str) -> Callable[[Matrix], bool]:
    """A glob matches a whole name, or its end from any dot. An expert also answers to its stack and its block."""
    match = re.compile(rf"(?:.*\.)?(?:{'|'.join(map(fnmatch.translate, expand_braces(glob)))})").match

    def matches(matrix: Matrix) -> bool:
        if matrix.expert and (match(matrix.expert.block) or match(matrix.tensor.removesuffix(".weight"))):
            return True
        return bool(match(matrix.name))

    return matches


def expand_braces(glob: str) -> list[str]:
    """`{a,b}` is either, and `{4..7}` any number of that range."""
    braces = re.search(r"\{([^{}]*)\}", glob)
    if not braces:
        return [glob]
    options: list[object] = []
    for option in map(str.strip, braces[1].split(",")):
        span = re.fullmatch(r"(\d{1,4})\.\.(\d{1,4})", option)
        options += range(int(span[1]), int(span[2]) + 1) if span else [option]
    return [
        f"{glob[: braces.start()]}{option}{rest}" for option in options for rest in expand_braces(glob[braces.end() :])
    ]


def _named(name: str, glob: str, rule: Rule, source: Weights) -> list[Matrix]:
    matched = list(filter(_matcher(glob), source.matrices.values()))
    if any(matrix.part == rule.part for matrix in matched):
        return matched
    parts = sorted({matrix.part for matrix in matched if matrix.part})
    advice = f"It matches in another part: add `part: {parts[0]}`." if parts else _near(glob, source.matrices.values())
    raise QuantizeError(f"Rule {name!r}: {glob!r} matches no module in the {rule.part} part of the model. {advice}")


def _near(glob: str, matrices: Iterable[Matrix]) -> str:
    examples = {re.sub(r"\d+", "0", matrix.name): matrix for matrix in reversed(list(matrices))}.values()
    words = {word for matrix in examples for word in _WORD.findall(matrix.name)}
    mended = _WORD.sub(
        lambda word: next(iter(difflib.get_close_matches(word[0], words, n=1)), word[0]), glob.removesuffix(".weight")
    )
    if meant := sorted(matrix.name for matrix in filter(_matcher(mended), examples)):
        return f"Did you mean {mended!r}, which matches {some(meant, 3)}?"
    nearest = difflib.get_close_matches(glob, [matrix.name for matrix in examples], n=3, cutoff=0)
    return f"The nearest names are {', '.join(nearest)}."


def _layers(name: str, rule: Rule, in_part: list[Matrix], source: Weights) -> set[int]:
    present = {matrix.layer for matrix in in_part if matrix.layer is not None}
    first, last = (0, source.layers - 1) if rule.part == "text" else (min(present, default=0), max(present, default=0))
    chosen: set[int] = set()
    for entry in rule.layers or ():
        low, high = (bound if bound >= 0 else last + 1 + bound for bound in layer_bounds(entry))
        if not first <= low <= high <= last:
            raise QuantizeError(
                f"Rule {name!r}: layers entry {entry!r} is not a rising range within {first}..{last}, "
                f"the layers of the model's {rule.part} part."
            )
        chosen.update(range(low, high + 1))
    return chosen
