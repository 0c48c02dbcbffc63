"""What calibration passes record: each matrix's tokens by task, ranges, and the moments of watched inputs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from calibrators.moments import Moments
from quantize.engine.experts import ExpertBlock
from quantize.engine.lockstep import current_job
from quantize.engine.ranks import Team
from quantize.engine.taps import KeysValues, Taps
from quantize.jsonfile import Json
from quantize.source.tensors import larger, peak

_RUNS, _HELD_OUT = 64, 8  # of each batch's runs of tokens, every eighth is kept out of the fit


@dataclass
class Seen:
    """A watched input. The fields are None until a token comes."""

    holds_out: bool = False
    moments: Moments | None = None
    held_out: Moments | None = None
    peaks: torch.Tensor | None = None  # of each channel
    is_closed: bool = False
    by_sample: bool = False  # whole samples are held out, and not runs of each batch's tokens
    samples: int = 0

    def add(self, x: torch.Tensor, source: torch.Tensor | None = None) -> None:
        """`[samples, ..., in]`, and the same tokens in the source model if those differ."""
        rows, source = x.reshape(-1, x.shape[-1]), None if source is None else source.reshape(-1, x.shape[-1])
        with torch.autocast(rows.device.type, enabled=False):  # a user's loop may have it on
            if not self.holds_out:
                peaks = rows.abs().amax(0).float()
                self.peaks = peaks if self.peaks is None else torch.maximum(self.peaks, peaks)
                self.moments = _plus(self.moments, Moments.of(rows, source))
                return
            kept_out = (self._samples_kept_out(x) if self.by_sample else runs_kept_out(len(rows))).to(rows.device)
            parts = [Moments.of(rows[part], None if source is None else source[part]) for part in (~kept_out, kept_out)]
            self.moments, self.held_out = _plus(self.moments, parts[0]), _plus(self.held_out, parts[1])

    def _samples_kept_out(self, x: torch.Tensor) -> torch.Tensor:
        """Every eighth sample. Until the first of those comes, a long sample lends some of its runs instead."""
        count, length = (len(x), x.shape[1:-1].numel()) if x.ndim > 1 else (1, 1)
        numbers = torch.arange(self.samples, self.samples + count)[:, None]
        self.samples += count
        lent = (numbers < _HELD_OUT - 2) & runs_kept_out(length) & (length >= _RUNS)
        return (lent | (numbers % _HELD_OUT == _HELD_OUT - 2)).flatten()

    def pool(self, team: Team, device: torch.device) -> None:
        """Take in what the other ranks have seen."""
        if team.size == 1:
            return
        self.moments, self.held_out = (_pooled(part, team, device) for part in (self.moments, self.held_out))
        peaks = [one for one in team.gather(None if self.peaks is None else self.peaks.cpu()) if one is not None]
        self.peaks = torch.stack(peaks).amax(0).to(device) if peaks else None


def runs_kept_out(tokens: int) -> torch.Tensor:
    """A mask over a batch's tokens. For some batches of under 32 it is empty."""
    return torch.arange(tokens) * _RUNS // tokens % _HELD_OUT == _HELD_OUT - 2


def _plus(total: Moments | None, more: Moments) -> Moments:
    return more if total is None else total + more


def _pooled(own: Moments | None, team: Team, device: torch.device) -> Moments | None:
    sizes = [size for size in team.gather(own and (own.tokens, len(own.second), own.drift is not None)) if size]
    if not sizes:
        return None
    tokens, width = sum(size[0] for size in sizes), sizes[0][1]

    def mean(field: str, *shape: int) -> torch.Tensor:
        values = getattr(own, field, None)
        share = (
            torch.zeros(shape, device=device)
            if own is None or values is None
            else values * (own.tokens / (tokens or 1))
        )
        team.add(share)
        return share

    drift = mean("drift", width, width) if any(size[2] for size in sizes) else None
    return Moments(tokens, mean("second", width, width), mean("mean_abs", width), drift)


class Statistics(Taps):
    def __init__(self, task_of: Callable[[int | None], str | None], team: Team) -> None:
        """`task_of` names the task of a job. Experts run outside any one job, and are counted by `routing`."""
        self._task_of, self._team = task_of, team
        self._watched: dict[tuple[str, bool], Seen] = {}
        self._fixed: set[str] = set()
        self._is_paused = self._is_rehearsing = False
        self.by_sample = False
        self.input_amax: dict[str, float] = {}
        self.kv_amax: dict[str, tuple[float, float]] = {}
        self.tokens: dict[str, Counter[str]] = defaultdict(Counter)  # as of the last `pool`
        self._unpooled: dict[str, Counter[str]] = defaultdict(Counter)  # new tokens, by each name that has changed
        self._unsaved: set[str] = set()

    def pool(self) -> None:
        """Take in the ranges and counts of the other ranks."""
        news: Json = self.snapshot(self._unpooled) | {"tokens": dict(self._unpooled)}
        for part in self._team.gather(news):
            for name, amax in part["input_amax"].items():
                self.input_amax[name] = larger(amax, self.input_amax.get(name, 0.0))
            for block, (keys, values) in part["kv_amax"].items():
                self._widen_kv(block, keys, values)
            for name, counts in part["tokens"].items():
                self.tokens[name].update(counts)
            self._unsaved.update(part["tokens"])
        self._unpooled.clear()

    def snapshot(self, names: Iterable[str] | None = None) -> Json:
        """The ranges and counts of these matrices and attention blocks, or of all."""
        names = sorted(self.tokens if names is None else names)
        fields: Json = {"input_amax": self.input_amax, "kv_amax": self.kv_amax, "tokens": self.tokens}
        return {key: {name: found[name] for name in names if name in found} for key, found in fields.items()}

    def changes(self) -> Json:
        """A snapshot of what `pool` has changed since this was last asked for."""
        names, self._unsaved = self._unsaved, set()
        return self.snapshot(names)

    def restore(self, snapshot: Json) -> None:
        self.input_amax |= snapshot["input_amax"]
        self.kv_amax |= {block: (keys, values) for block, (keys, values) in snapshot["kv_amax"].items()}
        self.tokens.update({name: Counter(counts) for name, counts in snapshot["tokens"].items()})

    def watch(self, matrix: str, holds_out: bool = False) -> None:
        self._watched.setdefault((matrix, holds_out), Seen(holds_out, by_sample=self.by_sample))

    def take(self, matrix: str, holds_out: bool = False) -> Seen | None:
        """What a watched matrix has seen, once; its moments are large."""
        return self._watched.pop((matrix, holds_out), None)

    def fix_amax(self, matrix: str, amax: float) -> None:
        """For an input that will be rescaled, unlike the one that the running model sees."""
        self.input_amax[matrix] = amax
        self._fixed.add(matrix)
        self._unpooled[matrix].update()

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """A pass that only fills the watched inputs, ahead of one that counts."""
        self._is_rehearsing = True
        try:
            yield
        finally:
            self._is_rehearsing = False
        filled = [key for key, seen in self._watched.items() if seen.moments is not None]
        for key in {key for part in self._team.gather(filled) for key in part} & self._watched.keys():
            self._watched[key].is_closed = True

    def input(self, matrix: str, x: torch.Tensor) -> torch.Tensor:
        if self._is_off() or not x.numel():
            return x
        rows = x.detach().reshape(-1, x.shape[-1])
        for seen in (self._watched.get((matrix, holds_out)) for holds_out in (False, True)):
            if seen and not seen.is_closed:
                seen.add(x.detach())
        if self._is_rehearsing:
            return x
        if matrix not in self._fixed:
            self.input_amax[matrix] = larger(peak(rows), self.input_amax.get(matrix, 0.0))
        task = self._task_of(current_job())
        self._unpooled[matrix].update({} if task is None else {task: len(rows)})
        return x

    def _is_off(self) -> bool:
        """A job that has no task is a twin in the quantized stream."""
        job = current_job()
        return self._is_paused or (job is not None and self._task_of(job) is None)

    def routing(self, block: ExpertBlock, counts: Mapping[int, list[int]]) -> None:
        for job, row in counts.items():
            for expert, count in zip(block.experts, row, strict=True):
                for matrix in expert.values() if count else ():
                    self._unpooled[matrix.name][self._task_of(job) or ""] += count

    def kv(self, block: str, keys: torch.Tensor, values: torch.Tensor) -> KeysValues:
        if not self._is_off():
            self._widen_kv(block, peak(keys), peak(values))
            self._unpooled[block].update()
        return keys, values

    def _widen_kv(self, block: str, keys: float, values: float) -> None:
        seen = self.kv_amax.get(block, (0.0, 0.0))
        self.kv_amax[block] = (larger(keys, seen[0]), larger(values, seen[1]))
