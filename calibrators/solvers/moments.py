"""All that calibrators need to know about a matrix's inputs."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

_PANEL, _GPU_PANEL = 256, 2048
_UNSEEN = 0.3


@dataclass(frozen=True, eq=False)
class Moments:
    """Means over tokens, in float32. x̃ is the input that the quantized matrix will get, and x the source model's."""

    tokens: float
    second: Tensor  # x̃ᵀx̃, [in, in]; or its diagonal alone, for what reads no more
    mean_abs: Tensor  # |x̃|, [in]
    drift: Tensor | None = None  # (x - x̃)ᵀx̃, [in, in]; None if x is x̃

    @staticmethod
    def of(inputs: Tensor, source: Tensor | None = None, diagonal: bool = False) -> Moments:
        """From `[tokens, in]` inputs, and the same tokens' inputs in the source model."""
        seen, count = inputs.detach().float(), max(len(inputs), 1)
        drift = None if source is None else _drift(seen, source).div_(count)
        return Moments(len(inputs), _gram(seen, diagonal).div_(count), seen.abs().sum(0).div_(count), drift)

    def absorb(self, inputs: Tensor, source: Tensor | None = None) -> Moments:
        """`self + Moments.of(inputs, source)` in the memory of `self`, which is used up, and of one matrix more."""
        seen, count = inputs.detach().float(), max(len(inputs), 1)
        share, drift = len(inputs) / ((self.tokens + len(inputs)) or 1), self.drift
        self.second.lerp_(_gram(seen, self.second.ndim == 1).div_(count), share)
        if source is not None or drift is not None:
            drift = torch.zeros_like(self.second) if drift is None else drift
            drift.lerp_(seen.new_zeros(()) if source is None else _drift(seen, source).div_(count), share)
        mean_abs = self.mean_abs.lerp(seen.abs().sum(0).div_(count), share)
        return Moments(self.tokens + len(inputs), self.second, mean_abs, drift)

    def __add__(self, other: Moments) -> Moments:
        """The moments of both sets of tokens."""
        share = other.tokens / ((self.tokens + other.tokens) or 1)
        drift = None
        if self.drift is not None or other.drift is not None:
            ours, theirs = (torch.zeros_like(m.second) if m.drift is None else m.drift for m in (self, other))
            drift = ours.lerp(theirs, share)
        second, mean_abs = self.second.lerp(other.second, share), self.mean_abs.lerp(other.mean_abs, share)
        return Moments(self.tokens + other.tokens, second, mean_abs, drift)

    @property
    def energy(self) -> Tensor:
        """x̃², [in]."""
        return self.second if self.second.ndim == 1 else self.second.diagonal()

    @property
    def importance(self) -> Tensor:
        """How much each column's error counts: its energy over the mean, and something for what the data lacked."""
        return self.energy / self.energy.mean().clamp(min=1e-30) + _UNSEEN

    @property
    def is_finite(self) -> bool:
        parts = (part for part in (self.second, self.drift) if part is not None)
        return all(bool(torch.stack(tuple(part.aminmax())).isfinite().all()) for part in parts)

    def divided(self, factors: Tensor) -> Moments:
        """The moments of the inputs divided by `factors`, [in], in the memory of `self`, which is used up."""
        square = (factors[:, None] if self.second.ndim == 2 else factors) * factors
        drift = None if self.drift is None else self.drift.div_(square)
        return Moments(self.tokens, self.second.div_(square), self.mean_abs / factors, drift)

    def reordered(self, order: Tensor) -> Moments:
        second, drift = (
            one if one is None else one[order][:, order] if one.ndim > 1 else one[order]
            for one in (self.second, self.drift)
        )
        assert second is not None
        return Moments(self.tokens, second, self.mean_abs[order], drift)

    def damped(self, order: Tensor, scale: float, damping: float, own_damping: float) -> Tensor:
        """A copy of the second moments, in that order and over `scale`, with the diagonal raised."""
        hessian = self.second.index_select(0, order).gather(1, order.expand(len(order), -1)).div_(scale)
        hessian.diagonal().mul_(1 + own_damping).add_(damping)
        return hessian

    def output_error(self, miss: Tensor) -> float:
        """The mean squared length of the change in the output, when the weight changes by `miss`, [out, in]."""
        return (miss @ self.second).mul_(miss).sum().item()

    def excess_error(self, one: Tensor, other: Tensor, weight: Tensor) -> Tensor:
        """By row: the squared error of `one`, less that of `other`, against `weight` in the source model."""
        slope = (one + other).sub_(weight, alpha=2) @ self.second
        if self.drift is not None:
            slope.addmm_(weight, self.drift, alpha=-2)
        return slope.mul_(one - other).sum(1)


def diagonal_blocks(square: Tensor, size: int) -> Tensor:
    """A view: `[blocks, size, size]`."""
    return square.unflatten(0, (-1, size)).unflatten(2, (-1, size)).diagonal(0, 0, 2).permute(2, 0, 1)


def _drift(seen: Tensor, source: Tensor) -> Tensor:
    return (source.float() - seen).T @ seen


def _gram(x: Tensor, diagonal: bool = False) -> Tensor:
    """xᵀx. It is symmetric, so only the upper panels are multiplied."""
    if diagonal:
        return (x * x).sum(0)
    width, step = x.shape[1], _PANEL if x.is_cpu else _GPU_PANEL
    gram = x.new_empty(width, width)
    for start in range(0, width, step):
        panel = x[:, start : start + step].T @ x[:, start:]
        gram[start:, start : start + step] = panel.T
        gram[start : start + step, start:] = panel
    return gram
