"""Counts of what torch does, which show the shape of a cost at any size."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Live(TorchDispatchMode):
    """The most storages that were alive at once, of those that tensors with `wanted` made."""

    def __init__(self, wanted):
        super().__init__()
        self._wanted, self._alive, self.peak = wanted, set(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta and self._wanted(tensor):
                storage = tensor.untyped_storage()
                if storage._cdata not in self._alive:
                    self._alive.add(storage._cdata)
                    weakref.finalize(storage, self._alive.discard, storage._cdata)
        self.peak = max(self.peak, len(self._alive))
        return result


class Products(TorchDispatchMode):
    """Each matrix product's first operand: its dtype and shape, and whether TF32 was allowed."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_):
            self.seen.append((args[-2].dtype, args[-2].shape, torch.backends.cuda.matmul.fp32_precision == "tf32"))
        return func(*args, **kwargs or {})


class Launches(TorchDispatchMode):
    """Operations that a GPU would launch: neither views nor allocations. `kernel` stands in for one of our kernels."""

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        self.count += not (func.is_view or "empty" in name or name in ("_unsafe_view", "_local_scalar_dense"))
        return func(*args, **kwargs or {})

    def kernel(self, reference, *arguments, **settings):
        before, result = self.count, reference(*arguments)
        self.count = before + 1
        return result


class Operations(TorchDispatchMode):
    """Multiplications and additions in products of two matrices."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_):
            self.count += 2 * args[-2].numel() * args[-1].shape[1]
        return func(*args, **kwargs or {})
