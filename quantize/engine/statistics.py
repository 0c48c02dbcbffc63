"""What calibration passes record: each matrix's tokens by task, and the ranges of inputs and of the KV cache."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import torch

from quantize.engine.experts import ExpertBlock
from quantize.engine.lockstep import current_job
from quantize.engine.taps import KeysValues, Taps
from quantize.source.tensors import larger, peak


class Statistics(Taps):
    def __init__(self, tasks: Sequence[str]) -> None:
        """`tasks` names the task of each batch."""
        self._tasks = tasks
        self.input_amax: dict[str, float] = {}
        self.kv_amax: dict[str, tuple[float, float]] = {}
        self.tokens: Mapping[str, Counter[str]] = defaultdict(Counter)

    def input(self, matrix: str, x: torch.Tensor) -> torch.Tensor:
        self.input_amax[matrix] = larger(peak(x), self.input_amax.get(matrix, 0.0))
        if (job := current_job()) is not None:  # experts run outside any one job, and are counted by `routing`
            self.tokens[matrix][self._tasks[job]] += x.shape[:-1].numel()
        return x

    def routing(self, block: ExpertBlock, counts: Mapping[int, list[int]]) -> None:
        for job, row in counts.items():
            for expert, count in zip(block.experts, row, strict=True):
                for matrix in expert.values() if count else ():
                    self.tokens[matrix.name][self._tasks[job]] += count

    def kv(self, block: str, keys: torch.Tensor, values: torch.Tensor) -> KeysValues:
        seen = self.kv_amax.get(block, (0.0, 0.0))
        self.kv_amax[block] = (larger(peak(keys), seen[0]), larger(peak(values), seen[1]))
        return keys, values
