"""Holds the tokens of all of a rank's batches as one array, which experts read and add to by scattered rows."""

import math
import mmap
import os
from typing import IO

import torch
from torch import Tensor

from quantize.source.tensors import moved

_ROWS_AT_ONCE = 2048


class Rows:
    """The `[tokens, width]` values lie on a device or in a mapped file. They go in and come out on the device."""

    def __init__(self, values: Tensor, device: torch.device, mapped: mmap.mmap | None = None) -> None:
        self._values, self.device, self._mapped = values, device, mapped

    @staticmethod
    def in_file(file: IO[bytes], shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> "Rows":
        """Map what the file holds, followed by zeros, and close the file."""
        size = math.prod(shape) * dtype.itemsize
        with file:
            file.flush()
            if hasattr(os, "posix_fallocate"):  # a full disk is then an error now, and not a signal later
                os.posix_fallocate(file.fileno(), 0, size)
            file.truncate(size)
            mapped = mmap.mmap(file.fileno(), size)
        return Rows(torch.frombuffer(mapped, dtype=dtype).view(shape), device, mapped)

    def __len__(self) -> int:
        return len(self._values)

    def take(self, rows: Tensor) -> Tensor:
        if self._mapped is None:
            return moved(self._values.index_select(0, rows.to(self._values.device)), self.device)
        parts = []
        for some in rows.cpu().split(_ROWS_AT_ONCE):
            parts.append(self._values.index_select(0, some))
            self._forget()
        return moved(torch.cat(parts), self.device)

    def span(self, rows: slice, dtype: torch.dtype) -> Tensor:
        """Return a copy of a run of rows."""
        values = self._values[rows].to(self.device, dtype, copy=True)
        self._forget()
        return values

    def add(self, rows: Tensor, values: Tensor) -> None:
        for some, part in zip(rows.split(_ROWS_AT_ONCE), values.split(_ROWS_AT_ONCE), strict=True):
            self._values.index_add_(0, some.to(self._values.device), part.to(self._values))
            self._forget()

    def _forget(self) -> None:
        """Release the mapped pages. They stay in the system's cache, but no longer count as this process's memory."""
        if self._mapped is not None and hasattr(mmap, "MADV_DONTNEED"):
            self._mapped.madvise(mmap.MADV_DONTNEED)
