"""Runs many forward passes in step, and pauses each where it calls a layer.

A pass is the model's own `forward`, run once in a greenlet. Whatever it keeps between layers (masks, image features,
shared keys) stays in its frames. Stub layers would redo the prologue for every layer, and go silently wrong on a model
that mixes several layers' outputs; threads would do, but a run has a thousand passes.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from greenlet import getcurrent, greenlet
from torch import Size, Tensor, nn

from quantize.engine.ranks import Communicator
from quantize.engine.store.activations import ActivationStore, tensors_in

_AUTOCAST_DEVICES = ("cpu", "cuda")


class Stream(StrEnum):
    SOURCE = "source"
    QUANTIZED = "quantized"  # through the matrices that have been quantized so far


class Pass(NamedTuple):
    stream: Stream
    batch: int
    target: int = 0  # each has a quantized stream of its own

    @property
    def name(self) -> str:
        return f"{self.stream}{self.batch}"


class Modes(NamedTuple):
    """Saves grad mode and autocast, which belong to the thread that all passes share."""

    grad: bool
    autocast: tuple[tuple[bool, torch.dtype], ...]

    @staticmethod
    def now() -> "Modes":
        autocast = ((torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in _AUTOCAST_DEVICES)
        return Modes(torch.is_grad_enabled(), tuple(autocast))

    @contextmanager
    def applied(self) -> Iterator[None]:
        outer = Modes.now()
        self._apply()
        try:
            yield
        finally:
            outer._apply()

    def _apply(self) -> None:
        torch.set_grad_enabled(self.grad)
        for device, (is_enabled, dtype) in zip(_AUTOCAST_DEVICES, self.autocast, strict=True):
            torch.set_autocast_enabled(device, is_enabled)
            torch.set_autocast_dtype(device, dtype)


@dataclass(frozen=True)
class Call:
    """A pass waits at such a call of a module. Its tensors may be offloaded: read them in `PausedForwards.borrow`."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    modes: Modes
    shape: Size  # of the first tensor

    @property
    def arguments(self) -> tuple[Any, ...]:
        return (*self.args, *self.kwargs.values())

    def replacing(self, values: Mapping[int, Any]) -> "Call":
        """Return the call with other arguments at these positions."""
        arguments = [values.get(position, argument) for position, argument in enumerate(self.arguments)]
        named = dict(zip(self.kwargs, arguments[len(self.args) :], strict=True))
        return Call(self.module, tuple(arguments[: len(self.args)]), named, self.modes, self.shape)


class _Running(greenlet):
    stops: Mapping[nn.Module, int]
    modes: Modes

    def tensors(self) -> Iterator[Tensor]:
        """Yield the tensors of every function that the pass is paused in."""
        frame = self.gr_frame
        while frame:
            yield from tensors_in(frame.f_locals)
            frame = frame.f_back


class _Pausable:
    """Stands in for a module's `forward`."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.__wrapped__ = module, module.forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        current = getcurrent()
        if isinstance(current, _Running) and self.module in current.stops and current.parent is not None:
            shape = next((tensor.shape for tensor in tensors_in((args, kwargs), 2)), Size([0]))
            return current.parent.switch(Call(self.module, args, kwargs, Modes.now(), shape))
        return self.__wrapped__(*args, **kwargs)


class PausedForwards:
    """Starts every pass, and holds each where it first calls one of `stops`. Earlier stops are served first."""

    def __init__(
        self,
        forwards: Mapping[Pass, Callable[[], Any]],
        stops: Sequence[nn.Module],
        store: ActivationStore,
        ranks: Communicator,
        around: Callable[[Pass], AbstractContextManager[None]],
    ) -> None:
        """Start the passes. Each runs the model's code within the context that `around` gives for it."""
        self._stops, self._store, self._ranks, self._around = list(stops), store, ranks, around
        self._order = {module: rank for rank, module in enumerate(stops)}
        for module in stops:
            if not isinstance(module.forward, _Pausable):
                module.forward = _Pausable(module)
        self._passes = {key: _Running(forward) for key, forward in forwards.items()}
        self._following: dict[Pass, Pass] = {}  # a stream's batches take turns, again and again
        for stream in {(key.stream, key.target) for key in forwards}:
            keys = sorted(key for key in forwards if (key.stream, key.target) == stream)
            self._following.update(pairwise([*keys, *keys[:1]]))
        store.turns = self._following
        self.waiting: dict[Pass, Call] = {}
        self.results: dict[Pass, Any] = {}
        for key, running in self._passes.items():
            running.stops, running.modes = self._order, Modes.now()
            store.put(key, [])
            self._resume(key)

    def __iter__(self) -> Iterator[tuple[nn.Module, list[Pass]]]:
        """Yield each stop with the passes that wait there. Answer them before asking for the next.

        All ranks visit the same stops, so on some of them no pass may be waiting.
        """
        end = len(self._stops)
        while True:
            earliest = min((self._order[call.module] for call in self.waiting.values()), default=end)
            if (first := min(self._ranks.gather(earliest))) == end:
                return
            module = self._stops[first]
            yield module, sorted(key for key, call in self.waiting.items() if call.module is module)

    @contextmanager
    def borrow(self, key: Pass) -> Iterator[Call]:
        """Bring a call's tensors into memory: all of the pass's, if an argument is an object that may lead to any."""
        call = self.waiting[key]
        with self._store.borrow(key, *_needed(call)):
            if following := self.waiting.get(self._following[key]):
                self._store.prefetch(self._following[key], *_needed(following))
            yield call

    def answer(self, key: Pass, output: Any) -> None:
        """Let a pass go on, as if its call had returned `output`."""
        del self.waiting[key]
        self._resume(key, output)

    def abandon(self, key: Pass) -> None:
        """End a pass where it is. The garbage collector cannot see into its frames."""
        self.waiting.pop(key, None)
        with (running := self._passes[key]).modes.applied():
            running.throw()
        self._store.drop(key)

    def close(self) -> None:
        for key in self._passes:
            self.abandon(key)

    def _resume(self, key: Pass, *output: Any) -> None:
        running = self._passes[key]
        with self._store.borrow(key), self._around(key), running.modes.applied():
            self._store.prefetch(self._following[key])
            value = running.switch(*output)
            running.modes = Modes.now()
            (self.results if running.dead else self.waiting)[key] = value
            self._store.put(key, list(running.tensors()))


def _needed(call: Call) -> tuple[Any, ...]:
    """Return the `part` of its pass that a call needs from the store, or nothing if it may need all."""
    plain = Tensor | tuple | list | Mapping | int | float | str | None
    return (call.arguments,) if all(isinstance(argument, plain) for argument in call.arguments) else ()
