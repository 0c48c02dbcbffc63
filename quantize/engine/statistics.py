"""What calibration passes record: each matrix's tokens by task, ranges, and the moments of watched inputs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from calibrators.moments import Moments
from quantize.engine.experts import ExpertBlock
from quantize.engine.lockstep import current_job
from quantize.engine.taps import KeysValues, Taps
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

    def add(self, rows: torch.Tensor, source: torch.Tensor | None = None) -> None:
        """`[tokens, in]`, and the same tokens in the source model if those differ."""
        with torch.autocast(rows.device.type, enabled=False):  # a user's loop may have it on
            if not self.holds_out:
                peaks = rows.abs().amax(0).float()
                self.peaks = peaks if self.peaks is None else torch.maximum(self.peaks, peaks)
                self.moments = _plus(self.moments, Moments.of(rows, source))
                return
            kept_out = torch.arange(len(rows), device=rows.device) * _RUNS // len(rows) % _HELD_OUT == _HELD_OUT - 2
            parts = [Moments.of(rows[part], None if source is None else source[part]) for part in (~kept_out, kept_out)]
            self.moments, self.held_out = _plus(self.moments, parts[0]), _plus(self.held_out, parts[1])


def _plus(total: Moments | None, more: Moments) -> Moments:
    return more if total is None else total + more


class Statistics(Taps):
    def __init__(self, task_of: Callable[[int | None], str | None]) -> None:
        """`task_of` names the task of a job. Experts run outside any one job, and are counted by `routing`."""
        self._task_of = task_of
        self._watched: dict[tuple[str, bool], Seen] = {}
        self._fixed: set[str] = set()
        self._is_paused = self._is_rehearsing = False
        self.input_amax: dict[str, float] = {}
        self.kv_amax: dict[str, tuple[float, float]] = {}
        self.tokens: Mapping[str, Counter[str]] = defaultdict(Counter)

    def watch(self, matrix: str, holds_out: bool = False) -> None:
        self._watched.setdefault((matrix, holds_out), Seen(holds_out))

    def take(self, matrix: str, holds_out: bool = False) -> Seen | None:
        """What a watched matrix has seen, once; its moments are large."""
        return self._watched.pop((matrix, holds_out), None)

    def fix_amax(self, matrix: str, amax: float) -> None:
        """For an input that will be rescaled, unlike the one that the running model sees."""
        self.input_amax[matrix] = amax
        self._fixed.add(matrix)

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
        for seen in self._watched.values():
            seen.is_closed = seen.moments is not None

    def input(self, matrix: str, x: torch.Tensor) -> torch.Tensor:
        if self._is_off() or not x.numel():
            return x
        rows = x.detach().reshape(-1, x.shape[-1])
        for seen in (self._watched.get((matrix, holds_out)) for holds_out in (False, True)):
            if seen and not seen.is_closed:
                seen.add(rows)
        if self._is_rehearsing:
            return x
        if matrix not in self._fixed:
            self.input_amax[matrix] = larger(peak(rows), self.input_amax.get(matrix, 0.0))
        if (task := self._task_of(current_job())) is not None:
            self.tokens[matrix][task] += len(rows)
        return x

    def _is_off(self) -> bool:
        """A job that has no task is a twin in the quantized stream."""
        job = current_job()
        return self._is_paused or (job is not None and self._task_of(job) is None)

    def routing(self, block: ExpertBlock, counts: Mapping[int, list[int]]) -> None:
        for job, row in counts.items():
            for expert, count in zip(block.experts, row, strict=True):
                for matrix in expert.values() if count else ():
                    self.tokens[matrix.name][self._task_of(job) or ""] += count

    def kv(self, block: str, keys: torch.Tensor, values: torch.Tensor) -> KeysValues:
        if not self._is_off():
            seen = self.kv_amax.get(block, (0.0, 0.0))
            self.kv_amax[block] = (larger(peak(keys), seen[0]), larger(peak(values), seen[1]))
        return keys, values
