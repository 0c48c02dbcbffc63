"""Globs over module names, matched in time that follows the number of names and not its square."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise, product

from quantize.source.matrices import Matrix

MOST_ALTERNATIVES = 500_000  # in all of a recipe's globs
LONGEST_ALTERNATIVE = 1_000

# Work is counted in comparisons of a pattern with a name. Compiling a pattern takes a few for each character.
_WORK, _WORK_FOR_EACH_NAME, _WORK_TO_COMPILE = 1_000_000, 200, 5
_BRACES = re.compile(r"\{([^{}]*)\}")
_SPAN = re.compile(r"(\d{1,4})\.\.(\d{1,4})")
_WILDCARD = re.compile(r"[*?]|\[.*", re.DOTALL)  # what follows a bracket is left to the pattern

_Place = list[Sequence[object]]  # what may stand at one place of a glob: ranges, and single words


class TooCostlyError(ValueError):
    """Completes a sentence whose subject is the glob."""


def expand_braces(glob: str) -> Iterator[str]:
    """`{a,b}` is either, and `{4..7}` any number of that range."""
    places = _places(glob)
    if _count(places):
        yield from map("".join, product(*([str(one) for options in place for one in options] for place in places)))


class Names:
    """The names that matrices answer to, and how much more matching against them is allowed."""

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
        self._alternatives, self._work = MOST_ALTERNATIVES, _WORK + _WORK_FOR_EACH_NAME * len(self._all)

    def matching(self, glob: str) -> list[Matrix]:
        """A glob matches a whole name, or its end from any dot. A matrix may come more than once."""
        places = _places(glob)
        self._alternatives -= _count(places)
        if self._alternatives < 0:
            raise TooCostlyError(f"takes the recipe's globs past {MOST_ALTERNATIVES:,} alternatives")
        if sum(map(_longest, places)) > LONGEST_ALTERNATIVE:
            raise TooCostlyError(f"has an alternative of over {LONGEST_ALTERNATIVE:,} characters")
        names = {name for pattern in expand_braces(glob) for name in self._match(pattern)}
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
    """A name's dotted parts, and its successive numbers in pairs: a layer's and an expert's tell it from all others."""
    return {*parts, *pairwise(filter(str.isdigit, parts))}


def _places(glob: str) -> list[_Place]:
    pieces = enumerate(_BRACES.split(glob))
    return [[_options(one.strip()) for one in piece.split(",")] if at % 2 else [[piece]] for at, piece in pieces]


def _options(text: str) -> Sequence[object]:
    span = _SPAN.fullmatch(text)
    return range(int(span[1]), int(span[2]) + 1) if span else [text]


def _longest(place: _Place) -> int:
    return max((len(str(options[-1])) for options in place if options), default=0)


def _count(places: list[_Place]) -> int:
    """Of the alternatives; any number over the limit stands for all such."""
    count = 1
    for place in places:
        count = min(count * sum(map(len, place)), MOST_ALTERNATIVES + 1)
    return count
