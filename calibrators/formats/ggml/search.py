"""The steps and offsets that a block type can store. A "scale" is a step, or with offsets the pair on a last axis."""

import math
from dataclasses import dataclass, replace
from functools import cache
from itertools import product

import torch
from torch import Tensor

from calibrators.formats.elements import FromMinusOne, Nonlinear
from calibrators.formats.ggml.fields import Values
from calibrators.formats.ggml.types import BlockType
from calibrators.formats.search import Search, Tensors, Where, best, joined, select, slabs
from calibrators.formats.trials import exact_steps, float_grid
from calibrators.kernels.rule import PEAK, RANGE, RANGE_FROM_ZERO, SIGNED_PEAK, Rule, Trial
from calibrators.numerics import constant, divide

_LEAST_HALF, LARGEST_HALF = 2.0**-24, 65504.0
# Where a block's peak is put, in steps past the end of the grid. The first is where `max` puts it.
_REACHES = (0.0, -0.9, -0.6, -0.3, 0.25, 0.5, 0.8, 1.15, 1.6)
_FINE_REACHES = (0.0, -2.4, -1.9, -1.4, -1.0, -0.6, -0.3, 0.3, 0.6)  # a fine grid gains by luck, and not by clipping
_COARSE_REACHES = (0.0, 0.35, 0.7, 1.1, 1.5, 2.0)
_IQ4_STEP = 14.0
_TRIMS = (0.0, 0.3, 0.65)  # what is cut off each end of a range, in steps
_STRESS = 3.0  # how much more a weight at the end of the grid counts than one at zero
_MOVES = (0.0, -1.0, 1.0)


@dataclass(frozen=True, eq=False)
class BlockTypeSearch(Search):
    kind: BlockType
    fitted: tuple[Tensor, Tensor] | None = None  # the steps and offsets that the units, `d` and `-m`, were settled for

    @staticmethod
    def of(kind: BlockType, weight: Tensor, energy: Tensor | None, searches: bool = True) -> "BlockTypeSearch":
        units = constant((1.0, 1.0, _LEAST_HALF), torch.float32, weight.device)
        free = BlockTypeSearch(kind.element, kind.run, _rule(kind), units, kind)
        if kind.sub_scales is None:
            return free
        steps, offsets = fitted = free._fit(weight, energy, searches)
        _, _, lowest, highest = kind.sub_scales.grid
        by_block = kind.size // kind.run
        largest = _signed_peaks(steps.unflatten(1, (-1, by_block)))
        d = to_half(divide(largest, lowest or highest))
        m = to_half(divide(offsets.unflatten(1, (-1, by_block)).amin(-1).clamp_(max=0), -highest)).abs_()
        units = torch.stack((d, -m, torch.ones_like(d))).repeat_interleave(by_block, 2)
        return replace(free, units=units, fitted=fitted)

    def plain(self, weight: Tensor) -> Tensor:
        return self._stored(*(self.fitted or self._fit(weight, None, searches=False)), (slice(None), slice(None)))

    def least_error(self, weight: Tensor, energy: Tensor | None = None) -> Tensor:
        (steps, offsets), chosen = self.fitted or self._fit(weight, energy), []
        if self.kind.sub_scales is None:
            return self._stored(steps, offsets, (slice(None), slice(None)))
        shifts = product(_MOVES, _MOVES) if self.kind.has_offsets else ((move, 0.0) for move in (*_MOVES, -2.0, 2.0))
        moves = [_column(row, weight.device) for row in zip(*shifts, strict=True)]
        for rows in slabs(weight):
            near = self._stored(steps[rows], offsets[rows], (rows, slice(None)), *moves)
            chosen.append(select(near, self._best(weight[rows], energy, *self.grids(near))[0]))
        return joined(chosen)

    def pack(self, weight: Tensor, scales: Tensor) -> Tensors:
        kind = self.kind
        codes = weight.new_empty((len(weight), weight.shape[1] // kind.size * kind.nbytes), dtype=torch.uint8)
        for rows in slabs(weight):
            steps, offsets = self.grids(scales[rows])
            tiles = weight[rows].float().unflatten(1, (-1, self.size))
            levels = self.element.levels((tiles if offsets is None else tiles - offsets[..., None]) / steps[..., None])
            if self.element.bits == 8:  # llama.cpp never writes -128, which its kernels cannot negate
                levels.clamp_(min=1)
            values = {"q": levels.reshape(-1, kind.size)} | self._scale_values(steps, offsets, rows)
            codes[rows] = torch.cat([field.write(values) for field in kind.fields], -1).view(len(tiles), -1)
        return {"codes": codes, "scales": codes.new_empty((len(weight), 0))}

    def _best(
        self, weight: Tensor, energy: Tensor | None, steps: Tensor, offsets: Tensor | None, refits: int = 0
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Pick among candidates. Without `energy`, large weights count for more: they tend to meet large inputs."""
        reach = (self.element.grid[3] - self.element.grid[2]) / 2
        return best(weight, energy, steps, offsets, self.element, refits, _STRESS / reach**2 if energy is None else 0.0)

    def _scale_values(self, steps: Tensor, offsets: Tensor | None, rows: slice) -> Values:
        offsets = torch.zeros_like(steps) if offsets is None else offsets
        if self.kind.sub_scales is None:
            return {"d": steps.half().reshape(-1, 1), "m": offsets.half().reshape(-1, 1)}
        by_block, levels = self.kind.size // self.size, self.kind.sub_scales.levels
        d, minus_m = self.units[:2, rows].reshape(2, -1, by_block)
        s, o = levels(steps.reshape(-1, by_block) / d), levels(offsets.reshape(-1, by_block) / minus_m)
        return {"d": d[:, :1].half(), "m": -minus_m[:, :1].half(), "s": s, "o": o}

    def _fit(self, weight: Tensor, energy: Tensor | None, searches: bool = True) -> tuple[Tensor, Tensor]:
        parts = []
        for rows in slabs(weight):
            part = weight[rows].float()
            tiles = part.unflatten(1, (-1, self.size))
            steps, offsets = exact_steps(self.rule, tiles.amin(-1), tiles.amax(-1))
            steps = _nonzero(steps)
            if searches:
                given = offsets if self.kind.has_offsets else None
                parts.append(self._best(part, energy, steps, given, refits=1 if given is None else 2)[1:])
            else:
                parts.append((steps[0], offsets[0]))
        return joined([part[0] for part in parts]), joined([part[1] for part in parts])

    def _stored(
        self,
        steps: Tensor,
        offsets: Tensor,
        where: Where,
        step_moves: Tensor | float = 0.0,
        offset_moves: Tensor | float = 0.0,
    ) -> Tensor:
        """Return the nearest scales that can be stored, moved by the given numbers of sub-block scale steps."""
        if (grid := self.kind.sub_scales) is None:
            return torch.stack((to_half(steps), to_half(offsets)), -1) if self.kind.has_offsets else to_half(steps)
        d, minus_m, _ = self.units_at(where, steps.shape)
        s = grid.round(steps / d + step_moves)
        rounded = torch.where(s == 0, 1.0, s) * d
        if not self.kind.has_offsets:
            return rounded
        centred = offsets + (steps - rounded) * (self.element.grid[3] / 2)
        return torch.stack((rounded, grid.round(centred / minus_m + offset_moves) * minus_m), -1)


@cache
def _rule(kind: BlockType) -> Rule:
    grid = kind.sub_scales.grid if kind.sub_scales else float_grid(torch.float16)
    if not kind.has_offsets:
        return Rule(PEAK if kind.element.bits == 8 else SIGNED_PEAK, tuple(map(Trial, _ends(kind))), grid)
    tried = (Trial(kind.element.grid[3] + below + above, trim=below) for below, above in product(_TRIMS, _TRIMS))
    return Rule(RANGE_FROM_ZERO if kind.sub_scales else RANGE, tuple(tried), grid, grid)


def _ends(kind: BlockType) -> tuple[float, ...]:
    """List the values that a block's peak may be given. A step takes either sign, so the grid's longer side is used."""
    _, _, lowest, highest = kind.element.grid
    if isinstance(kind.element, Nonlinear):
        return tuple(end + reach * _IQ4_STEP * end / abs(end) for end in (lowest, highest) for reach in _REACHES)
    if isinstance(kind.element, FromMinusOne):
        return tuple(end + math.copysign(reach, end) for end in (highest, lowest) for reach in _COARSE_REACHES)
    if kind.element.bits == 8:
        return tuple(highest + 2 * reach for reach in _FINE_REACHES if reach <= 0)
    return tuple(lowest - reach for reach in (_REACHES if kind.element.bits < 5 else _FINE_REACHES))


def _column(values: tuple[float, ...], device: torch.device) -> Tensor:
    return constant(values, torch.float32, device)[:, None, None]


def _signed_peaks(x: Tensor) -> Tensor:
    low, high = x.amin(-1), x.amax(-1)
    return torch.where(-low > high, low, high)


def _nonzero(x: Tensor) -> Tensor:
    return x.abs().clamp_(min=_LEAST_HALF).copysign_(x)


def to_half(x: Tensor) -> Tensor:
    """Round to a finite float16 value other than zero."""
    return _nonzero(x).clamp_(-LARGEST_HALF, LARGEST_HALF).half().float()
