"""What every method provides. engine/loop.py calls the hooks in this order, for each layer, and on every rank."""

from typing import Generic, TypeVar

from quantize.engine.replay.layer import Need, Stage

L = TypeVar("L")  # the kind of layer that it works on


class Method(Generic[L]):
    needs: frozenset[Need] = frozenset()

    def watch(self, layer: L) -> None:
        """Before any data passes: say which inputs to record."""

    def observe(self, stage: Stage) -> None:
        """With `Need.OBSERVATION`: the source has just passed one of this rank's experts, which is still in memory."""

    def prepare(self, layer: L) -> None:
        """Before anything is rounded: smooth, or rotate."""

    def fit(self, stage: Stage) -> None:
        """Round."""

    def refine(self, layer: L) -> None:
        """Every matrix is set, and may be set again."""
