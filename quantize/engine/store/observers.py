"""Records what the source's passes show: each matrix's tokens by task, ranges, and the moments of watched inputs."""

import weakref
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import torch

from quantize.engine.model.experts import ExpertBlock
from quantize.engine.model.hooks import Hooks, KeysValues
from quantize.engine.ranks import Communicator
from quantize.engine.store.input_stats import InputStats
from quantize.jsonfile import Json
from quantize.source.tensors import larger, numbers, peak_tensor


class Observers:
    def __init__(self, ranks: Communicator) -> None:
        self._ranks = ranks
        self.by_sample = False  # whether whole samples are held out of a fit, or runs of each batch's tokens
        self._watched: dict[str, dict[object, InputStats]] = defaultdict(dict)
        # These three are as of the last `pool`.
        self.input_amax: dict[str, float] = {}
        self.kv_amax: dict[str, tuple[float, float]] = {}
        self.tokens: dict[str, Counter[str]] = defaultdict(Counter)
        # Newer ranges stay on their device, so that no batch waits for a GPU. The keys are a name and what it is of.
        self._peaks: dict[tuple[str, str], torch.Tensor] = {}
        self._latest: tuple[weakref.ref[torch.Tensor], int, torch.Tensor] | None = (
            None  # an input, its version and peak
        )
        self._unpooled: dict[str, Counter[str]] = defaultdict(Counter)  # new tokens, by each name that has changed
        self._unsaved: set[str] = set()

    def pool(self) -> None:
        """Take in the ranges and counts that are new, on this rank and on the others."""
        peaks, self._peaks = dict(zip(self._peaks, numbers(list(self._peaks.values())), strict=True)), {}
        for (name, kind), amax in peaks.items():
            if kind == "input":
                self._widen_input(name, amax)
            elif kind == "keys":
                self._widen_kv(name, amax, peaks[name, "values"])
        news: Json = self.snapshot(self._unpooled) | {"tokens": dict(self._unpooled)}
        for part in self._ranks.gather(news):
            for name, amax in part["input_amax"].items():
                self._widen_input(name, amax)
            for block, (keys, values) in part["kv_amax"].items():
                self._widen_kv(block, keys, values)
            for name, counts in part["tokens"].items():
                self.tokens[name].update(counts)
            self._unsaved.update(part["tokens"])
        self._unpooled.clear()

    def snapshot(self, names: Iterable[str] | None = None) -> Json:
        """Return the ranges and counts of these matrices and attention blocks, or of all of them."""
        names = sorted(self.tokens if names is None else names)
        fields: Json = {"input_amax": self.input_amax, "kv_amax": self.kv_amax, "tokens": self.tokens}
        return {key: {name: table[name] for name in names if name in table} for key, table in fields.items()}

    def changes(self) -> Json:
        """Return a snapshot of what `pool` has changed since the last call."""
        names, self._unsaved = self._unsaved, set()
        return self.snapshot(names)

    def restore(self, snapshot: Json) -> None:
        self.input_amax |= snapshot["input_amax"]
        self.kv_amax |= {block: (keys, values) for block, (keys, values) in snapshot["kv_amax"].items()}
        self.tokens.update({name: Counter(counts) for name, counts in snapshot["tokens"].items()})

    def watch(self, watcher: object, matrix: str, stats: InputStats) -> None:
        stats.by_sample = self.by_sample
        self._watched[matrix].setdefault(watcher, stats)

    def take(self, watcher: object, matrix: str) -> InputStats | None:
        """Return what a watched matrix has seen, and forget it, since its moments are large."""
        return self._watched.get(matrix, {}).pop(watcher, None)

    def set_amax(self, matrix: str, amax: float) -> None:
        """Replace the range of an input that will be rescaled. Call it on every rank, after `pool`."""
        self.input_amax[matrix] = amax
        self._unpooled[matrix].update()

    def of(self, task: str | None) -> Hooks:
        """Return hooks that record a batch of this task. Experts' rows have no task: `count_routed` counts them."""
        return _Recorder(self, task)

    def add_input(self, matrix: str, x: torch.Tensor, task: str | None, routing: torch.Tensor | None = None) -> None:
        """Record a matrix's input. Where only a diagonal is kept, an expert's token counts by its `routing` weight."""
        rows = x.detach()
        for stats in self._watched.get(matrix, {}).values():
            is_weighted = stats.diagonal and not stats.keeps
            stats.add(rows * routing.to(x.dtype) if routing is not None and is_weighted else rows)
        version = -1 if x.is_inference() else x._version
        # Matrices in a row often share their input, as gate and up do.
        if not (self._latest and self._latest[0]() is x and self._latest[1] == version >= 0):
            self._latest = weakref.ref(x), version, peak_tensor(rows)
        self._add_peak(matrix, "input", self._latest[2])
        self._unpooled[matrix].update({} if task is None else {task: x.shape[:-1].numel()})

    def add_kv(self, block: str, keys: torch.Tensor, values: torch.Tensor) -> None:
        self._add_peak(block, "keys", peak_tensor(keys.detach()))
        self._add_peak(block, "values", peak_tensor(values.detach()))
        self._unpooled[block].update()

    def count_routed(self, block: ExpertBlock, counts: Sequence[int], task: str) -> None:
        for expert, count in zip(block.experts, counts, strict=True):
            for matrix in expert.values() if count else ():
                self._unpooled[matrix.name][task] += count

    def _add_peak(self, name: str, kind: str, peak: torch.Tensor) -> None:
        earlier = self._peaks.get((name, kind))
        self._peaks[name, kind] = peak if earlier is None else torch.maximum(earlier, peak)

    def _widen_input(self, matrix: str, amax: float) -> None:
        self.input_amax[matrix] = larger(amax, self.input_amax.get(matrix, 0.0))

    def _widen_kv(self, block: str, keys: float, values: float) -> None:
        seen = self.kv_amax.get(block, (0.0, 0.0))
        self.kv_amax[block] = (larger(keys, seen[0]), larger(values, seen[1]))


class _Recorder(Hooks):
    def __init__(self, observers: Observers, task: str | None, routing: torch.Tensor | None = None) -> None:
        self._observers, self._task, self._routing = observers, task, routing

    def routed(self, weights: torch.Tensor) -> Hooks:
        return _Recorder(self._observers, self._task, weights)

    def repeated(self) -> Hooks:
        return Hooks()

    def input(self, matrix: str, x: torch.Tensor) -> torch.Tensor:
        if x.numel():
            self._observers.add_input(matrix, x, self._task, self._routing)
        return x

    def kv(self, block: str, keys: torch.Tensor, values: torch.Tensor) -> KeysValues:
        self._observers.add_kv(block, keys, values)
        return keys, values
