"""Computes logits a few positions at a time, since all of a batch's can be larger than a layer.

A model does something of its own to what its head gives, such as scaling or capping it, and a paused pass can go on
only once. So it goes on with one position, and what it does to that is recorded and done again to each slice.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from calibrators.products import as_rows
from quantize.errors import QuantizeError
from quantize.source.tensors import Lazy, chunks, moved, read_as

Logits = Callable[[int, slice], Tensor]  # a sample and some of its positions -> [positions, vocabulary]

_WEIGHTS_AT_ONCE, _GPU_WEIGHTS_AT_ONCE = 2**20, 2**26


def head_forward(stored: Lazy, twin: Tensor) -> Callable[[Tensor], Tensor]:
    """Return the product with a head, beside another model's `twin` that is in memory and converted already.

    A checkpoint mostly has its source's head, and then that one copy serves both. Any other head stays as it is stored.
    """
    if _holds_the_same(stored, twin):
        return partial(F.linear, weight=twin)
    return partial(_in_pieces, read_as(stored, stored.dtype, twin.device))


def _holds_the_same(stored: Lazy, values: Tensor) -> bool:
    start = 0
    for chunk in chunks(stored) if stored.shape == values.shape else ():
        if not torch.equal(moved(chunk, values.device).to(values.dtype), values[start : start + len(chunk)]):
            return False
        start += len(chunk)
    return start == len(values)


def _in_pieces(weight: Tensor, x: Tensor) -> Tensor:
    """Multiply `x` by the head `[vocabulary, width]`, converting a piece of it at a time to the dtype of `x`."""
    rows = max(1, (_WEIGHTS_AT_ONCE if x.is_cpu else _GPU_WEIGHTS_AT_ONCE) // weight.shape[1])
    logits = x.new_empty(*x.shape[:-1], len(weight))
    for start in range(0, len(weight), rows):
        logits[..., start : start + rows] = F.linear(x, weight[start : start + rows].to(x.dtype))
    return logits


class _Recording(TorchFunctionMode):
    def __init__(self, start: Tensor) -> None:
        super().__init__()
        self._derived = {id(start): start}
        self._start, self._steps = start, list[tuple[Any, Any, Any, Any]]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if any(id(leaf) in self._derived for leaf in tree_leaves((args, kwargs))):
            self._steps.append((func, args, kwargs or {}, result))
            self._derived |= {id(leaf): leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)}
        return result

    def repeat(self, start: Tensor, end: Tensor) -> Tensor:
        values = {id(self._start): start}

        def current(tensor: Tensor) -> Tensor:
            return values.get(id(tensor), tensor)

        for func, args, kwargs, recorded in self._steps:
            args, kwargs = tree_map_only(Tensor, current, (args, kwargs))
            results = zip(tree_leaves(recorded), tree_leaves(func(*args, **kwargs)), strict=False)
            values |= {id(old): new for old, new in results if isinstance(old, Tensor)}
        return values[id(end)]


def sliced(head: nn.Module, hidden: Tensor, finish: Callable[[Tensor], Tensor]) -> Logits:
    """Return the logits of `hidden`, `[samples, positions, width]`. `finish` takes the head's output to the logits."""
    with _Recording(probe := head.forward(as_rows(hidden[:1, :1]))) as recording:
        end = finish(probe)

    def logits(sample: int, positions: slice) -> Tensor:
        part = as_rows(hidden[sample : sample + 1, positions])
        try:
            with torch.no_grad():
                return recording.repeat(head.forward(part), end).view(part.shape[1], end.shape[-1])
        except (KeyError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            raise QuantizeError(
                f"The model's logits cannot be computed in slices ({error}). Lower eval.samples or eval.seq_len."
            ) from error

    return logits
