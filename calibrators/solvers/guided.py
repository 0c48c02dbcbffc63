"""Holds what a whole layer can tell about one of its matrices, beyond the moments of its input."""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch import Tensor

from calibrators.solvers.moments import Moments


@dataclass(frozen=True)
class Guide:
    # For a matrix that adds to the residual stream: rᵀx̃, where r is the stream's error in units of the matrix's output.
    # [2, out, in]: means over the tokens to fit on, and over those held out.
    residual: Tensor | None = None
    # [heads, rows, rows]: the second moments of the gradients at each head's outputs.
    sensitivity: Tensor | None = None

    def gain(self, change: Tensor) -> Tensor:
        """Return by row what a change in the weight takes off the held-out error, beyond what the moments show."""
        return change.new_zeros(len(change)) if self.residual is None else 2 * (change * self.residual[1]).sum(1)

    def can_split(self, parts: int) -> bool:
        return self.sensitivity is None or len(self.sensitivity) % parts == 0

    def part(self, index: int, parts: int) -> Guide:
        """Return the guide for one part of the rows, as `tensor_split` divides them."""
        return Guide(
            None if self.residual is None else self.residual.tensor_split(parts, 1)[index],
            None if self.sensitivity is None else self.sensitivity.tensor_split(parts)[index],
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Guided(Moments):
    shared: Moments  # the same moments, as every matrix of the fused group has them
    held_out: Moments
    guide: Guide

    @staticmethod
    def by(guide: Guide, shared: Moments, held_out: Moments) -> Guided:
        return Guided(**vars(shared), shared=shared, held_out=held_out, guide=guide)

    def reordered(self, order: Tensor) -> Guided:
        guide = self.guide
        if guide.residual is not None:
            guide = replace(guide, residual=guide.residual[..., order])
        return Guided.by(guide, self.shared.reordered(order), self.held_out.reordered(order))
