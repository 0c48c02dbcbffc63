"""Runs many forward passes in step, pausing them all at the same module.

Each pass is the model's own code, run once in a greenlet. Whatever it keeps between layers (masks, image features,
shared keys) stays in its frames, so no architecture needs code here.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from greenlet import getcurrent, greenlet
from torch import nn


@dataclass(frozen=True)
class Call:
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def __call__(self) -> Any:
        return self.module.forward(*self.args, **self.kwargs)  # the hooks have already run, in the paused pass

    @property
    def values(self) -> tuple[Any, ...]:
        return (*self.args, *self.kwargs.values())


class _Pass(greenlet):
    index: int
    stops: dict[nn.Module, int]


def current_job() -> int | None:
    """The key of the job whose code is running, if any is."""
    current = getcurrent()
    return current.index if isinstance(current, _Pass) else None


class _Pausable:
    """Stands in for a module's `forward`."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.__wrapped__ = module, module.forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        current = getcurrent()
        if isinstance(current, _Pass) and self.module in current.stops and current.parent is not None:
            return current.parent.switch(Call(self.module, args, kwargs))
        return self.__wrapped__(*args, **kwargs)


class Lockstep:
    """Starts every job, and holds each where it first calls one of `stops`. Earlier stops are served first."""

    def __init__(self, jobs: Mapping[int, Callable[[], Any]], stops: Sequence[nn.Module]) -> None:
        self._order = {module: rank for rank, module in enumerate(stops)}
        for module in stops:
            if not isinstance(module.forward, _Pausable):
                module.forward = _Pausable(module)
        self._passes = {index: _Pass(job) for index, job in jobs.items()}
        self._waiting: dict[int, Call] = {}
        self._results: dict[int, Any] = {}
        for index, one in self._passes.items():
            one.index, one.stops = index, self._order
            self._resume(index)

    def __iter__(self) -> Iterator[tuple[nn.Module, dict[int, Call]]]:
        """Each stop with the calls that wait there, by job. Answer them before asking for the next."""
        while self._waiting:
            module = min((call.module for call in self._waiting.values()), key=self._order.__getitem__)
            yield module, {index: call for index, call in sorted(self._waiting.items()) if call.module is module}

    def answer(self, index: int, output: Any) -> None:
        """Let a job go on, as if its call had returned `output`."""
        del self._waiting[index]
        self._resume(index, output)

    def result(self, index: int) -> Any:
        """Hands over what a finished job returned."""
        return self._results.pop(index)

    def close(self) -> None:
        """Abandon the jobs that still wait. The garbage collector cannot see into their frames."""
        self._waiting.clear()
        for one in self._passes.values():
            one.throw()

    def _resume(self, index: int, *output: Any) -> None:
        value = self._passes[index].switch(*output)
        (self._results if self._passes[index].dead else self._waiting)[index] = value
