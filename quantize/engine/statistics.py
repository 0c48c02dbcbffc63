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


@dataclass
class Seen:
    """Both are None until a token comes."""

    moments: Moments | None = None
    peaks: torch.Tensor | None = None  # of each channel


class Statistics(Taps):
    def __init__(self, task_of: Callable[[int | None], str | None]) -> None:
        """`task_of` names the task of a job. Experts run outside any one job, and are counted by `routing`."""
        self._task_of = task_of
        self._watched: dict[str, Seen] = {}
        self._fixed: set[str] = set()
        self._is_paused = False
        self.input_amax: dict[str, float] = {}
        self.kv_amax: dict[str, tuple[float, float]] = {}
        self.tokens: Mapping[str, Counter[str]] = defaultdict(Counter)

    def watch(self, matrix: str) -> None:
        self._watched.setdefault(matrix, Seen())

    def take(self, matrix: str) -> Seen | None:
        """What a watched matrix has seen, once; its moments are large."""
        return self._watched.pop(matrix, None)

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

    def input(self, matrix: str, x: torch.Tensor) -> torch.Tensor:
        if self._is_paused or not x.numel():
            return x
        rows = x.detach().reshape(-1, x.shape[-1])
        if matrix not in self._fixed:
            self.input_amax[matrix] = larger(peak(rows), self.input_amax.get(matrix, 0.0))
        if (task := self._task_of(current_job())) is not None:
            self.tokens[matrix][task] += len(rows)
        if seen := self._watched.get(matrix):
            with torch.autocast(x.device.type, enabled=False):  # a user's loop may have it on
                moments, peaks = Moments.of(rows), rows.abs().amax(0).float()
            seen.moments = moments if seen.moments is None else seen.moments + moments
            seen.peaks = peaks if seen.peaks is None else torch.maximum(seen.peaks, peaks)
        return x

    def routing(self, block: ExpertBlock, counts: Mapping[int, list[int]]) -> None:
        for job, row in counts.items():
            for expert, count in zip(block.experts, row, strict=True):
                for matrix in expert.values() if count else ():
                    self.tokens[matrix.name][self._task_of(job) or ""] += count

    def kv(self, block: str, keys: torch.Tensor, values: torch.Tensor) -> KeysValues:
        if not self._is_paused:
            seen = self.kv_amax.get(block, (0.0, 0.0))
            self.kv_amax[block] = (larger(peak(keys), seen[0]), larger(peak(values), seen[1]))
        return keys, values
