"""Keeps activations within a memory limit, by moving what is not in use to disk."""

import math
import mmap
import os
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor, UntypedStorage

from quantize.source.tensors import raw

_IN_USE = 2  # a job and its twin
_ROWS_AT_ONCE = 2048


class Rows:
    """A [tokens, width] array of zeros, on a device or in a file. Values go in and come out on the device."""

    def __init__(
        self, shape: tuple[int, int], dtype: torch.dtype, device: torch.device, file: IO[bytes] | None
    ) -> None:
        self.device, self._map = device, None
        if file is None:
            self._values = torch.zeros(shape, dtype=dtype, device=device)
            return
        size = math.prod(shape) * dtype.itemsize
        with file:
            if hasattr(os, "posix_fallocate"):  # a full disk is then an error now, and not a signal later
                os.posix_fallocate(file.fileno(), 0, size)
            file.truncate(size)
            self._map = mmap.mmap(file.fileno(), size)
        self._values = torch.frombuffer(self._map, dtype=dtype).view(shape)

    def take(self, rows: Tensor) -> Tensor:
        if self._map is None:
            return self._values.index_select(0, rows)
        parts = [self._values.new_empty(0, self._values.shape[1])]
        for some in rows.cpu().split(_ROWS_AT_ONCE):
            parts.append(self._values.index_select(0, some))
            self._forget()
        return torch.cat(parts).to(self.device)

    def add(self, rows: Tensor, values: Tensor) -> None:
        for some, part in zip(rows.split(_ROWS_AT_ONCE), values.split(_ROWS_AT_ONCE), strict=True):
            self._values.index_add_(0, some.to(self._values.device), part.to(self._values))
            self._forget()

    @contextmanager
    def part(self, rows: slice) -> Iterator[Tensor]:
        """A run of rows, to read or to change."""
        stored = self._values[rows]
        values = stored.to(self.device)
        yield values
        if values is not stored:
            stored.copy_(values)
        self._forget()

    def _forget(self) -> None:
        """The pages stay in the system's cache, which can give them up, but no longer count as this process's."""
        if self._map is not None and hasattr(mmap, "MADV_DONTNEED"):
            self._map.madvise(mmap.MADV_DONTNEED)


class Shelf:
    """A paused job's tensors are emptied in place, under every view of them. `fetch` a job before using any."""

    def __init__(self, limit: float = math.inf, folder: Path | None = None) -> None:
        self.limit, self._folder = limit, folder
        self.spilled = 0  # bytes written so far
        self._smallest: Mapping[int, int] = {}
        self._foreign: Callable[[], Iterable[Tensor]] = tuple
        self._held: dict[int, dict[object, dict[int, UntypedStorage]]] = defaultdict(dict)
        self._present: dict[int, int] = {}  # bytes by job, the latest used last
        self._away: dict[int, tuple[str, list[tuple[UntypedStorage, int]]]] = {}
        self._in_rows = 0
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def serve(self, smallest: Mapping[int, int], foreign: Callable[[], Iterable[Tensor]]) -> None:
        """Only tensors of `smallest[job]` elements or more are moved, and never a `foreign` one."""
        self._smallest, self._foreign = smallest, foreign

    def hold(self, job: int, holder: object, values: Iterable[Any]) -> None:
        """Say what `holder` now keeps of a job that has just been fetched."""
        if self.limit == math.inf:
            return
        large = (t for t in _tensors(values) if t.is_floating_point() and t.numel() >= self._smallest[job])
        storages = (tensor.untyped_storage() for tensor in large if not isinstance(tensor, torch.nn.Parameter))
        self._held[job][holder] = {storage._cdata: storage for storage in storages}
        self._present[job] = sum(storage.nbytes() for storage in self._storages(job).values())
        self._make_room()

    def drop(self, job: int, holder: object) -> None:
        self._held[job].pop(holder, None)

    def fetch(self, job: int) -> None:
        if job in self._away:
            path, storages = self._away.pop(job)
            with Path(path).open("rb") as file:
                for storage, size in storages:
                    values = torch.empty(size, dtype=torch.uint8)
                    file.readinto(raw(values))
                    _swap(storage, values.to(storage.device).untyped_storage())
            Path(path).unlink()
            self._present[job] = sum(size for _, size in storages)
        self._present[job] = self._present.pop(job, 0)
        self._make_room()

    def rows(self, shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> Rows:
        """Scattered rows are read more often than paused jobs are, so they come first."""
        size = math.prod(shape) * dtype.itemsize
        if size and self._in_rows + size > self.limit:
            self.spilled += size
            return Rows(shape, dtype, device, tempfile.TemporaryFile(dir=self._scratch_folder()))
        self._in_rows += size
        self._make_room()
        rows = Rows(shape, dtype, device, None)
        weakref.finalize(rows, self._give_back, size)
        return rows

    def close(self) -> None:
        for state in (self._held, self._present, self._away):
            state.clear()
        if self._scratch:
            self._scratch.cleanup()
            self._scratch = None

    def _give_back(self, size: int) -> None:
        self._in_rows -= size

    def _storages(self, job: int) -> dict[int, UntypedStorage]:
        return {key: storage for held in self._held[job].values() for key, storage in held.items()}

    def _make_room(self) -> None:
        # Jobs take turns, so the one used last is needed latest.
        while self._in_rows + sum(self._present.values()) > self.limit and len(self._present) > _IN_USE:
            self._stow(list(self._present)[-1 - _IN_USE])

    def _stow(self, job: int) -> None:
        del self._present[job]
        others = {tensor.untyped_storage()._cdata for tensor in self._foreign()}
        others.update(
            key for other in self._held if other != job for held in self._held[other].values() for key in held
        )
        storages = [(one, one.nbytes()) for key, one in self._storages(job).items() if key not in others]
        path = f"{self._scratch_folder()}/{job}"
        with Path(path).open("wb") as file:
            for storage, size in storages:
                file.write(raw(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).cpu()))
                self.spilled += size
        for storage, _ in storages:
            _swap(storage, UntypedStorage(0, device=storage.device))
        self._away[job] = path, storages

    def _scratch_folder(self) -> str:
        self._scratch = self._scratch or tempfile.TemporaryDirectory(prefix="spill-", dir=self._folder)
        return self._scratch.name


def _swap(storage: Any, other: UntypedStorage) -> None:
    """Unlike `resize_`, this also works on memory that numpy has seen."""
    storage._swap_data_ptr_(other)


def _tensors(values: Iterable[Any], depth: int = 3) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif depth and isinstance(value, tuple | list | dict):
            yield from _tensors(value.values() if isinstance(value, dict) else value, depth - 1)
