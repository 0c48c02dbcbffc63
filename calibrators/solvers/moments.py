"""What calibrators know of a matrix: the moments of its inputs, and for some a guide from the rest of its layer."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from calibrators.products import is_faster_rounded

_PANEL, _GPU_PANEL = 192, 2048
_MOST_PANELS = 16  # a wider panel multiplies faster, but wastes more below the diagonal
_UNSEEN = 0.3
_SAMPLED_ROWS = 128


@dataclass(frozen=True, eq=False)
class Moments:
    """Float32 means over tokens. x̃ is the input that the quantized matrix will get, and x is the source model's.

    How x̃ has drifted from x is known in one of two forms, or in neither if x is x̃. `drift` serves every matrix of a
    fused group. `cross` serves one matrix, and is the smaller if that has more inputs than outputs.
    """

    tokens: float
    second: Tensor  # x̃ᵀx̃, [in, in]; or its diagonal alone, for what reads no more
    mean_abs: Tensor  # |x̃|, [in]
    drift: Tensor | None = None  # (x - x̃)ᵀx̃, [in, in]
    cross: Tensor | None = None  # yᵀx̃, [out, in], where y is the matrix's output in the source model

    @staticmethod
    def of(inputs: Tensor, source: Tensor | None = None, diagonal: bool = False) -> Moments:
        """Measure `[tokens, in]` inputs. `source` holds the same tokens' inputs in the source model."""
        sums = MomentSums(diagonal)
        sums.add(inputs, source)
        assert sums.moments
        return sums.moments

    def blend(self, other: Moments) -> Moments:
        """Return the moments of the tokens of both. They take over the memory of `self`."""
        share = other.tokens / ((self.tokens + other.tokens) or 1)

        def mean(ours: Tensor | None, theirs: Tensor | None) -> Tensor | None:
            if theirs is None:
                return None if ours is None else ours.mul_(1 - share)
            return theirs * share if ours is None else ours.lerp_(theirs, share)

        second, mean_abs = self.second.lerp_(other.second, share), self.mean_abs.lerp(other.mean_abs, share)
        drift, cross = mean(self.drift, other.drift), mean(self.cross, other.cross)
        return Moments(self.tokens + other.tokens, second, mean_abs, drift, cross)

    def of_rows(self, rows: slice) -> Moments:
        """Return the moments for some of the matrix's rows."""
        return self if self.cross is None else replace(self, cross=self.cross[rows])

    def pull(self, weight: Tensor) -> Tensor | None:
        """Return (W(x - x̃))ᵀx̃, `[out, in]`: how the drift's effect on the output goes with each input."""
        if self.cross is not None:
            return torch.addmm(self.cross, weight, self.second, alpha=-1)
        return None if self.drift is None else weight @ self.drift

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
        parts = (part for part in (self.second, self.drift, self.cross) if part is not None)
        return bool(torch.stack([end for part in parts for end in part.aminmax()]).isfinite().all())

    def divided(self, factors: Tensor) -> Moments:
        """Return the moments of the inputs divided by `factors`, `[in]`. They take over the memory of `self`."""
        for square in (self.second, self.drift):
            if square is not None:
                square.div_(factors[:, None] if square.ndim == 2 else factors).div_(factors)
        cross = None if self.cross is None else self.cross.div_(factors)
        return Moments(self.tokens, self.second, self.mean_abs / factors, self.drift, cross)

    def reordered(self, order: Tensor) -> Moments:
        second = self.second[order][:, order] if self.second.ndim == 2 else self.second[order]
        drift = None if self.drift is None else self.drift[order][:, order]
        cross = None if self.cross is None else self.cross[:, order]
        return Moments(self.tokens, second, self.mean_abs[order], drift, cross)

    def damped(self, order: Tensor, scale: float, damping: float, own_damping: float) -> Tensor:
        """Return a copy of the second moments in that order, divided by `scale`, with the diagonal raised."""
        hessian = torch.empty_like(self.second)
        for span in _panels(hessian) if hessian.is_cpu else [slice(None)]:
            rows = self.second.index_select(0, order[span])
            torch.gather(rows, 1, order.expand_as(rows), out=hessian[span]).div_(scale)
        hessian.diagonal().mul_(1 + own_damping).add_(damping)
        return hessian

    def output_error(self, miss: Tensor) -> float:
        """Return the mean squared length of the output's change when the weight changes by `miss`, `[out, in]`."""
        return (miss @ self.second).mul_(miss).sum().item()

    def excess_error(self, candidate: Tensor, baseline: Tensor, weight: Tensor) -> Tensor:
        """Return by row the squared error of `candidate` less that of `baseline`, against the source's output."""
        if self.cross is not None:
            slope = torch.addmm(self.cross, candidate + baseline, self.second, beta=-2)
        else:
            slope = (candidate + baseline).sub_(weight, alpha=2) @ self.second
        if self.drift is not None:
            slope.addmm_(weight, self.drift, alpha=-2)
        return slope.mul_(candidate - baseline).sum(1)


class MomentSums:
    """Keeps the running means of batches of inputs. Each batch is one accumulating product for each of them."""

    def __init__(self, diagonal: bool = False) -> None:
        self._is_diagonal, self._tokens, self._is_mirrored = diagonal, 0, True
        self._means: dict[str, Tensor] = {}

    def add(self, inputs: Tensor, source: Tensor | None = None, output: Tensor | None = None) -> None:
        """Add `[tokens, in]` inputs, with the source model's inputs or `[tokens, out]` outputs for the same tokens."""
        x, width = inputs.detach().float(), inputs.shape[1]
        total = max(self._tokens + len(x), 1)
        kept, new = self._tokens / total, 1 / total
        self._tokens += len(x)

        def mean(name: str, *shape: int) -> Tensor:
            if name not in self._means:
                self._means[name] = x.new_zeros(shape)
            return self._means[name]

        mean("mean_abs", width).mul_(kept).add_(x.abs().sum(0), alpha=new)
        if self._is_diagonal:
            mean("second", width).mul_(kept).add_((x * x).sum(0), alpha=new)
        else:  # it is symmetric, so only the upper panels are multiplied
            second, self._is_mirrored = mean("second", width, width), False
            for span in _panels(second):
                second[span, span.start :].addmm_(x[:, span].T, x[:, span.start :], beta=kept, alpha=new)
        if output is not None:
            mean("cross", output.shape[1], width).addmm_(output.float().T, x, beta=kept, alpha=new)
        elif source is not None and source.dtype == inputs.dtype and is_faster_rounded(inputs):
            # The drift only aims a partial correction, so two digits of each batch's sum are enough.
            drift, change = mean("drift", width, width), source - inputs
            for span in _panels(drift):
                drift[span].mul_(kept).add_(change[:, span].T @ inputs, alpha=new)
        elif source is not None:
            mean("drift", width, width).addmm_((source - x).T, x, beta=kept, alpha=new)
        elif "drift" in self._means:
            self._means["drift"].mul_(kept)

    @property
    def moments(self) -> Moments | None:
        """Return the means so far, in the memory that later batches are added to. It is None before the first."""
        if not self._is_mirrored:
            second, self._is_mirrored = self._means["second"], True
            for span in _panels(second):
                second[span.stop :, span] = second[span, span.stop :].T
        return Moments(self._tokens, **self._means) if self._means else None


def _panels(square: Tensor) -> list[slice]:
    step = max(_PANEL, len(square) // _MOST_PANELS) if square.is_cpu else _GPU_PANEL
    return [slice(start, start + step) for start in range(0, len(square), step)]


@dataclass(frozen=True)
class Guide:
    """A guide holds what a whole layer can tell about one of its matrices, beyond the moments of its input."""

    # For a matrix that adds to the residual stream: rᵀx̃, where r is the stream's error in units of the matrix's output.
    # [2, out, in]: means over the tokens to fit on, and over those held out.
    residual: Tensor | None = None
    # [heads, rows, rows]: the second moments of the gradients at each head's outputs.
    sensitivity: Tensor | None = None

    def gain(self, change: Tensor, rows: slice) -> Tensor:
        """Return by row what a change in those rows takes off the held-out error, beyond what the moments show."""
        return change.new_zeros(len(change)) if self.residual is None else 2 * (change * self.residual[1, rows]).sum(1)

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
    held_out: Moments
    guide: Guide

    @staticmethod
    def by(guide: Guide, fitted: Moments, held_out: Moments) -> Guided:
        return Guided(**vars(fitted), held_out=held_out, guide=guide)

    def reordered(self, order: Tensor) -> Guided:
        guide = self.guide
        if guide.residual is not None:
            guide = replace(guide, residual=guide.residual[..., order])
        return Guided.by(guide, super().reordered(order), self.held_out.reordered(order))


def sampled_rows(rows: int) -> int:
    return len(range(rows)[row_sample(rows)])


def row_sample(rows: int) -> slice:
    """Return evenly spread rows, enough to stand for a matrix. The step is odd, so it takes all places in a head."""
    return slice(None, None, max(rows // _SAMPLED_ROWS - 1, 0) | 1)
