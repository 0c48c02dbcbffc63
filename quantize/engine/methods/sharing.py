"""Gives all targets the second moments of the source's inputs, so that those are summed and factored once.

A fit lowers (W' - W)H(W' - W)ᵀ - 2(W' - W)Pᵀ. The pull P comes from the errors that the target's own earlier matrices
have made, so each target measures it in its own stream. H hardly changes with those errors, and can be the source's.
"""

from dataclasses import dataclass, replace

import torch.nn.functional as F
from torch import Tensor

from calibrators.formats.elements import E4M3
from calibrators.solvers.moments import Moments
from quantize.engine.layers.layer import Layer
from quantize.engine.store.input_stats import InputStats


def takes_source_moments(layer: Layer) -> bool:
    """Tell whether the layer's inputs are nearly the source's: not rescaled, and rounded to FP8 at the worst."""
    if not layer.target.is_shared or layer.rescaling.columns or layer.rescaling.rows:
        return False
    choices = layer.target.plan.choices
    roundings = {choices[matrix.name].scheme.inputs for group in layer.groups.values() for matrix in group}
    return all(rounding is None or isinstance(rounding.element, E4M3) for rounding in roundings)


@dataclass
class PullStats(InputStats):
    """Measures only the pull. `beside` then makes whole statistics of it."""

    diagonal: bool = True
    weight: Tensor | None = None  # of the group's one matrix, if batches may bring its output

    def add(self, x: Tensor, source: Tensor | None = None, output: Tensor | None = None) -> None:
        if output is not None:
            assert self.weight is not None
            output = output - F.linear(x, self.weight.to(x.dtype))
        super().add(x, source, output)

    def beside(self, source: InputStats) -> InputStats:
        """Return statistics with the second moments of `source`. Both must have been pooled."""
        return InputStats.settled(
            self._joined(self.moments, source.moments), self._joined(self.held_out, source.held_out)
        )

    def _joined(self, own: Moments | None, source: Moments | None) -> Moments | None:
        if own is None or source is None:
            return None
        cross = own.cross
        if cross is not None:  # `Moments.pull` takes this off again
            assert self.weight is not None
            cross = cross.addmm_(self.weight.float(), source.second)
        return replace(source, drift=own.drift, cross=cross)
