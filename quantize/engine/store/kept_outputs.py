"""Keeps every layer's output for a few samples of a pass, so that a backward sweep need not run them forward again."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantize.engine.store.activations import ActivationStore


class Excerpt(NamedTuple):
    """The first `length` positions of a sample of a batch."""

    batch: int
    sample: int
    length: int


class KeptOutputs:
    def __init__(self, wanted: Sequence[Sequence[Excerpt]], store: ActivationStore) -> None:
        """`wanted` has, for each batch of the backward sweep, where its samples lie in the pass that is watched."""
        self._wanted, self._store = wanted, store
        self._by_batch = defaultdict(list)
        for excerpt in (excerpt for excerpts in wanted for excerpt in excerpts):
            self._by_batch[excerpt.batch].append(excerpt)
        self._counts, self._is_plain = Counter[int](), True

    def add(self, batch: int, shape: torch.Size, output: Any, side_state: Mapping[int, Any]) -> None:
        """Take in the next layer's output for a batch whose token ids have this `shape`."""
        self._is_plain &= isinstance(output, Tensor) and output.shape[:-1] == shape and not side_state
        for excerpt in self._by_batch.get(batch, ()) if self._is_plain else ():
            self._store.put((excerpt, self._counts[batch]), output[excerpt.sample, : excerpt.length].clone())
        self._counts[batch] += 1

    @property
    def layers(self) -> int:
        """How many outputs each sample has. It is 0 if some are missing, or if layers hand on more than those."""
        counts = {self._counts[batch] for batch in self._by_batch}
        return counts.pop() if self._is_plain and len(counts) == 1 else 0

    def take(self, batch: int, layer: int) -> Tensor:
        """Give up a layer's output for a batch of the backward sweep."""
        rows = []
        for excerpt in self._wanted[batch]:
            with self._store.borrow((excerpt, layer)) as kept:
                rows.append(kept.clone())
            self._store.drop((excerpt, layer))
        return torch.stack(rows)
