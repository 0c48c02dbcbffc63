"""Describes what a solver may choose for each block of one matrix, whatever the format stores.

A solver takes `candidates`, then `grids` to round under them, then `pack` with those that it picked. Until they are
packed, scales are float32: a step or, in a format with offsets, the pair on a last axis.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

import torch
from torch import Tensor

from calibrators import kernels
from calibrators.formats.elements import Element
from calibrators.formats.trials import stored_steps
from calibrators.kernels import gpu
from calibrators.kernels.rule import Rule
from calibrators.numerics import LEAST_SPREAD, has_kernels

Tensors = dict[str, Tensor]  # a stored matrix, by the names in its format's `layout`
Where = tuple[slice, slice | Tensor]  # rows and blocks

_SLAB, _GPU_SLAB = 1 << 19, 1 << 24  # weights whose candidates are held at once


@dataclass(frozen=True, eq=False)
class Search(ABC):
    element: Element
    size: int  # the columns of a block
    rule: Rule
    units: Tensor  # those of the rule: [3] for all blocks alike, or [3, out, blocks]

    def units_at(self, where: Where, shape: tuple[int, ...]) -> Tensor:
        """Return `[3, rows, blocks]` for the blocks at `where`, which have this shape."""
        return (
            self.units[:, None, None].expand(3, *shape) if self.units.ndim == 1 else self.units[:, where[0], where[1]]
        )

    def candidates(self, tiles: Tensor, where: Where) -> Tensor:
        """Return scales `[candidates, rows, blocks, ...]` for float32 `[rows, blocks, size]`, which lie at `where`."""
        low, high = tiles.amin(-1), tiles.amax(-1)
        return self.scales_of(stored_steps(self.rule, self.element.grid, low, high, self.units_at(where, low.shape)))

    def scales_of(self, grids: Tensor) -> Tensor:
        """Turn steps, and any offsets, from a first axis into scales."""
        return grids.movedim(0, -1) if self.rule.has_offsets else grids[0]

    def grids(self, scales: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the steps that multiply the element's values, and any offsets that are then added."""
        return (scales[..., 0], scales[..., 1]) if self.rule.has_offsets else (scales, None)

    @abstractmethod
    def pack(self, weight: Tensor, scales: Tensor) -> Tensors:
        """Round `weight` to the nearest codes under scales `[out, blocks, ...]`."""

    def pack_rounded(self, weight: Tensor, scales: Tensor) -> Tensors:
        """Do `pack` for weights that have been rounded under these scales already."""
        return self.pack(weight, scales)

    def shifted(self, pick: Callable[[Tensor], Tensor]) -> "Search":
        """Return the search with each row's scale as `pick` chooses it among equally good steps `[candidates, out]`."""
        return self

    def nearest(self, tiles: Tensor, scales: Tensor) -> Tensor:
        """Return what `pack` and decoding would make of float32 `[rows, blocks, size]`, under each block's scale."""
        steps, offsets = self.grids(scales)
        if has_kernels(tiles):
            return kernels.search.nearest(tiles, steps, offsets, self.element.grid)
        return gpu.nearest(partial(_nearest, self.element), tiles, steps, offsets, grid=self.element.grid)

    def least_error(self, weight: Tensor, energy: Tensor | None = None) -> Tensor:
        """Return each block's candidate of least squared error. A column's error counts by its `energy`, `[in]`."""
        chosen = []
        for rows in slabs(weight):
            candidates = self.candidates(weight[rows].float().unflatten(1, (-1, self.size)), (rows, slice(None)))
            chosen.append(select(candidates, best(weight[rows], energy, *self.grids(candidates), self.element)[0]))
        return joined(chosen)

    def project(self, weight: Tensor, energy: Tensor) -> tuple[Tensor, Tensor]:
        """Round a float32 weight under the scales of `least_error`. Return the rounded weight and those scales."""
        scales = self.least_error(weight, energy)
        return self.nearest(weight.unflatten(1, (-1, self.size)), scales).flatten(1), scales


def _nearest(element: Element, tiles: Tensor, steps: Tensor, offsets: Tensor | None) -> Tensor:
    steps = steps[..., None]
    if offsets is None:
        return element.round(tiles / steps) * steps
    return element.round((tiles - offsets[..., None]) / steps) * steps + offsets[..., None]


def joined(parts: list[Tensor]) -> Tensor:
    """Concatenate the results for slabs. A single one is not copied."""
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def slabs(weight: Tensor, shrink: int = 1) -> list[slice]:
    """Return runs of rows. Work that needs more memory for each weight asks for `shrink` times fewer."""
    count = max(1, (_SLAB if weight.is_cpu else _GPU_SLAB) // (shrink * weight.shape[1]))
    return [slice(first, first + count) for first in range(0, len(weight), count)]


def select(candidates: Tensor, picks: Tensor) -> Tensor:
    """Compute `candidates[picks]` elementwise. Scales may have a last axis of their own, or be 8-bit floats."""
    source = candidates.view(torch.uint8) if candidates.itemsize == 1 else candidates
    index = picks.reshape(1, *picks.shape, *[1] * (source.ndim - 1 - picks.ndim)).expand(1, *source.shape[1:])
    return source.gather(0, index)[0].view(candidates.dtype)


def best(
    weight: Tensor,
    energy: Tensor | None,
    steps: Tensor,
    offsets: Tensor | None,
    element: Element,
    refits: int = 0,
    stress: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the index, step and offset of least weighted squared error among `[candidates, rows, blocks]`.

    The first wins a tie. With `refits` of 1, each step is first fitted to its own codes by least squares, and with 2
    the offset too. A weight's error counts by its column's `energy`, plus `stress` times its square in the first's
    steps.
    """
    energy = weight.new_ones(weight.shape[1], dtype=torch.float32) if energy is None else energy
    if has_kernels(weight) and weight.shape[1] // steps.shape[2] in kernels.search.SIZES:
        return kernels.search.best(weight, energy, steps, offsets, element.grid, refits, stress)
    reference = partial(_best_by_torch, element, refits, stress)
    sizes = {"size": weight.shape[1] // steps.shape[2], "choices": len(steps)}
    return gpu.best_steps(
        reference, weight, energy, steps, offsets, grid=element.grid, **sizes, refits=refits, stress=stress
    )


def _best_by_torch(
    element: Element, refits: int, stress: float, weight: Tensor, energy: Tensor, steps: Tensor, offsets: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    tiles, importances = weight.float().unflatten(1, (steps.shape[2], -1)), energy.view(steps.shape[2], -1)
    if stress:
        importances = importances + (tiles / steps[0, ..., None]).square_() * stress
    offsets = torch.zeros_like(steps) if offsets is None else offsets
    lead = torch.zeros_like(steps[0], dtype=torch.long), steps[0], offsets[0], torch.full_like(steps[0], torch.inf)
    for choice, (step, offset) in enumerate(zip(steps, offsets, strict=True)):
        *pair, error = _measure(tiles, importances, step, offset, element, refits)
        error = error * (step / steps[0]).square_()  # in the first's steps, where squares neither overflow nor vanish
        wins, tried = error < lead[3], (torch.full_like(lead[0], choice), *pair, error)
        lead = tuple(torch.where(wins, new, old) for new, old in zip(tried, lead, strict=True))  # type: ignore[assignment]
    return lead[:3]


def _measure(
    tiles: Tensor, importances: Tensor, step: Tensor, offset: Tensor, element: Element, refits: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the refitted step and offset, and their error. The kernels do the same arithmetic, in order."""
    scaled = (tiles - offset[..., None]) * (torch.ones_like(step) / step)[..., None]
    codes = element.round(scaled)
    miss = scaled - codes
    if not refits:
        return step, offset, reduce(torch.add, (importances * miss * miss).unbind(-1))
    of_codes, of_miss = importances * codes, importances * miss
    terms = importances.expand_as(codes), of_codes, of_codes * codes, of_miss, of_miss * codes, of_miss * miss
    n, q, qq, m, mq, mm = reduce(torch.add, torch.stack(terms).unbind(-1))
    mean_q, mean_m = (q / n, m / n) if refits == 2 else (torch.zeros_like(n),) * 2
    covariance, spread = mq - m * mean_q, qq - q * mean_q
    slope = torch.where(spread > n * LEAST_SPREAD, covariance / spread, 0.0)
    return step + step * slope, offset + step * (mean_m - slope * mean_q), mm - m * mean_m - slope * covariance
