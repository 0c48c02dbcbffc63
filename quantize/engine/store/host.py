"""Keeps a GPU's tensors in the host's memory, within a limit.

torch rounds each pinned allocation up to a power of two, and never gives it back to the system. So pinned memory is
taken only in pages of one such size, which are counted for good and used again.
"""

import math
import weakref
from functools import partial

import torch
from torch import Tensor

from quantize.engine.copies import Arriving, lane

_PAGE = 2**21  # bytes


class HostCopy:
    """Holds the bytes of a GPU's tensor in pinned pages. One lane does all its copies, so none overtakes another."""

    def __init__(self, pages: list[Tensor], size: int, device: torch.device) -> None:
        self._parts = [page[: size - number * _PAGE] for number, page in enumerate(pages)]
        self._size, self._device, self._lane = size, device, lane(device, "activations")
        self._written: torch.cuda.Event | None = None

    def write(self, values: Tensor) -> None:
        """Start to copy the bytes `values`, which must not change afterwards."""
        self._written = self._lane.send(values, self._copy_from)

    def bring(self) -> Arriving:
        """Start to copy the bytes back to the GPU."""
        return self._lane.bring(self._copy_back)

    def read(self) -> Tensor:
        """Wait for `write` to end, and return the bytes on the host."""
        assert self._written
        self._written.synchronize()
        return torch.cat(self._parts)

    def _copy_from(self, values: Tensor) -> None:
        for part, piece in zip(self._parts, values.split(_PAGE), strict=True):
            part.copy_(piece, non_blocking=True)

    def _copy_back(self) -> Tensor:
        values = torch.empty(self._size, dtype=torch.uint8, device=self._device)
        for part, piece in zip(self._parts, values.split(_PAGE), strict=True):
            piece.copy_(part, non_blocking=True)
        return values


class HostMemory:
    def __init__(self, limit: float) -> None:
        self.limit, self.untaken = limit, limit
        self._idle: list[Tensor] = []  # pages

    def copy_of(self, size: int, device: torch.device, leaving: float = 0) -> HostCopy | None:
        """Return room for `size` bytes of a GPU, or None unless there is that much and `leaving` more."""
        count = math.ceil(size / _PAGE)
        if device.type == "cpu" or not size or count * _PAGE + leaving > self.untaken + len(self._idle) * _PAGE:
            return None
        pages = [self._idle.pop() if self._idle else self._new_page() for _ in range(count)]
        weakref.finalize(copy := HostCopy(pages, size, device), self._idle.extend, pages)
        return copy

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor | None:
        """Return a tensor that is not pinned, for rows that the host gathers for a GPU, or None if there is no room."""
        size = math.prod(shape) * dtype.itemsize
        if device.type == "cpu" or size > self.untaken:
            return None
        self.untaken -= size
        weakref.finalize(values := torch.empty(shape, dtype=dtype, device="cpu"), partial(self._give_back, size))
        return values

    def _new_page(self) -> Tensor:
        self.untaken -= _PAGE
        return torch.empty(_PAGE, dtype=torch.uint8, device="cpu", pin_memory=True)

    def _give_back(self, size: int) -> None:
        self.untaken += size
