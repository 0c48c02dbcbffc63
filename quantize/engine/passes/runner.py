"""Runs a loaded layer on a batch, as often as wanted, and as far as wanted.

Nothing is held between runs that could not be computed again. Modules' outputs are cached while memory is free, so with
enough of it each product is still computed only once.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from quantize.engine.compute import tf32
from quantize.engine.model.architecture import call_again, forward_replaced
from quantize.engine.model.hooks import Hooks
from quantize.engine.passes.forwards import Forwards
from quantize.engine.passes.pause import Call, Pass
from quantize.engine.store.activations import tensors_in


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
    # In place of these modules' outputs. Nothing that follows from them is cached, or taken from the cache.
    stand_ins: Mapping[nn.Module, Callable[..., Tensor]] = field(default_factory=dict)


class LayerRunner:
    def __init__(self, forwards: Forwards, unit: nn.Module, cached: Collection[nn.Module]) -> None:
        """Keep the outputs of the `cached` modules for each pass. Call `forget` if what they depend on changes."""
        self._forwards, self._unit, self._store = forwards, unit, forwards.store
        self._within = {module: set(module.modules()) for module in cached}

    def run(self, key: Pass, changes: Changes) -> Finished | Stopped:
        with self._forwards.paused.borrow(key) as call:
            side_state = self._forwards.meta_model.kind.side_state(call.arguments)
            # A layer may change its input in place.
            inputs = ((i, x) for i, x in enumerate(call.arguments) if isinstance(x, Tensor) and x.shape == call.shape)
            call = call.replacing(side_state | {i: x.clone() for i, x in inputs})
            try:
                with call.modes.applied():
                    cache = _Cache(self, key, side_state, [*changes.stops, *changes.stand_ins])
                    return Finished(self.call(call, changes, cache), side_state)
            except Stopped as stopped:
                return Stopped(stopped.module, stopped.arguments)  # without the frames

    def detached(self, key: Pass) -> Call:
        """Return a copy of a pass's call that the store does not own, so that a graph may keep its tensors."""
        with self._forwards.paused.borrow(key) as call:
            side_state = self._forwards.meta_model.kind.side_state(call.arguments)
            arguments = call.replacing(side_state).arguments
            return call.replacing(dict(enumerate(tree_map_only(Tensor, Tensor.clone, arguments))))

    def call(self, call: Call, changes: Changes, cache: "_Cache | None" = None) -> Any:
        replaced = dict(changes.forwards)
        for module, change in changes.inputs.items():
            replaced[module] = partial(_with_input, change, replaced.get(module, module.forward))
        if cache:
            replaced |= {part: partial(cache.call, part, replaced.get(part, part.forward)) for part in self._within}
        replaced |= {module: partial(_stand_in, cache, output) for module, output in changes.stand_ins.items()}
        replaced |= {module: partial(stop, module) for module in changes.stops}
        with ExitStack() as undo, self._forwards.switch.to(changes.hooks), tf32(self._forwards.meta_model.compute.tf32):
            for module, forward in replaced.items():
                undo.enter_context(forward_replaced(module, forward))
            return call_again(self._unit, changes.weights, call.args, call.kwargs)

    def forget(self, which: Callable[[Pass], bool] = lambda key: True) -> None:
        self._store.clear_cache(lambda entry: which(entry[0]))


class _Cache:
    """Looks up and stores modules' outputs during one run of the layer."""

    def __init__(
        self, runner: LayerRunner, key: Pass, side_state: dict[int, Any], stops: Collection[nn.Module]
    ) -> None:
        self._store, self._within, self._key, self._side_state = runner._store, runner._within, key, side_state
        self._stops, self._calls = set(stops), Counter[nn.Module]()
        self.is_off = False

    def call(self, module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.is_off:
            return forward(*args, **kwargs)
        self._calls[module] += 1
        entry = (self._key, module, self._calls[module])
        if self._stops.isdisjoint(self._within[module]) and (output := self._store.cached(entry)) is not None:
            return output
        before = self._written()
        output = forward(*args, **kwargs)
        # A module that writes for later layers has to run.
        if not self.is_off and before is not None and before == self._written():
            self._store.cache(entry, output)
        return output

    def _written(self) -> list[int] | None:
        """Identify the tensors that the side state holds now. Return None if it is of a kind that hides them."""
        if all(isinstance(state, Mapping | list) for state in self._side_state.values()):
            return [id(tensor) for tensor in tensors_in(self._side_state)]
        return None


def stop(module: nn.Module, *args: Any, **kwargs: Any) -> None:
    raise Stopped(module, (*args, *kwargs.values()))


def _stand_in(cache: _Cache | None, output: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    if cache:
        cache.is_off = True
    return output(*args, **kwargs)


def _with_input(
    change: Callable[[Tensor], Tensor], forward: Callable[..., Any], x: Tensor, *rest: Any, **more: Any
) -> Any:
    return forward(change(x), *rest, **more)


def hidden_states(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]
