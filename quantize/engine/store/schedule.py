"""Decides by the clock when a run saves its activations, so that saving takes a small part of any run."""

from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic as clock

LEAST_SECONDS = 60.0  # between two saves
_PATIENCE = 25  # after a save, the run works for this many times as long as the save held it up


class SaveSchedule:
    def __init__(self) -> None:
        self._saved_at, self._delay = clock(), 0.0

    def is_due(self) -> bool:
        return clock() - self._saved_at >= max(LEAST_SECONDS, _PATIENCE * self._delay)

    def restart(self) -> None:
        """Note that a save begins."""
        self._saved_at, self._delay = clock(), 0.0

    @contextmanager
    def delaying(self) -> Iterator[None]:
        """Wrap whatever holds up the run for the latest save."""
        started = clock()
        yield
        self._delay += clock() - started
