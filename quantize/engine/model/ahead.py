"""Reads the weights that are needed next in a thread, and copies them to a GPU, while the current ones compute.

Only tensors that are used as they are stored go to the GPU ahead. Decoding and merging are left to the caller's thread,
whose settings they depend on.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, partial

import torch
from torch import Tensor

from quantize.engine.copies import Lane, lane
from quantize.engine.model.binding import Binding
from quantize.engine.model.experts import ExpertBlock, Read
from quantize.engine.model.meta_model import MetaModel
from quantize.source.derived import Fetched
from quantize.source.matrices import Matrix
from quantize.source.tensors import Stored
from quantize.source.weights import Weights, fetch


class UnitAhead:
    """Holds one unit's tensors before the unit's turn."""

    def __init__(self, meta_model: MetaModel) -> None:
        self._meta_model, self._thread = meta_model, ThreadPoolExecutor(1)
        self._bindings: Sequence[Binding] = ()
        self._coming: dict[str, Future[Fetched]] = {}

    def start(self, bindings: Sequence[Binding]) -> None:
        """Begin to load a unit onto a GPU. A CPU would hold a second layer for it, and a rolling source more shards."""
        meta_model = self._meta_model
        if meta_model.device.type == "cuda" and not meta_model.weights.is_rolling:
            beside, self._bindings = lane(meta_model.device, "weights"), bindings
            unconverted = (binding for binding in bindings if binding.converter is None)
            self._coming = {each.targets[0]: self._thread.submit(self._fetch, beside, each) for each in unconverted}

    def take(self, bindings: Sequence[Binding]) -> dict[str, Fetched]:
        """Return the tensors for `MetaModel.fill`, or none if another unit was started, or none was."""
        if bindings is not self._bindings:
            return {}
        coming, self._coming = self._coming, {}
        return {name: fetched.result() for name, fetched in coming.items()}

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)
        self._coming = {}

    def _fetch(self, beside: Lane, binding: Binding) -> Fetched:
        if self._meta_model.is_plain(binding):
            return _brought(beside, partial(self._meta_model.read_plain, binding))
        return fetch(self._meta_model.weights.tensors[binding.source])


def _brought(beside: Lane, copy: Callable[[], Tensor]) -> Fetched:
    arriving = beside.bring(copy)
    return lambda device: arriving.take()


def read_ahead(
    weights: Weights, block: ExpertBlock, indices: Sequence[int], device: torch.device
) -> Iterator[tuple[int, Read]]:
    """Yield each expert with a reader that holds its weights, while the next one's are on their way."""
    beside = lane(device, "weights") if device.type == "cuda" else None

    def start(matrix: Matrix) -> Fetched:
        fetched, is_stored = weights.fetch(matrix), isinstance(weights.tensors[matrix.tensor], Stored)
        return _brought(beside, partial(fetched, device)) if beside and is_stored else fetched

    def load(index: int) -> dict[Matrix, Fetched]:
        return {matrix: start(matrix) for matrix in block.experts[index].values()}

    with ThreadPoolExecutor(1) as pool:
        coming = [pool.submit(load, index) for index in indices[:1]]
        for position, index in enumerate(indices):
            fetched = coming.pop().result()
            coming += [pool.submit(load, following) for following in indices[position + 1 : position + 2]]
            read = cache(lambda matrix, fetched=fetched: fetched.pop(matrix)(device))
            yield index, read
            fetched.clear()
            read.cache_clear()
