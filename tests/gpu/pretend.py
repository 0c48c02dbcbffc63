"""A pretend GPU: CPU tensors that say that they are on "cuda", and that keep CUDA's rules about devices.

It finds tensors on the wrong device or stream, and counts waits for the GPU and copies to and from it. It knows nothing
of CUDA's own arithmetic.
"""

import sys
import threading
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.gpu.pretend_streams import ANSWERS, COMPUTING, CUDA, local

_ROOT = f"{Path(__file__).parents[2]}/"
_PACKAGES = (f"{_ROOT}quantize/", f"{_ROOT}calibrators/")
_PROPERTIES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
_WAITING = {"item", "tolist", "nonzero", "unique", "equal", "allclose", "__bool__", "__float__", "__int__", "__index__"}
_WAITING |= {"bincount", "masked_select"}
_MOVING = {"to", "cpu", "cuda", "type_as"}
_MIXING = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "reshape_as"}


class Copy(NamedTuple):
    """One copy between the host and the GPU."""

    to_gpu: bool
    dtype: torch.dtype
    nbytes: int
    is_blocking: bool  # it was asked to be, or the host's side is not pinned
    is_beside: bool  # it is on another stream than the one that computes


def _tensors(value):
    if isinstance(value, Tensor):
        return [value]
    return [tensor for part in value for tensor in _tensors(part)] if isinstance(value, list | tuple) else []


def _on_gpu(tensor):
    return hasattr(tensor.untyped_storage(), "on_pretend_gpu")


def _mark(result):
    for tensor in _tensors(result):
        if not tensor.is_meta and not _on_gpu(tensor):
            storage = tensor.untyped_storage()
            storage.on_pretend_gpu, storage.streams = True, {local.stream}
            local.stream.write(storage)
    return result


def _use(tensors, name):
    for tensor in filter(_on_gpu, tensors):
        local.stream.use(tensor.untyped_storage(), name)


def _site():
    """Return the file and line of the innermost call in the product's code."""
    frame = sys._getframe()
    while frame.f_back and not frame.f_code.co_filename.startswith(_PACKAGES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename.removeprefix(_ROOT)}:{frame.f_lineno}"


def _is_gpu(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


class PretendGpu(TorchFunctionMode):
    """Each thread has one. `waits` and `sites` are the thread's own; `copies` and `pinned` are those of all."""

    def __init__(self, main=None):
        super().__init__()
        self.waits, self.sites = 0, Counter()
        self.copies, self.pinned = (main.copies, main.pinned) if main else ([], [])  # the latter in bytes
        local.on_wait = self._wait

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            field = getattr(function.__self__, "__name__", "")
            return _PROPERTIES[field] if field in _PROPERTIES and _on_gpu(args[0]) else function(*args)
        if name in _MOVING:
            return self._move(name, *args, **kwargs)
        if function is torch.device or name == "_parse_to":
            return function(*args, **kwargs)
        if name == "record_stream":
            return args[0].untyped_storage().streams.add(args[1])
        if name == "pin_memory" or kwargs.pop("pin_memory", False):
            return self._pin(args[0].clone() if name == "pin_memory" else function(*args, **kwargs))
        tensors = _tensors([args, *kwargs.values()])
        _use(tensors, name)
        on_gpu = any(map(_on_gpu, tensors))
        if kwargs.get("device") is not None:
            on_gpu = _is_gpu(kwargs["device"])
            kwargs["device"] = "cpu" if on_gpu else kwargs["device"]
        elif on_gpu:
            self._check(name, args, tensors)
        is_masked = name == "__getitem__" and any(i.dtype == torch.bool and _on_gpu(i) for i in _tensors(args[1]))
        result = function(*args, **kwargs)
        if on_gpu and (name in _WAITING or is_masked or (name in ("tensor", "new_tensor") and result.numel())):
            self._wait()
        if on_gpu and name in ("copy_", "__setitem__"):
            self._assign(args[0], args[1 if name == "copy_" else 2], kwargs.get("non_blocking", False))
        if name == "as_tensor" and tensors and on_gpu != _on_gpu(result):
            result = result.clone()
        return _mark(result) if on_gpu and name not in _MIXING else result

    def _wait(self):
        self.waits += 1
        self.sites[_site()] += 1

    def _pin(self, tensor):
        tensor.untyped_storage().pinned = True
        self.pinned.append(tensor.nbytes)
        return tensor

    def _assign(self, target, values, non_blocking):
        if _on_gpu(target):
            local.stream.write(target.untyped_storage())
        if isinstance(values, Tensor) and values.ndim and _on_gpu(target) != _on_gpu(values):
            self._cross(values, target, non_blocking)

    def _cross(self, values, target, non_blocking):
        to_gpu = not _on_gpu(values)
        is_pinned = hasattr((values if to_gpu else target).untyped_storage(), "pinned")
        is_blocking, is_beside = not (non_blocking and is_pinned), local.stream is not COMPUTING
        self.copies.append(Copy(to_gpu, values.dtype, values.nbytes, is_blocking, is_beside))
        if not non_blocking:
            self._wait()

    def _check(self, name, args, tensors):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert a tensor on the pretend GPU to numpy")
        if name in ("__getitem__", "__setitem__") and _on_gpu(args[0]):
            # Indices may be on the CPU, and so may the values of a slice.
            tensors = _tensors(args[2:]) if _tensors(args[1]) else []
        elif name == "__setitem__" and not _tensors(args[1]):
            return
        if name not in _MIXING and any(not _on_gpu(tensor) and tensor.ndim for tensor in tensors):
            raise RuntimeError(f"{name} got tensors on both the CPU and the pretend GPU")

    def _move(self, name, tensor, *args, **kwargs):
        copy = kwargs.pop("copy", False)
        if name in ("cpu", "cuda"):
            device, dtype, non_blocking = name, None, kwargs.get("non_blocking", False)
        elif args and isinstance(args[0], Tensor):
            device, dtype, non_blocking = CUDA if _on_gpu(args[0]) else args[0].device, args[0].dtype, False
        else:
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
        to_gpu = _on_gpu(tensor) if device is None else _is_gpu(device)
        crosses = to_gpu != _on_gpu(tensor)
        _use([tensor], name)
        moved = tensor.to("cpu" if to_gpu else device, dtype, copy=copy or crosses)
        if crosses:
            self._cross(tensor, moved, non_blocking)
        return _mark(moved) if to_gpu else moved


@contextmanager
def pretend_gpu():
    """Pretend to have a GPU inside this context, also in the threads that start meanwhile."""
    start, main = threading.Thread._bootstrap_inner, PretendGpu()

    def start_pretending(thread):
        with PretendGpu(main):
            start(thread)

    answers = {
        "device_count": lambda: 1,
        "mem_get_info": lambda device=None: (2**33, 2**33),
        "get_device_name": lambda device=None: "a pretend GPU",
        "synchronize": lambda device=None: None,
        "set_device": lambda device: None,
        "device": lambda device: nullcontext(),
        "device_of": lambda tensor: nullcontext(),
    }
    with ExitStack() as stack:
        stack.enter_context(mock.patch.multiple(torch.cuda, **answers, **ANSWERS))
        stack.enter_context(mock.patch.object(threading.Thread, "_bootstrap_inner", start_pretending))
        yield stack.enter_context(main)
