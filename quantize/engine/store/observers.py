"""Records what the source's passes show: each matrix's tokens by task, ranges, and the moments of watched inputs."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import torch

from quantize.engine.model.experts import ExpertBlock
from quantize.engine.model.hooks import Hooks, KeysValues
from quantize.engine.ranks import Communicator
from quantize.engine.store.input_stats import InputStats
from quantize.jsonfile import Json
from quantize.source.tensors import larger, peak


class Observers:
    def __init__(self, ranks: Communicator) -> None:
        self._ranks = ranks
        self.by_sample = False  # whether whole samples are held out of a fit, or runs of each batch's tokens
        self._watched: dict[str, dict[object, InputStats]] = defaultdict(dict)
        self.input_amax: dict[str, float] = {}
        self.kv_amax: dict[str, tuple[float, float]] = {}
        self.tokens: dict[str, Counter[str]] = defaultdict(Counter)  # as of the last `pool`
        self._unpooled: dict[str, Counter[str]] = defaultdict(Counter)  # new tokens, by each name that has changed
        self._unsaved: set[str] = set()

    def pool(self) -> None:
        """Take in the ranges and counts of the other ranks."""
        news: Json = self.snapshot(self._unpooled) | {"tokens": dict(self._unpooled)}
        for part in self._ranks.gather(news):
            for name, amax in part["input_amax"].items():
                self.input_amax[name] = larger(amax, self.input_amax.get(name, 0.0))
            for block, (keys, values) in part["kv_amax"].items():
                self.add_kv(block, keys, values)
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
        for stats in self._watched.get(matrix, {}).values():
            stats.add(x * routing.to(x.dtype) if routing is not None and stats.diagonal and not stats.keeps else x)
        self.input_amax[matrix] = larger(peak(x), self.input_amax.get(matrix, 0.0))
        self._unpooled[matrix].update({} if task is None else {task: x.shape[:-1].numel()})

    def add_kv(self, block: str, keys: float, values: float) -> None:
        seen = self.kv_amax.get(block, (0.0, 0.0))
        self.kv_amax[block] = (larger(keys, seen[0]), larger(values, seen[1]))
        self._unpooled[block].update()

    def count_routed(self, block: ExpertBlock, counts: Sequence[int], task: str) -> None:
        for expert, count in zip(block.experts, counts, strict=True):
            for matrix in expert.values() if count else ():
                self._unpooled[matrix.name][task] += count


class _Recorder(Hooks):
    def __init__(self, observers: Observers, task: str | None, routing: torch.Tensor | None = None) -> None:
        self._observers, self._task, self._routing = observers, task, routing

    def routed(self, weights: torch.Tensor) -> Hooks:
        return _Recorder(self._observers, self._task, weights)

    def repeated(self) -> Hooks:
        return Hooks()

    def input(self, matrix: str, x: torch.Tensor) -> torch.Tensor:
        if x.numel():
            self._observers.add_input(matrix, x.detach(), self._task, self._routing)
        return x

    def kv(self, block: str, keys: torch.Tensor, values: torch.Tensor) -> KeysValues:
        self._observers.add_kv(block, peak(keys), peak(values))
        return keys, values
