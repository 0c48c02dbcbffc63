"""A unit is one part of the model as all targets have it: each target's layer, and the work that they share."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from quantize.engine.layers.context import Calibration
from quantize.engine.layers.layer import Layer
from quantize.engine.layers.stage import Expert, Stage
from quantize.source.matrices import Matrix


class Unit:
    """No data passes through this unit, and each target takes all of its matrices in one stage."""

    def __init__(self, run: Calibration, layers: Iterable[Layer], index: int | None = None) -> None:
        """`index` is that of a decoder layer, and None for anything else."""
        self.run, self.index, self._layers = run, index, list(layers)

    @property
    def layers(self) -> Sequence[Layer]:
        """The layers of the targets that have not failed."""
        self._layers = [layer for layer in self._layers if layer.target.failure is None]
        return self._layers

    def observe(self) -> Iterator[Stage]:
        """Pass the source through, if a method requires that first. Yield each expert while it is in memory."""
        return iter(())

    def experts(self) -> Iterator[Expert]:
        """Yield each of this rank's experts once, for all targets. Every rank must exhaust it."""
        return iter(())

    def advance(self) -> None:
        """Hand the source's outputs on to the next unit."""

    def _leave_out(self, experts: Iterable[Iterable[Matrix]]) -> None:
        """Keep the experts that other ranks have had out of the stages that are left."""
        matrices = [matrix for expert in experts for matrix in expert]
        for layer in self.layers:
            layer.take(matrices)


class UnitOfWeights(Unit):
    """No input has been watched, so a rank can take an expert alone."""

    def experts(self) -> Iterator[Expert]:
        experts: dict[tuple[str, int], dict[Matrix, None]] = defaultdict(dict)
        for matrix in (matrix for layer in self.layers for group in layer.groups.values() for matrix in group):
            if matrix.expert:
                experts[matrix.expert.block, matrix.expert.index][matrix] = None
        for matrices in self.run.ranks.mine(list(experts.values()), lambda own: sum(math.prod(m.shape) for m in own)):
            yield Expert(list(matrices), self.run.read)
        self._leave_out(experts.values())
