"""Globs over module names, matched in time that follows the number of names and not its square."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise

import bracex

from quantize.source.matrices import Matrix

MOST_ALTERNATIVES = 500_000  # in all of a recipe's globs
LONGEST_ALTERNATIVE = 1_000

# Work is counted in comparisons of a pattern with a name. Compiling a pattern takes a few for each character.
_WORK, _WORK_FOR_EACH_NAME, _WORK_TO_COMPILE = 1_000_000, 200, 5
_BRACES = re.compile(r"\{([^{}]*)\}")
_NESTED_BRACES = re.compile(r"\{[^{}]*\{")
_SPAN = re.compile(r"\d{1,4}\.\.\d{1,4}")
_WILDCARD = re.compile(r"[*?]|\[.*", re.DOTALL)  # what follows a bracket is left to the pattern


class TooCostlyError(ValueError):
    """A glob is past a limit. The message completes a sentence whose subject is the glob."""


def expand_braces(glob: str, limit: int = MOST_ALTERNATIVES) -> list[str]:
    """Return the alternatives of `glob`, in which `{a,b}` is either word and `{4..7}` any number of that range."""
    if _NESTED_BRACES.search(glob):
        raise TooCostlyError("has braces inside braces")
    alternatives = []
    with suppress(bracex.ExpansionLimitException):
        # To bracex, a limit of 0 is no limit.
        for alternative in bracex.iexpand(_BRACES.sub(_as_in_bash, glob), True, limit + 1, return_empty=True):
            if len(alternative) > LONGEST_ALTERNATIVE:
                raise TooCostlyError(f"has an alternative of over {LONGEST_ALTERNATIVE:,} characters")
            alternatives.append(alternative)
        if len(alternatives) <= limit:
            return alternatives
    raise TooCostlyError(f"takes the recipe's globs past {MOST_ALTERNATIVES:,} alternatives")


def _as_in_bash(braces: re.Match[str]) -> str:
    """Respell `{1, 4..7}`, as plans print it and people type it, as `{1,{4..7}}`."""
    items = [f"{{{item}}}" if _SPAN.fullmatch(item) else item for item in map(str.strip, braces[1].split(","))]
    return items[0] if len(items) == 1 else f"{{{','.join(items)}}}"


class Names:
    """An index of the names that matrices answer to, with a budget for matching globs against them."""

    def __init__(self, matrices: Iterable[Matrix]) -> None:
        self._matrices: dict[str, list[Matrix]] = defaultdict(list)
        for matrix in matrices:  # an expert also answers to its stack and its block
            others = (matrix.expert.block, matrix.tensor.removesuffix(".weight")) if matrix.expert else ()
            for name in {matrix.name, *others}:
                self._matrices[name].append(matrix)
        self._all = list(self._matrices)
        self._holding: dict[object, list[str]] = defaultdict(list)
        for name in self._all:
            for term in _terms(name.split(".")):
                self._holding[term].append(name)
        self._alternatives_left, self._work = MOST_ALTERNATIVES, _WORK + _WORK_FOR_EACH_NAME * len(self._all)

    def matching(self, glob: str) -> list[Matrix]:
        """Return the matrices whose name, or its end from any dot, matches `glob`. One may come more than once."""
        patterns = expand_braces(glob, self._alternatives_left)
        self._alternatives_left -= len(patterns)
        names = {name for pattern in patterns for name in self._match(pattern)}
        return [matrix for name in names for matrix in self._matrices[name]]

    def _match(self, pattern: str) -> Iterable[str]:
        # Only names that have the pattern's rarest whole term can match. The dots mark where the pattern ends.
        runs = _WILDCARD.split(f".{pattern}.")
        terms = (term for run in runs for term in _terms(run.split(".")[1:-1]))
        candidates = min((self._holding.get(term, ()) for term in terms), key=len, default=self._all)
        is_plain = len(runs) == 1 or not candidates
        self._work -= len(candidates) + (0 if is_plain else _WORK_TO_COMPILE * len(pattern))
        if self._work < 0:
            raise TooCostlyError("and the globs before it take too long to match")
        if is_plain:
            return (name for name in candidates if f".{name}".endswith(f".{pattern}"))
        return filter(re.compile(rf"(?:.*\.)?{fnmatch.translate(pattern)}").match, candidates)


def _terms(parts: list[str]) -> set[object]:
    """Return a name's dotted parts and its successive numbers in pairs, since a layer and an expert identify it."""
    return {*parts, *pairwise(filter(str.isdigit, parts))}
