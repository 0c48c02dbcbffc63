"""Which matrices each rule selects."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property

from quantize.config.recipe import Role, Rule, layer_bounds
from quantize.errors import QuantizeError, brief, some
from quantize.planning.globs import LONGEST_ALTERNATIVE, Names, TooCostlyError
from quantize.source.matrices import Matrix
from quantize.source.weights import Weights

_WORD = re.compile(r"[A-Za-z_]\w*")


def rule_of_each(rules: Mapping[str, Rule], source: Weights) -> dict[str, str]:
    """Map each matrix's name to that of the last rule that selects it."""
    selector = Selector(source)
    return {matrix.name: name for name, rule in rules.items() for matrix in selector.select(name, rule)}


def rule_of_followers(rules: Mapping[str, Rule], followers: Mapping[str, Role]) -> dict[str, str]:
    """Map each of these matrices to the last rule that takes its role throughout the decoder, if there is one."""
    general = {name: rule for name, rule in rules.items() if rule.part == "text" and not (rule.names or rule.layers)}
    by_role = {role: name for name, rule in general.items() for role in rule.roles or set(followers.values())}
    return {matrix: by_role[role] for matrix, role in followers.items() if role in by_role}


class Selector:
    """Selects matrices for the rules of one recipe, whose globs share one limit on their cost."""

    def __init__(self, source: Weights) -> None:
        self._source = source
        self._parts: dict[str | None, list[Matrix]] = defaultdict(list)
        for matrix in source.matrices.values():
            self._parts[matrix.part].append(matrix)

    def select(self, name: str, rule: Rule) -> list[Matrix]:
        """Return the matrices that the rule selects. One that has no role is selected only by name."""
        in_part = self._parts[rule.part]
        if rule.names:
            named = (matrix for glob in dict.fromkeys(rule.names) for matrix in self._named(name, glob, rule))
            selected = list({matrix.name: matrix for matrix in named}.values())
        else:
            selected = [matrix for matrix in in_part if matrix.role]
        if rule.roles:
            selected = [matrix for matrix in selected if matrix.role in rule.roles]
        if rule.layers and in_part:
            layers = _layers(name, rule, in_part, self._source)
            selected = [matrix for matrix in selected if matrix.layer in layers]
        if rule.required and not selected:
            roles = sorted({matrix.role for matrix in in_part if matrix.role})
            has = f"Its {rule.part} part has the roles {', '.join(roles)}" if roles else f"It has no {rule.part} part"
            raise QuantizeError(
                f"Rule {name!r} is required but selects nothing in {self._source.files.name}. {has}. "
                "Choose a recipe that suits this model."
            )
        return selected

    @cached_property
    def _names(self) -> Names:
        return Names(self._source.matrices.values())

    def _named(self, name: str, glob: str, rule: Rule) -> list[Matrix]:
        subject = f"Rule {name!r}: {brief(glob)!r}"
        try:
            matched = self._names.matching(glob)
        except TooCostlyError as error:
            raise QuantizeError(f"{subject} {error}. Use roles, layers or * in place of long ranges.") from None
        if (in_part := [matrix for matrix in matched if matrix.part == rule.part]) or rule.optional:
            return in_part
        parts = sorted({matrix.part for matrix in matched if matrix.part})
        everything = self._source.matrices.values()
        advice = f"It matches in another part: add `part: {parts[0]}`." if parts else _near(glob, everything)
        raise QuantizeError(f"{subject} matches no module in the {rule.part} part of the model. {advice}")


def _near(glob: str, matrices: Iterable[Matrix]) -> str:
    glob = glob[:LONGEST_ALTERNATIVE]
    examples = {re.sub(r"\d+", "0", matrix.name): matrix for matrix in reversed(list(matrices))}.values()
    words = {word for matrix in examples for word in _WORD.findall(matrix.name)}
    mended = _WORD.sub(
        lambda word: next(iter(difflib.get_close_matches(word[0], words, n=1)), word[0]), glob.removesuffix(".weight")
    )
    with suppress(TooCostlyError):
        if mended != glob and (meant := sorted({matrix.name for matrix in Names(examples).matching(mended)})):
            return f"Did you mean {mended!r}, which matches {some(meant, 3)}?"
    nearest = difflib.get_close_matches(glob, [matrix.name for matrix in examples], n=3, cutoff=0)
    return f"The nearest names are {', '.join(nearest)}."


def _layers(name: str, rule: Rule, in_part: list[Matrix], source: Weights) -> set[int]:
    present = {matrix.layer for matrix in in_part if matrix.layer is not None}
    first, last = (0, source.layers - 1) if rule.part == "text" else (min(present, default=0), max(present, default=0))
    chosen: set[int] = set()
    for entry in dict.fromkeys(rule.layers or ()):
        low, high = (bound if bound >= 0 else last + 1 + bound for bound in layer_bounds(entry))
        if not first <= low <= high <= last:
            raise QuantizeError(
                f"Rule {name!r}: layers entry {entry!r} is not a rising range within {first}..{last}, "
                f"the layers of the model's {rule.part} part."
            )
        chosen.update(layer for layer in present if low <= layer <= high)
    return chosen
