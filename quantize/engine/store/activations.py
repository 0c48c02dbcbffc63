"""Owns the activations between layers, and keeps them within a memory limit by offloading what is not in use.

A model's paused `forward` refers to its tensors too, so an offloaded tensor is emptied in place and filled again later.
Reading one without `borrow` raises. Each is written once, unless it changes.
"""

import math
import tempfile
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor
from torch.nn import Parameter

from quantize.engine.store.rows import Rows
from quantize.source.tensors import raw

_SMALLEST = 1024  # values; a tensor with fewer is not worth a file
_ALL = object()


@dataclass(eq=False)
class _Buffer:
    """A buffer is one storage, and the tensors that view it."""

    nbytes: int
    device: torch.device
    views: dict[int, Tensor] = field(default_factory=dict)
    keys: set[Hashable] = field(default_factory=set)
    borrowers: int = 0
    copy: Tensor | Path | None = None  # on the host, or on the disk
    versions: list[int] | None = None  # of the views, when they last equalled the copy
    geometry: list[tuple[int, torch.Size, tuple[int, ...]]] | None = None  # while it is offloaded


class ActivationStore:
    def __init__(self, limit: float = math.inf, folder: Path | None = None, host_limit: float = 0) -> None:
        """Offload what exceeds `limit`: from a GPU to the host, up to `host_limit`, and otherwise to `folder`."""
        self.limit, self._folder, self._host_free = limit, folder, host_limit
        self.spilled = 0  # bytes written so far
        # Tensors that others may read at any time, such as the model's own. They are never offloaded.
        self.shared: Callable[[], Iterable[Tensor]] = tuple
        self._values: dict[Hashable, tuple[Any, set[_Buffer]]] = {}
        self._by_view: dict[int, _Buffer] = {}
        self._resident: dict[int, _Buffer] = {}  # by storage, the latest used last
        self._cache: dict[Hashable, tuple[Any, list[int], int]] = {}
        self._used = 0
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    def put(self, key: Hashable, value: Any) -> None:
        """Store a tensor, or tuples, lists and mappings of tensors, in place of the key's earlier value."""
        tensors = tensors_in(value) if self.limit < math.inf else ()
        buffers = {self._track(tensor) for tensor in tensors if self._is_tracked(tensor)}
        _, earlier = self._values.get(key, (None, set()))
        self._values[key] = value, buffers
        for buffer in buffers:
            buffer.keys.add(key)
        self._release(key, earlier - buffers)
        self._free_memory()

    @contextmanager
    def borrow(self, key: Hashable, part: Any = _ALL) -> Iterator[Any]:
        """Yield the key's value, and hold it in memory meanwhile. Given a `part` of it, hold only that."""
        value, buffers = self._values[key]
        if part is not _ALL:
            buffers = buffers & {self._by_view.get(id(tensor)) for tensor in tensors_in(part)}
        for buffer in buffers:
            buffer.borrowers += 1
        try:
            self._free_memory(sum(buffer.nbytes for buffer in buffers if buffer.geometry))
            for buffer in buffers:
                self._load(buffer)
            yield value
        finally:
            for buffer in buffers:
                buffer.borrowers -= 1
        self._free_memory()

    def drop(self, key: Hashable) -> None:
        self._release(key, self._values.pop(key, (None, set()))[1])

    def cache(self, key: Hashable, value: Any) -> None:
        """Keep a value that can be computed again, for as long as memory is free. It is never offloaded."""
        self._uncache(key)
        tensors = list(tensors_in(value))
        if self._used + (size := sum(tensor.nbytes for tensor in tensors)) <= self.limit:
            self._cache[key] = value, [tensor._version for tensor in tensors], size
            self._used += size

    def cached(self, key: Hashable) -> Any:
        """Return a cached value, or None if it has been dropped or its reader has since changed it in place."""
        value, versions, _ = self._cache.get(key, (None, [], 0))
        return value if versions == [tensor._version for tensor in tensors_in(value)] else None

    def clear_cache(self, which: Callable[[Any], bool] = lambda key: True) -> None:
        for key in list(filter(which, self._cache)):
            self._uncache(key)

    def zeros(self, shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> Rows:
        size = math.prod(shape) * dtype.itemsize
        if not size or self._free_memory(size):
            return self._counted(Rows(torch.zeros(shape, dtype=dtype, device=device), device), size)
        if (on_host := self._on_host(shape, dtype, device)) is not None:
            return Rows(on_host.zero_(), device)
        self.spilled += size
        return Rows.in_file(self._file(), shape, dtype, device)

    def concatenate(self, parts: Iterable[Tensor], empty: Tensor) -> Rows:
        """Join the parts, taking one at a time. All are offloaded once one does not fit. `empty` is `[0, width]`."""
        held, file, count, size, is_on_device = [empty], None, 0, 0, True
        try:
            for part in parts:
                held.append(part)
                count += len(part)
                if is_on_device:
                    size, self._used = size + part.nbytes, self._used + part.nbytes
                    if part.numel() and not self._free_memory():
                        is_on_device, size, self._used = False, 0, self._used - size
                if not is_on_device:
                    held = [rows.cpu() for rows in held]
                    # Joining them takes their memory twice.
                    if not file and (empty.is_cpu or 2 * sum(rows.nbytes for rows in held) > self._host_free):
                        file = self._file()
                while file and held:
                    self.spilled += file.write(raw(held.pop(0)))
        finally:
            self._used -= size
        shape = (count, empty.shape[1])
        if file:
            return Rows.in_file(file, shape, empty.dtype, empty.device)
        if is_on_device:
            return self._counted(Rows(torch.cat(held), empty.device), size)
        return Rows(torch.cat(held, out=self._on_host(shape, empty.dtype, empty.device)), empty.device)

    def close(self) -> None:
        self.clear_cache()
        for key in list(self._values):
            self.drop(key)
        if self._scratch:
            self._scratch.cleanup()
            self._scratch = None

    def _counted(self, rows: Rows, size: int) -> Rows:
        self._used += size
        weakref.finalize(rows, self._give_back, size)
        return rows

    def _give_back(self, size: int) -> None:
        self._used -= size

    def _uncache(self, key: Hashable) -> None:
        self._used -= self._cache.pop(key, (None, [], 0))[2]

    def _is_tracked(self, tensor: Tensor) -> bool:
        is_activation = tensor.is_floating_point() and not tensor.requires_grad and not isinstance(tensor, Parameter)
        return id(tensor) in self._by_view or (is_activation and tensor.numel() >= _SMALLEST)

    def _track(self, tensor: Tensor) -> _Buffer:
        if (buffer := self._by_view.get(id(tensor))) is None:
            storage = tensor.untyped_storage()
            if (buffer := self._resident.get(storage._cdata)) is None:
                buffer = self._resident[storage._cdata] = _Buffer(storage.nbytes(), tensor.device)
                self._used += buffer.nbytes
            for view in (tensor, tensor._base):  # a view keeps its base, and so the memory, alive
                if view is not None and view.untyped_storage()._cdata == storage._cdata:
                    buffer.views[id(view)], self._by_view[id(view)] = view, buffer
        return buffer

    def _release(self, key: Hashable, buffers: Iterable[_Buffer]) -> None:
        for buffer in buffers:
            buffer.keys.discard(key)
            if not buffer.keys:
                self._forget(buffer)

    def _forget(self, buffer: _Buffer) -> None:
        if buffer.views and not buffer.geometry:
            self._used -= self._resident.pop(_storage_of(buffer)).nbytes
        for view in buffer.views:
            del self._by_view[view]
        if isinstance(buffer.copy, Path):
            buffer.copy.unlink(missing_ok=True)
        buffer.views, buffer.geometry, buffer.copy = {}, None, None

    def _free_memory(self, wanted: int = 0) -> bool:
        """Offload until `wanted` bytes fit, and say if they do. Batches take turns, so the last one used goes first."""
        while self._cache and self._used + wanted > self.limit:
            self._uncache(next(reversed(self._cache)))
        if self._used + wanted > self.limit:
            idle = [buffer for buffer in self._resident.values() if not buffer.borrowers]
            is_new = any(buffer.copy is None for buffer in idle)
            shared = {tensor.untyped_storage()._cdata for tensor in self.shared()} if is_new else set()
            while idle and self._used + wanted > self.limit:
                (self._forget if _storage_of(idle[-1]) in shared else self._offload)(idle.pop())
        return self._used + wanted <= self.limit

    def _offload(self, buffer: _Buffer) -> None:
        views = list(buffer.views.values())
        if buffer.versions != [view._version for view in views]:
            whole = torch.empty(0, dtype=torch.uint8, device=buffer.device).set_(views[0].untyped_storage())
            if buffer.copy is None:
                on_host = self._on_host(whole.shape, whole.dtype, buffer.device)
                buffer.copy = self._scratch_folder() / str(id(buffer)) if on_host is None else on_host
            if isinstance(buffer.copy, Path):
                self.spilled += buffer.copy.write_bytes(raw(whole.cpu()))
            else:
                buffer.copy.copy_(whole)
        self._used -= self._resident.pop(_storage_of(buffer)).nbytes
        buffer.geometry = [(int(view.storage_offset()), view.shape, view.stride()) for view in views]
        for view in views:
            view.set_()  # type: ignore[call-overload]

    def _load(self, buffer: _Buffer) -> None:
        if buffer.geometry and buffer.copy is not None:
            whole = _read(buffer.copy, buffer.nbytes) if isinstance(buffer.copy, Path) else buffer.copy
            storage = whole.to(buffer.device).untyped_storage()
            for view, geometry in zip(buffer.views.values(), buffer.geometry, strict=True):
                view.set_(storage, *geometry)
            buffer.geometry, buffer.versions = None, [view._version for view in buffer.views.values()]
            self._used += buffer.nbytes
        if buffer.views:
            self._resident.pop(_storage_of(buffer), None)
            self._resident[_storage_of(buffer)] = buffer

    def _on_host(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor | None:
        size = math.prod(shape) * dtype.itemsize
        if device.type == "cpu" or size > self._host_free:
            return None
        self._host_free -= size
        values = torch.empty(shape, dtype=dtype, device="cpu", pin_memory=torch.cuda.is_available())
        weakref.finalize(values, self._give_back_on_host, size)
        return values

    def _give_back_on_host(self, size: int) -> None:
        self._host_free += size

    def _file(self) -> IO[bytes]:
        return tempfile.TemporaryFile(dir=self._scratch_folder())

    def _scratch_folder(self) -> Path:
        self._scratch = self._scratch or tempfile.TemporaryDirectory(prefix="spill-", dir=self._folder)
        return Path(self._scratch.name)


def _read(path: Path, size: int) -> Tensor:
    values = torch.empty(size, dtype=torch.uint8)
    with path.open("rb") as file:
        file.readinto(raw(values))
    return values


def _storage_of(buffer: _Buffer) -> int:
    return next(iter(buffer.views.values())).untyped_storage()._cdata


def tensors_in(value: Any, depth: int = 4) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, tuple | list | Mapping):
        for child in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(child, depth - 1)
