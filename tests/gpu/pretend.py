"""A pretend GPU: CPU tensors that say that they are on "cuda", and that keep CUDA's rules about devices.

It finds tensors on the wrong device and counts waits for the GPU. It knows nothing of CUDA's own arithmetic.
"""

import threading
from contextlib import ExitStack, contextmanager, nullcontext
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

CUDA = torch.device("cuda", 0)
_PROPERTIES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
_WAITING = {"item", "tolist", "nonzero", "unique", "equal", "allclose", "__bool__", "__float__", "__int__", "__index__"}
_MOVING = {"to", "cpu", "cuda", "type_as"}
_MIXING = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as", "reshape_as"}


def _tensors(value):
    if isinstance(value, Tensor):
        return [value]
    return [tensor for part in value for tensor in _tensors(part)] if isinstance(value, list | tuple) else []


def _on_gpu(tensor):
    return hasattr(tensor.untyped_storage(), "on_pretend_gpu")


def _mark(result):
    for tensor in _tensors(result):
        if not tensor.is_meta:
            tensor.untyped_storage().on_pretend_gpu = True
    return result


def _is_gpu(device):
    return isinstance(device, int) or torch.device(device).type == "cuda"


class PretendGpu(TorchFunctionMode):
    waits = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name == "__get__":
            field = getattr(function.__self__, "__name__", "")
            return _PROPERTIES[field] if field in _PROPERTIES and _on_gpu(args[0]) else function(*args)
        if name in _MOVING:
            return self._move(name, *args, **kwargs)
        if function is torch.device or name == "_parse_to":
            return function(*args, **kwargs)
        tensors = _tensors([args, *kwargs.values()])
        on_gpu = any(map(_on_gpu, tensors))
        if kwargs.get("device") is not None:
            on_gpu = _is_gpu(kwargs["device"])
            kwargs["device"] = "cpu" if on_gpu else kwargs["device"]
        elif on_gpu:
            self._check(name, args, tensors)
        self.waits += on_gpu and (name in _WAITING or name in ("tensor", "new_tensor"))
        result = function(*args, **kwargs)
        if name == "as_tensor" and tensors and on_gpu != _on_gpu(result):
            result = result.clone()
        return _mark(result) if on_gpu and name not in _MIXING else result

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
        self.waits += crosses and not non_blocking
        moved = tensor.to("cpu" if to_gpu else device, dtype, copy=copy or crosses)
        return _mark(moved) if to_gpu else moved


@contextmanager
def pretend_gpu():
    """Pretend to have a GPU inside this context, also in the threads that start meanwhile."""
    start = threading.Thread._bootstrap_inner

    def start_pretending(thread):
        with PretendGpu():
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
        stack.enter_context(mock.patch.multiple(torch.cuda, **answers))
        stack.enter_context(mock.patch.object(threading.Thread, "_bootstrap_inner", start_pretending))
        yield stack.enter_context(PretendGpu())
