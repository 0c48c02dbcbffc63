"""Runs many forward passes in step, pausing them all at the same module.

Each pass is the model's own code, run once in a greenlet. Whatever it keeps between layers (masks, image features,
shared keys) stays in its frames, so no architecture needs code here.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from greenlet import getcurrent, greenlet
from torch import Size, Tensor, nn

from quantize.engine.ranks import ALONE, Team
from quantize.engine.shelf import Shelf


@dataclass(frozen=True)
class Call:
    """The tensors in `args` and `kwargs` may be on the shelf. Only their shapes may be used without `values`."""

    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    fetch: Callable[[], None] = lambda: None

    def __call__(self) -> Any:
        self.fetch()
        return self.module.forward(*self.args, **self.kwargs)  # the hooks have already run, in the paused pass

    @property
    def values(self) -> tuple[Any, ...]:
        """The arguments. They stay in memory until those of two other jobs have been asked for."""
        self.fetch()
        return (*self.args, *self.kwargs.values())

    @property
    def shape(self) -> Size:
        """Of the first tensor."""
        return next((one.shape for one in (*self.args, *self.kwargs.values()) if isinstance(one, Tensor)), Size([0]))


class _Pass(greenlet):
    index: int
    stops: dict[nn.Module, int]
    fetch: Callable[[], None]

    def variables(self) -> Iterator[Any]:
        """Those of every function that it is paused in."""
        frame = self.gr_frame
        while frame:
            yield from frame.f_locals.values()
            frame = frame.f_back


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
            return current.parent.switch(Call(self.module, args, kwargs, current.fetch))
        return self.__wrapped__(*args, **kwargs)


class Lockstep:
    """Starts every job, and holds each where it first calls one of `stops`. Earlier stops are served first."""

    def __init__(
        self, jobs: Mapping[int, Callable[[], Any]], stops: Sequence[nn.Module], shelf: Shelf, team: Team = ALONE
    ) -> None:
        self._stops, self._shelf, self._team = list(stops), shelf, team
        self._order = {module: rank for rank, module in enumerate(stops)}
        for module in stops:
            if not isinstance(module.forward, _Pausable):
                module.forward = _Pausable(module)
        self._passes = {index: _Pass(job) for index, job in jobs.items()}
        self.waiting: dict[int, Call] = {}
        self._results: dict[int, Any] = {}
        for index, one in self._passes.items():
            one.index, one.stops, one.fetch = index, self._order, partial(shelf.fetch, index)
            self._resume(index)

    def __iter__(self) -> Iterator[tuple[nn.Module, dict[int, Call]]]:
        """Each stop with the calls that wait there, by job. Answer them before asking for the next.

        All ranks visit the same stops, so on some of them no call may be waiting.
        """
        end = len(self._stops)
        while self._stops:
            own = min((self._order[call.module] for call in self.waiting.values()), default=end)
            if (first := min(self._team.gather(own))) == end:
                return
            module = self._stops[first]
            yield module, {index: call for index, call in sorted(self.waiting.items()) if call.module is module}

    def answer(self, index: int, output: Any) -> None:
        """Let a job go on, as if its call had returned `output`."""
        del self.waiting[index]
        self._resume(index, output)

    def answer_all(self, calls: dict[int, Call], outputs: Iterable[tuple[int, Any]]) -> None:
        """Lets go of each of `calls` as it is answered."""
        for index, output in outputs:
            del calls[index]
            self.answer(index, output)

    def result(self, index: int) -> Any:
        """Hands over what a finished job returned."""
        self._shelf.fetch(index)
        self._shelf.drop(index, id(self))
        return self._results.pop(index)

    def close(self) -> None:
        """Abandon the jobs that still wait. The garbage collector cannot see into their frames."""
        self.waiting.clear()
        for index, one in self._passes.items():
            one.throw()
            self._shelf.drop(index, id(self))

    def _resume(self, index: int, *output: Any) -> None:
        one = self._passes[index]
        self._shelf.fetch(index)
        self._shelf.drop(index, id(self))
        value = one.switch(*output)
        (self._results if one.dead else self.waiting)[index] = value
        self._shelf.hold(index, id(self), [value] if one.dead else one.variables())
