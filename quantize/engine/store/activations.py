"""Owns the activations between layers, and keeps them within a memory limit by offloading what is not in use.

A model's paused `forward` refers to its tensors too, so an offloaded tensor is emptied in place and filled again later.
Reading one without `borrow` raises. Each is written once, unless it changes. Copies between a GPU and the host run
beside the computing, and `prefetch` starts them before they are needed.
"""

import math
import tempfile
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor
from torch.nn import Parameter

from quantize.engine.copies import Arriving
from quantize.engine.store.host import HostCopy, HostMemory
from quantize.engine.store.rows import Rows
from quantize.source.tensors import moved, raw

_SMALLEST = 1024  # values; a tensor with fewer is not worth a file
_ALL = object()
_PREFETCHES = 8  # that are kept until they are borrowed: for each of two streams, its pass and a few of its values


@dataclass(frozen=True)
class Snapshot:
    """A snapshot is a copy of a tensor, which another thread may read while the tensor changes or goes."""

    read: Callable[[], Tensor]  # gives it on the CPU
    is_counted: bool  # in the host's limit


@dataclass(eq=False)
class _Buffer:
    """A buffer is one storage, and the tensors that view it."""

    nbytes: int
    device: torch.device
    views: dict[int, Tensor] = field(default_factory=dict)
    keys: set[Hashable] = field(default_factory=set)
    borrowers: int = 0
    copy: HostCopy | Path | None = None
    arriving: Arriving | None = None  # the copy, on its way back
    versions: list[int] | None = None  # of the views, when they last equalled the copy
    geometry: list[tuple[int, torch.Size, tuple[int, ...]]] | None = None  # while it is offloaded


class ActivationStore:
    def __init__(self, limit: float = math.inf, folder: Path | None = None, host_limit: float = 0) -> None:
        """Offload what exceeds `limit`: from a GPU to the host, up to `host_limit`, and otherwise to `folder`."""
        self.limit, self._folder, self._host = limit, folder, HostMemory(host_limit)
        self.spilled = 0  # bytes written so far
        # Tensors that others may read at any time, such as the model's own. They are never offloaded.
        self.shared: Callable[[], Iterable[Tensor]] = tuple
        # Which pass comes after which. To borrow `(pass, ...)` prefetches the same of the next one.
        self.turns: Mapping[Any, Hashable] = {}
        self._values: dict[Hashable, tuple[Any, set[_Buffer]]] = {}
        self._by_view: dict[int, _Buffer] = {}
        self._resident: dict[int, _Buffer] = {}  # by storage, the latest used last
        self._cache: dict[Hashable, tuple[Any, list[int], int]] = {}
        self._used = 0
        self._prefetched: deque[list[_Buffer]] = deque()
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
        value, buffers = self._values[key][0], self._buffers(key, part)
        for buffer in buffers:
            buffer.borrowers += 1
        try:
            self._free_memory(sum(buffer.nbytes for buffer in buffers if buffer.geometry))
            for buffer in buffers:
                self._load(buffer)
            if isinstance(key, tuple) and key[0] in self.turns:
                self.prefetch((self.turns[key[0]], *key[1:]))
            yield value
        finally:
            for buffer in buffers:
                buffer.borrowers -= 1
        self._free_memory()

    def prefetch(self, key: Hashable, part: Any = _ALL) -> None:
        """Start to copy back from the host what `borrow` will soon be asked for. The limit does not count it yet."""
        started = []
        for buffer in self._buffers(key, part) if key in self._values else ():
            if buffer.geometry and isinstance(buffer.copy, HostCopy) and not buffer.arriving:
                buffer.arriving = buffer.copy.bring()
                started.append(buffer)
        if started:
            earlier = (
                [buffer for buffer in some if buffer.arriving and buffer not in started] for some in self._prefetched
            )
            self._prefetched = deque([*filter(None, earlier), started])
            for unused in self._prefetched.popleft() if len(self._prefetched) > _PREFETCHES else ():
                unused.arriving = None

    def snapshot(self, tensor: Tensor) -> Snapshot:
        """Copy a tensor to the host. A GPU is not waited for while half of the host's limit is free."""
        own, dtype, shape = tensor.detach().clone(memory_format=torch.contiguous_format), tensor.dtype, tensor.shape
        if (copy := self._host.copy_of(own.nbytes, own.device, leaving=self._host.limit / 2)) is None:
            return Snapshot(own.cpu().detach, is_counted=False)
        copy.write(own.view(-1).view(torch.uint8))
        return Snapshot(lambda: copy.read().view(dtype).view(shape), is_counted=True)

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
        if (on_host := self._host.empty(shape, dtype, device)) is not None:
            return Rows(on_host.zero_(), device)
        self.spilled += size
        return Rows.in_file(self._file(), shape, dtype, device)

    def concatenate(self, parts: Iterable[Tensor], empty: Tensor, spare: int = 0) -> Rows:
        """Join the parts, taking one at a time. `empty` is `[0, width]`.

        All are offloaded once one does not fit with `spare` more bytes for each of their values.
        """
        held, file, count, size, is_on_device = [empty], None, 0, 0, True
        try:
            for part in parts:
                held.append(part)
                count += len(part)
                if is_on_device:
                    size, self._used = size + part.nbytes, self._used + part.nbytes
                    if part.numel() and not self._free_memory(spare * count * empty.shape[1]):
                        is_on_device, size, self._used = False, 0, self._used - size
                if not is_on_device:
                    held = [rows.cpu() for rows in held]
                    # Joining them takes their memory twice.
                    if not file and (empty.is_cpu or 2 * sum(rows.nbytes for rows in held) > self._host.untaken):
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
        return Rows(torch.cat(held, out=self._host.empty(shape, empty.dtype, empty.device)), empty.device)

    def close(self) -> None:
        self.clear_cache()
        for key in list(self._values):
            self.drop(key)
        if self._scratch:
            self._scratch.cleanup()
            self._scratch = None

    def _buffers(self, key: Hashable, part: Any) -> set[_Buffer]:
        buffers = self._values[key][1]
        return buffers if part is _ALL else buffers & {self._by_view.get(id(tensor)) for tensor in tensors_in(part)}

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
        buffer.views, buffer.geometry, buffer.copy, buffer.arriving = {}, None, None, None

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
                on_host = self._host.copy_of(buffer.nbytes, buffer.device)
                buffer.copy = on_host or self._scratch_folder() / str(id(buffer))
            if isinstance(buffer.copy, Path):
                self.spilled += buffer.copy.write_bytes(raw(whole.cpu()))
            else:
                buffer.copy.write(whole)
        self._used -= self._resident.pop(_storage_of(buffer)).nbytes
        buffer.geometry = [(int(view.storage_offset()), view.shape, view.stride()) for view in views]
        for view in views:
            view.set_()  # type: ignore[call-overload]

    def _load(self, buffer: _Buffer) -> None:
        if buffer.geometry and buffer.copy is not None:
            if isinstance(buffer.copy, Path):
                whole = moved(_read(buffer.copy, buffer.nbytes), buffer.device)
            else:
                whole, buffer.arriving = (buffer.arriving or buffer.copy.bring()).take(), None
            storage = whole.untyped_storage()
            for view, geometry in zip(buffer.views.values(), buffer.geometry, strict=True):
                view.set_(storage, *geometry)
            buffer.geometry, buffer.versions = None, [view._version for view in buffer.views.values()]
            self._used += buffer.nbytes
        if buffer.views:
            self._resident.pop(_storage_of(buffer), None)
            self._resident[_storage_of(buffer)] = buffer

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
