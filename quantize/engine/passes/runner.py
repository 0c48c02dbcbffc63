"""Runs a loaded layer on a batch, as often as wanted, and as far as wanted.

Nothing is paused inside a layer. What an earlier run has computed is reused, as reuse.py describes.
"""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from calibrators.products import tf32
from quantize.engine.model.architecture import call_again, forward_replaced
from quantize.engine.model.hooks import Hooks
from quantize.engine.passes.forwards import Forwards
from quantize.engine.passes.pause import Call, Pass, Stream
from quantize.engine.passes.reuse import Reuse, ReuseInRun


class Stopped(BaseException):
    """A run has reached a module that it was to stop at. No `except Exception` of a model's catches this."""

    def __init__(self, module: nn.Module, arguments: tuple[Any, ...]) -> None:
        self.module, self.arguments = module, arguments


class Finished(NamedTuple):
    output: Any
    side_state: dict[int, Any]


@dataclass(frozen=True)
class Changes:
    """Describes how one run of a layer differs from the source's own."""

    hooks: Hooks = field(default_factory=Hooks)
    weights: Mapping[str, Tensor] = field(default_factory=dict)  # parameters, by their names in the layer
    inputs: Mapping[nn.Module, Callable[[Tensor], Tensor]] = field(default_factory=dict)
    forwards: Mapping[nn.Module, Callable[..., Any]] = field(default_factory=dict)
    stops: Collection[nn.Module] = ()
    # In place of these modules' outputs. Each is given a tensor with a row for each token, whose values mean nothing.
    stand_ins: Mapping[nn.Module, Callable[..., Tensor]] = field(default_factory=dict)


class LayerRunner:
    def __init__(self, forwards: Forwards, unit: nn.Module, parts: Collection[nn.Module], spills: bool = False) -> None:
        """Reuse the work of the unit's `parts` in each pass. Call `forget` if what they depend on changes."""
        self._forwards, self._unit, self.reuse = forwards, unit, Reuse(forwards.store, parts, spills)

    def run(self, key: Pass, changes: Changes) -> Finished | Stopped:
        result: Finished | Stopped
        with self._forwards.paused.borrow(key) as call:
            side_state = self._forwards.meta_model.kind.side_state(call.arguments)
            # A layer may change its input in place.
            inputs = ((i, x) for i, x in enumerate(call.arguments) if isinstance(x, Tensor) and x.shape == call.shape)
            call = call.replacing(side_state | {i: x.clone() for i, x in inputs})
            reuse = ReuseInRun(self.reuse, key, call.shape, side_state, changes.stops, changes.stand_ins.keys())
            try:
                with call.modes.applied():
                    result = Finished(self.call(call, changes, reuse), side_state)
            except Stopped as stopped:
                result = Stopped(stopped.module, stopped.arguments)  # without the frames
        if isinstance(result, Stopped):
            reuse.keep(result.module, result.arguments)
        elif self.reuse.spills and key.stream == Stream.SOURCE:  # the quantized stream is fitted to these afterwards
            reuse.keep()
        return result

    def detached(self, key: Pass) -> Call:
        """Return a copy of a pass's call that the store does not own, so that a graph may keep its tensors."""
        with self._forwards.paused.borrow(key) as call:
            side_state = self._forwards.meta_model.kind.side_state(call.arguments)
            arguments = call.replacing(side_state).arguments
            return call.replacing(dict(enumerate(tree_map_only(Tensor, Tensor.clone, arguments))))

    def call(self, call: Call, changes: Changes, reuse: ReuseInRun | None = None) -> Any:
        replaced = dict(changes.forwards)
        for module, change in changes.inputs.items():
            replaced[module] = partial(_with_input, change, replaced.get(module, module.forward))
        replaced |= changes.stand_ins
        if reuse:
            replaced |= reuse.forwards(replaced)
        replaced |= {module: partial(stop, module) for module in changes.stops}
        with ExitStack() as undo, self._forwards.switch.to(changes.hooks), tf32(self._forwards.meta_model.compute.tf32):
            for module, forward in replaced.items():
                undo.enter_context(forward_replaced(module, forward))
            return call_again(self._unit, changes.weights, call.args, call.kwargs)

    def forget(self, which: Callable[[Pass], bool] = lambda key: True) -> None:
        self.reuse.forget(which)


def stop(module: nn.Module, *args: Any, **kwargs: Any) -> None:
    raise Stopped(module, (*args, *kwargs.values()))


def _with_input(
    change: Callable[[Tensor], Tensor], forward: Callable[..., Any], x: Tensor, *rest: Any, **more: Any
) -> Any:
    return forward(change(x), *rest, **more)


def hidden_states(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]
