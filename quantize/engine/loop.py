"""The one loop over layers. Calibrating, scoring and measuring sensitivity are each a sweep, or two."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Protocol, TypeVar

from quantize.engine.methods.method import Method
from quantize.engine.replay.layer import Stage
from quantize.engine.store.journal import Journal


class Swept(Protocol):
    index: int | None

    def observe(self) -> Iterator[Stage]: ...

    def stages(self) -> Iterator[Stage]: ...

    def advance(self) -> None: ...


L = TypeVar("L", bound=Swept)


def sweep(layers: Iterable[L], methods: Sequence[Method[L]] = (), journal: Journal | None = None) -> None:
    for layer in layers:  # loads one, and skips those that are finished
        with journal.committing(layer.index) if journal else nullcontext():
            for method in methods:
                method.watch(layer)
            for expert in layer.observe():  # a source pass, if a method needs one first
                for method in methods:
                    method.observe(expert)
            for method in methods:
                method.prepare(layer)  # smooth, rotate
            for stage in layer.stages():  # q, k and v; o; gate and up; down; each expert
                for method in methods:
                    method.fit(stage)  # round
            for method in methods:
                method.refine(layer)  # gradient descent
            layer.advance()  # outputs on to the next layer
