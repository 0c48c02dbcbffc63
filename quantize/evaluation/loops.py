"""Tells whether an answer has fallen into a loop."""

from collections.abc import Callable, Sequence
from functools import cache

_TIMES = 3
_FEWEST_TOKENS = 48  # a rule of dashes or a row of zeros is shorter
_NUMBER = -1


class LoopFinder:
    """An answer loops if it ends by saying the same thing three times in a row, over at least 48 tokens.

    All numbers count as the same, since a list that repeats one item often goes on counting.
    """

    def __init__(self, spelling: Callable[[Sequence[int]], str]) -> None:
        self._is_number = cache(lambda token: spelling([token]).strip().isdecimal())

    def __call__(self, tokens: Sequence[int]) -> bool:
        return _ends_in_repeats(tokens) or _ends_in_repeats(self._without_numbers(tokens))

    def _without_numbers(self, tokens: Sequence[int]) -> list[int]:
        kept: list[int] = []
        for token in tokens:
            if not self._is_number(token):
                kept.append(token)
            elif kept[-1:] != [_NUMBER]:
                kept.append(_NUMBER)
        return kept


def _ends_in_repeats(tokens: Sequence[int]) -> bool:
    if len(tokens) < _FEWEST_TOKENS:
        return False
    periods = (period for period in range(1, len(tokens) // _TIMES + 1) if tokens[-1] == tokens[-1 - period])
    tails = ((period, tokens[-max(_TIMES * period, _FEWEST_TOKENS) :]) for period in periods)
    return any(tail[period:] == tail[:-period] for period, tail in tails)
