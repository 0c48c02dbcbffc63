"""The base class of the methods. engine/loop.py calls the hooks in this order, for each layer, and on every rank."""

from quantize.engine.layers.context import Calibration, Requirement, Target
from quantize.engine.layers.layer import Layer
from quantize.engine.layers.stage import Stage


class Method:
    requirements: frozenset[Requirement] = frozenset()

    def __init__(self, run: Calibration, target: Target) -> None:
        self.run, self.plan, self.observers = run, target.plan, target.observers

    def watch(self, layer: Layer) -> None:
        """Say which inputs to record, before any data passes."""

    def observe(self, layer: Layer, stage: Stage) -> None:
        """Look at an expert that the source has just passed, while it is in memory. It takes `OBSERVATION`."""

    def prepare(self, layer: Layer) -> None:
        """Smooth or rotate the layer, before anything is rounded."""

    def fit(self, layer: Layer, stage: Stage) -> None:
        """Round the stage's groups."""

    def refine(self, layer: Layer) -> None:
        """Improve on the results: every matrix is set, and may be set again."""
