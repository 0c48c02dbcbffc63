"""Measures the inputs that methods watch in the source's passes. Those who ask for the same share one measurement."""

import weakref
from collections import defaultdict
from collections.abc import Hashable

from torch import Tensor

from quantize.engine.store.input_stats import InputStats
from quantize.source.tensors import peak_tensor


class Watches:
    def __init__(self) -> None:
        self._watched: dict[str, dict[object, InputStats]] = defaultdict(dict)  # by matrix and watcher
        self._unstarted: dict[Hashable, InputStats] = {}  # by all that sets a measurement apart
        self._latest: tuple[weakref.ref[Tensor], int, Tensor] | None = None  # an input, its version and its peak

    def watch(self, watcher: object, matrix: str, stats: InputStats) -> None:
        if watcher not in self._watched[matrix]:
            kind = matrix, stats.holds_out, stats.by_sample, stats.diagonal, stats.keeps
            common = self._watched[matrix][watcher] = self._unstarted.setdefault(kind, stats)
            common.is_shared = common is not stats

    def start(self) -> None:
        """Call this before data passes. A later watcher has missed that data, so it gets a measurement of its own."""
        self._unstarted.clear()

    def take(self, watcher: object, matrix: str) -> InputStats | None:
        return self._watched.get(matrix, {}).pop(watcher, None)

    def add(self, matrix: str, x: Tensor, routing: Tensor | None) -> Tensor:
        """Record a matrix's input, and return its peak. In a diagonal alone, a token counts by its `routing` weight."""
        rows = x.detach()
        for stats in {id(stats): stats for stats in self._watched.get(matrix, {}).values()}.values():
            is_weighted = stats.diagonal and not stats.keeps
            stats.add(rows * routing.to(x.dtype) if routing is not None and is_weighted else rows)
        version = -1 if x.is_inference() else x._version
        # Matrices in a row often share their input, as gate and up do.
        if not (self._latest and self._latest[0]() is x and self._latest[1] == version >= 0):
            self._latest = weakref.ref(x), version, peak_tensor(rows)
        return self._latest[2]
