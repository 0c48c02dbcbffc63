"""Records what the source's passes show: each matrix's tokens by task, ranges, and the moments of watched inputs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from quantize.engine.model.experts import ExpertBlock
from quantize.engine.model.hooks import Hooks, KeysValues
from quantize.engine.ranks import Communicator
from quantize.engine.store.energies import Energies, sum_of_squares
from quantize.engine.store.input_stats import InputStats
from quantize.engine.store.watches import Watches
from quantize.jsonfile import Json
from quantize.source.tensors import larger, numbers, peak_tensor


class Observers:
    """Each target has its own, since it may rescale an input, or resume from another layer."""

    def __init__(self, ranks: Communicator, watches: Watches) -> None:
        self._ranks, self._watches = ranks, watches
        self.by_sample = False  # whether whole samples are held out of a fit, or runs of each batch's tokens
        self.energies: Energies | None = None  # set if they are to be kept
        self._watched: set[tuple[object, str]] = set()
        # These three are as of the last `pool`.
        self.input_amax: dict[str, float] = {}
        self.kv_amax: dict[str, tuple[float, float]] = {}
        self.tokens: dict[str, Counter[str]] = defaultdict(Counter)
        # Newer ranges stay on their device, so that no batch waits for a GPU. The keys are a name and what it is of.
        self._peaks: dict[tuple[str, str], torch.Tensor] = {}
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
        self._watched.add((watcher, matrix))
        self._watches.watch(watcher, matrix, stats)

    def take(self, watcher: object, matrix: str) -> InputStats | None:
        """Return what a watched matrix has seen, and forget it, since its moments are large."""
        self._watched.discard((watcher, matrix))
        return self._watches.take(watcher, matrix)

    def forget_watches(self) -> None:
        for watcher, matrix in list(self._watched):
            self.take(watcher, matrix)

    def set_amax(self, matrix: str, amax: float) -> None:
        """Replace the range of an input that will be rescaled. Call it on every rank, after `pool`."""
        self.input_amax[matrix] = amax
        self._unpooled[matrix].update()

    def add_input(self, matrix: str, peak: torch.Tensor, tokens: int, task: str | None) -> None:
        self._add_peak(matrix, "input", peak)
        self._unpooled[matrix].update({} if task is None else {task: tokens})

    def add_kv(self, block: str, keys_peak: torch.Tensor, values_peak: torch.Tensor) -> None:
        self._add_peak(block, "keys", keys_peak)
        self._add_peak(block, "values", values_peak)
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


def recorder(observers: Sequence[Observers], watches: Watches, task: str | None) -> Hooks:
    """Return hooks that record a batch of this task. Experts' rows have no task: `count_routed` counts them."""
    return _Recorder(observers, watches, task)


@dataclass(frozen=True, eq=False)
class _Recorder(Hooks):
    observers: Sequence[Observers]
    watches: Watches
    task: str | None
    routing: torch.Tensor | None = None

    def routed(self, weights: torch.Tensor) -> Hooks:
        return replace(self, routing=weights)

    def repeated(self) -> Hooks:
        return Hooks()

    def input(self, matrix: str, x: torch.Tensor) -> torch.Tensor:
        if x.numel():
            peak = self.watches.add(matrix, x, self.routing)
            for observers in self.observers:
                observers.add_input(matrix, peak, x.shape[:-1].numel(), self.task)
            if keepers := [observers.energies for observers in self.observers if observers.energies]:
                squares = sum_of_squares(x)
                for energies in keepers:
                    energies.add(matrix, squares, x.shape[:-1].numel())
        return x

    def kv(self, block: str, keys: torch.Tensor, values: torch.Tensor) -> KeysValues:
        peaks = peak_tensor(keys.detach()), peak_tensor(values.detach())
        for observers in self.observers:
            observers.add_kv(block, *peaks)
        return keys, values
