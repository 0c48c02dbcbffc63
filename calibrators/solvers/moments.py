"""What calibrators know of a matrix: the moments of its inputs, and for some a guide from the rest of its layer."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

_PANEL, _GPU_PANEL = 256, 2048
_UNSEEN = 0.3


@dataclass(frozen=True, eq=False)
class Moments:
    """Float32 means over tokens. x̃ is the input that the quantized matrix will get, and x is the source model's."""

    tokens: float
    second: Tensor  # x̃ᵀx̃, [in, in]; or its diagonal alone, for what reads no more
    mean_abs: Tensor  # |x̃|, [in]
    drift: Tensor | None = None  # (x - x̃)ᵀx̃, [in, in]; None if x is x̃

    @staticmethod
    def of(inputs: Tensor, source: Tensor | None = None, diagonal: bool = False) -> Moments:
        """Measure `[tokens, in]` inputs. `source` holds the same tokens' inputs in the source model."""
        seen, count = inputs.detach().float(), max(len(inputs), 1)
        drift = None if source is None else _drift(seen, source).div_(count)
        return Moments(len(inputs), _gram(seen, diagonal).div_(count), seen.abs().sum(0).div_(count), drift)

    def absorb(self, inputs: Tensor, source: Tensor | None = None) -> Moments:
        """Return `self + Moments.of(inputs, source)`. The result takes over the memory of `self`."""
        seen, count = inputs.detach().float(), max(len(inputs), 1)
        share, drift = len(inputs) / ((self.tokens + len(inputs)) or 1), self.drift
        self.second.lerp_(_gram(seen, self.second.ndim == 1).div_(count), share)
        if source is not None or drift is not None:
            drift = torch.zeros_like(self.second) if drift is None else drift
            drift.lerp_(seen.new_zeros(()) if source is None else _drift(seen, source).div_(count), share)
        mean_abs = self.mean_abs.lerp(seen.abs().sum(0).div_(count), share)
        return Moments(self.tokens + len(inputs), self.second, mean_abs, drift)

    def __add__(self, other: Moments) -> Moments:
        share = other.tokens / ((self.tokens + other.tokens) or 1)
        drift = None
        if self.drift is not None or other.drift is not None:
            ours, theirs = (torch.zeros_like(m.second) if m.drift is None else m.drift for m in (self, other))
            drift = ours.lerp(theirs, share)
        second, mean_abs = self.second.lerp(other.second, share), self.mean_abs.lerp(other.mean_abs, share)
        return Moments(self.tokens + other.tokens, second, mean_abs, drift)

    @property
    def energy(self) -> Tensor:
        """Return the mean square of each input channel, `[in]`."""
        return self.second if self.second.ndim == 1 else self.second.diagonal()

    @property
    def importance(self) -> Tensor:
        """Return how much each column's error counts: its relative energy, plus a floor for what the data lacked."""
        return self.energy / self.energy.mean().clamp(min=1e-30) + _UNSEEN

    @property
    def is_finite(self) -> bool:
        parts = (part for part in (self.second, self.drift) if part is not None)
        return all(bool(torch.stack(tuple(part.aminmax())).isfinite().all()) for part in parts)

    def divided(self, factors: Tensor) -> Moments:
        """Return the moments of the inputs divided by `factors`, `[in]`. They take over the memory of `self`."""
        square = (factors[:, None] if self.second.ndim == 2 else factors) * factors
        drift = None if self.drift is None else self.drift.div_(square)
        return Moments(self.tokens, self.second.div_(square), self.mean_abs / factors, drift)

    def reordered(self, order: Tensor) -> Moments:
        second = self.second[order][:, order] if self.second.ndim == 2 else self.second[order]
        drift = None if self.drift is None else self.drift[order][:, order]
        return Moments(self.tokens, second, self.mean_abs[order], drift)

    def damped(self, order: Tensor, scale: float, damping: float, own_damping: float) -> Tensor:
        """Return a copy of the second moments in that order, divided by `scale`, with the diagonal raised."""
        hessian = self.second.index_select(0, order).gather(1, order.expand(len(order), -1)).div_(scale)
        hessian.diagonal().mul_(1 + own_damping).add_(damping)
        return hessian

    def output_error(self, miss: Tensor) -> float:
        """Return the mean squared length of the output's change when the weight changes by `miss`, `[out, in]`."""
        return (miss @ self.second).mul_(miss).sum().item()

    def excess_error(self, candidate: Tensor, baseline: Tensor, weight: Tensor) -> Tensor:
        """Return by row the squared error of `candidate` less that of `baseline`, against the source's output."""
        slope = (candidate + baseline).sub_(weight, alpha=2) @ self.second
        if self.drift is not None:
            slope.addmm_(weight, self.drift, alpha=-2)
        return slope.mul_(candidate - baseline).sum(1)


@dataclass(frozen=True)
class Guide:
    """A guide holds what a whole layer can tell about one of its matrices, beyond the moments of its input."""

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


def diagonal_blocks(square: Tensor, size: int) -> Tensor:
    """Return a view of the diagonal blocks, `[blocks, size, size]`."""
    return square.unflatten(0, (-1, size)).unflatten(2, (-1, size)).diagonal(0, 0, 2).permute(2, 0, 1)


def _drift(seen: Tensor, source: Tensor) -> Tensor:
    return (source.float() - seen).T @ seen


def _gram(x: Tensor, diagonal: bool = False) -> Tensor:
    """Compute xᵀx, or only its diagonal. It is symmetric, so only the upper panels are multiplied."""
    if diagonal:
        return (x * x).sum(0)
    width, step = x.shape[1], _PANEL if x.is_cpu else _GPU_PANEL
    gram = x.new_empty(width, width)
    for start in range(0, width, step):
        panel = x[:, start : start + step].T @ x[:, start:]
        gram[start:, start : start + step] = panel.T
        gram[start : start + step, start:] = panel
    return gram
