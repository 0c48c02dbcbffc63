"""Importance matrices both ways: keeps what a calibration sees, and rounds by one that is given in its place."""

from calibrators.solvers.moments import Moments
from quantize.engine.layers.context import Calibration, Target
from quantize.engine.layers.layer import Layer
from quantize.engine.layers.stage import Group, Stage
from quantize.engine.methods.method import Method
from quantize.engine.methods.rounding import Rounding
from quantize.engine.methods.solving import Measured
from quantize.engine.ranks import Communicator
from quantize.engine.record import ENERGY, NO_ENTRY
from quantize.engine.store.energies import Energies
from quantize.engine.store.input_stats import InputStats


class KeepEnergies(Method):
    """Hands each layer's energies to the writer, so that they leave the memory and are saved with the layer."""

    def __init__(self, run: Calibration, target: Target) -> None:
        super().__init__(run, target)
        self._energies = self.observers.energies = Energies()

    def refine(self, layer: Layer) -> None:
        for matrix in layer.matrices:
            energy = self._energies.take(matrix.name)
            # What lies outside the layers comes with all matrices, among them some that a resumed run has skipped.
            if energy is not None and matrix.part == "text" and (layer.index is None) == (matrix.layer is None):
                layer.target.writer.tensor(f"{ENERGY}{self.run.ranks.rank}/{matrix.name}", energy)


class GivenRounding(Rounding):
    """Takes each input's energy from the plan's importance matrix, so that the model is not run."""

    def watch(self, layer: Layer) -> None:
        pass

    def _measure(self, layer: Layer, stage: Stage, group: Group) -> Measured:
        importance = self.plan.importance
        assert importance
        if (matrix := next(filter(importance.has, group), None)) is None:
            return Measured()
        tokens, energy = importance.energy(matrix)
        energy = energy.to(self.run.compute.device)
        return Measured(InputStats.settled(Moments(tokens, energy, energy.sqrt()), None))

    def _round(self, layer: Layer, stage: Stage, group: Group, measured: Measured, ranks: Communicator) -> None:
        super()._round(layer, stage, group, measured, ranks)
        for matrix in group if measured.stats is None else ():
            if self.plan.choices[matrix.name].needs_data:
                layer.target.record.modules[matrix.name].fallback = NO_ENTRY
