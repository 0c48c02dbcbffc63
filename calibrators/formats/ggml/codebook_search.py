"""Rounds to a codebook type, with or without error feedback: in batched products, or on a CPU by a kernel.

A vector's signs are those of its weights. Its magnitudes then fall in a cell, and each of that cell's nearest entries
is scored by the exact loss, which a triangular matrix gives. A block does this under a few steps, and keeps the best.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from calibrators import kernels
from calibrators.formats.ggml.codebook import Codebook, cells
from calibrators.formats.ggml.search import to_half
from calibrators.formats.ggml.types import BlockType
from calibrators.formats.search import Search, Tensors, Where, joined, select, slabs
from calibrators.kernels.rule import PEAK, SHIFT, Book, Metric, Rule, Signs
from calibrators.numerics import constant, diagonal_blocks, divide, has_kernels

# The sub-scales that are tried, as moves from the one to start from, which are then rounded down. By the type's bits.
_MOVES = {1: (-0.5, 0.5, 1.5), 2: (-1.0, 0.0, 1.0, 2.0), 3: (-1.5, -0.5, 0.5, 1.5, 2.5)}
_FEW_MOVES, _NO_MOVE = (-0.5, 0.5, 1.5), (0.5,)
_GAINS = {8: 0.84, 4: 0.92}  # the step to start from, in a block's norm over the codebook's RMS. By the entries' length
_EMPHASIS = 0.8  # in that norm a column counts by this power of its cost
_ROOM = 1.3  # the largest sub-scale, over the largest to start from. Feedback makes the weights larger


@dataclass(frozen=True, eq=False)
class CodebookSearch(Search):
    """A scale is a step. In a type that shifts whole blocks, a negative one stands for its size and a shift down."""

    element: Codebook
    kind: BlockType
    energy: Tensor  # [in]: what each column's error counts for, where nothing else is given

    @staticmethod
    def of(kind: BlockType, weight: Tensor, energy: Tensor | None, searches: bool = True) -> "CodebookSearch":
        book, scales, by_block = kind.element, kind.sub_scales, kind.size // kind.run
        assert isinstance(book, Codebook) and scales
        energy = weight.new_ones(weight.shape[1], dtype=torch.float32) if energy is None else energy
        emphasis = _emphasis(book, energy, kind.run)
        starts = joined(
            [_starts(weight[rows].float().unflatten(1, (-1, kind.run)), emphasis) for rows in slabs(weight)]
        )
        largest = starts.unflatten(1, (-1, by_block)).amax(-1)
        units = to_half(divide(largest, scales.grid[3] / _ROOM)).mul_(scales.grid[2])
        rule = Rule(PEAK, (), scales.grid)
        return CodebookSearch(
            book, kind.run, rule, units.repeat_interleave(by_block, 1).expand(3, -1, -1), kind, energy
        )

    def plain(self, weight: Tensor) -> Tensor:
        return self._project(weight, self.energy, _NO_MOVE)[1]

    def candidates(self, tiles: Tensor, where: Where) -> Tensor:
        metric = self._diagonal(self.energy, _MOVES[self.element.bits])
        return _steps(_starts(tiles, metric.emphasis), self.units[0][where], metric)

    def least_error(self, weight: Tensor, energy: Tensor | None = None) -> Tensor:
        return self._project(weight, self.energy if energy is None else energy, _MOVES[self.element.bits])[1]

    def project(self, weight: Tensor, energy: Tensor) -> tuple[Tensor, Tensor]:
        return self._project(weight, energy, _FEW_MOVES)

    def nearest(self, tiles: Tensor, scales: Tensor) -> Tensor:
        settled = self._diagonal(self.energy, _NO_MOVE)
        settled = settled._replace(trials=settled.trials[:1], top=0)
        return _round_rows(self.element.on(tiles.device), settled, tiles.flatten(1), scales)[0].view_as(tiles)

    def pack(self, weight: Tensor, scales: Tensor) -> Tensors:
        return self.pack_rounded(self.nearest(weight.unflatten(1, (-1, self.size)), scales).flatten(1), scales)

    def pack_rounded(self, weight: Tensor, scales: Tensor) -> Tensors:
        kind, parts = self.kind, []
        assert kind.sub_scales
        for rows in slabs(weight):
            steps = scales[rows].abs().reshape(-1, kind.size // self.size)
            d = self.units[0, rows].reshape(steps.shape)[:, :1] / kind.sub_scales.grid[2]
            in_steps = weight[rows].reshape(*steps.shape, -1) / steps[..., None]
            values = self.element.codes(in_steps.flatten(1)) | {"d": d.half(), "s": kind.sub_scales.levels(steps / d)}
            parts.append(torch.cat([field.write(values) for field in kind.fields], -1))
        codes = joined(parts).view(len(weight), -1)
        return {"codes": codes, "scales": codes.new_empty((len(weight), 0))}

    def round_panel(
        self, panel: Tensor, factor: Tensor, units: Tensor, old: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Do for vectors what `solvers/feedback.py` does for single columns. `units` is `[blocks, out]`."""
        length = self.element.length
        own = diagonal_blocks(factor, length)
        identity = torch.eye(length, device=panel.device)
        metric = self._metric(torch.linalg.solve_triangular(own, identity, upper=True), _MOVES[self.element.bits])
        rounded, fed, steps = _round_panel(self.element.on(panel.device), metric, panel, factor, units, old)
        return rounded, fed, steps[None]

    def _project(self, weight: Tensor, energy: Tensor, moves: tuple[float, ...]) -> tuple[Tensor, Tensor]:
        return _round_rows(self.element.on(weight.device), self._diagonal(energy, moves), weight, self.units[0])

    def _diagonal(self, energy: Tensor, moves: tuple[float, ...]) -> Metric:
        return self._metric(energy.sqrt().view(-1, self.element.length).diag_embed(), moves)

    def _metric(self, mixing: Tensor, moves: tuple[float, ...]) -> Metric:
        assert self.kind.sub_scales
        signs = (1.0, -1.0) if self.element.signs == Signs.SHIFTED_BLOCKS else (1.0,)
        trials = constant([x for sign in signs for move in moves for x in (move, sign)], torch.float32, mixing.device)
        flips = mixing.square().sum(-1).flatten()
        emphasis, top = _emphasis(self.element, flips, self.size), (1 << self.kind.sub_scales.bits) - 1
        return Metric(mixing.contiguous(), flips, emphasis, trials.view(-1, 2), top)


def _emphasis(book: Codebook, energy: Tensor, size: int) -> Tensor:
    by_block = energy.view(-1, size) ** _EMPHASIS
    return (by_block / by_block.sum(1, keepdim=True)).mul_((_GAINS[book.length] / book.rms) ** 4).flatten()


def _starts(tiles: Tensor, emphasis: Tensor) -> Tensor:
    """Return the step to start from for each of `[rows, blocks, size]`. A 4-norm clips less than the RMS would."""
    return tiles.square().square_().mul_(emphasis.view(tiles.shape[1:])).sum(-1).sqrt_().sqrt_()


def _steps(starts: Tensor, units: Tensor, metric: Metric) -> Tensor:
    """Return the steps to try, `[trials, *starts]`."""
    moves, signs = metric.trials.T.reshape(2, -1, *[1] * starts.ndim)
    scales = (starts / units.abs() * 0.5 - 0.5 + moves).nan_to_num_(0).clamp_(0, metric.top).floor_()
    return (2 * scales + 1) * units * signs


def _round_rows(book: Book, metric: Metric, weight: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
    """Round `[out, in]` with no feedback. Return that in float32, and the steps, `[out, blocks]`."""
    rounded, steps = weight.new_empty(weight.shape, dtype=torch.float32), units.new_empty(units.shape)
    if has_kernels(weight):
        for rows in slabs(weight):
            kernels.codebook.round_rows(book, metric, weight[rows], units[rows], rounded[rows], steps[rows])
        return rounded, steps
    size = weight.shape[1] // units.shape[1]
    for rows in slabs(weight, book.near.shape[1] * len(metric.trials) // 8):
        tiles = weight[rows].float().unflatten(1, (-1, size))
        tried = _steps(_starts(tiles, metric.emphasis), units[rows], metric)
        values, _, steps[rows] = _round_blocks(book, metric, tiles, None, tried)
        rounded[rows] = values.flatten(1)
    return rounded, steps


def _round_panel(
    book: Book, metric: Metric, panel: Tensor, factor: Tensor, units: Tensor, old: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    if has_kernels(panel):
        return kernels.codebook.round_panel(book, metric, panel, factor, units, old)
    fed, steps, size = torch.empty_like(panel), units.new_empty(units.shape), len(panel) // len(units)
    for block, first in enumerate(range(0, len(panel), size)):
        span, later = slice(first, first + size), slice(first + size, None)
        mixing = metric.mixing.unflatten(0, (len(units), -1))[block]
        own = metric._replace(mixing=mixing, flips=metric.flips[span])
        free = panel[span].T[:, None]
        tried = _steps(_starts(free, metric.emphasis[span]), units[block, :, None], metric)
        rounded, errors, step = (
            x[:, 0].movedim(0, -1) for x in _round_blocks(book, own, free, factor[span, span], tried)
        )
        if old is not None:
            old_errors = torch.linalg.solve_triangular(factor[span, span].T, panel[span] - old[span], upper=False)
            is_better = errors.square().sum(0) < old_errors.square().sum(0)
            rounded, step = rounded.where(is_better, old[span]), step.where(is_better, 0.0)
            errors = rounded - old[span]
        panel[span], fed[span], steps[block] = rounded, errors, step
        panel[later].addmm_(factor[span, later].T, errors, alpha=-1)
    return panel, fed, steps


def _round_blocks(
    book: Book, metric: Metric, tiles: Tensor, factor: Tensor | None, steps: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Round `[rows, blocks, size]` under each of `[trials, rows, blocks]`. Return the best: values, errors, step."""
    length, size = book.entries.shape[1], tiles.shape[-1]
    mixing, flips = metric.mixing.view(-1, size // length, length, length), metric.flips.view(-1, size)
    values = tiles.repeat(len(steps), 1, 1, 1)
    errors, sizes = torch.empty_like(values), steps.abs()[..., None]
    for part, first in enumerate(range(0, size, length)):
        span, later = slice(first, first + length), slice(first + length, None)
        signs, shifts = _variants(book, values, flips, span, steps)
        rounded = _nearest(book, mixing[:, part], values[..., span] / sizes, signs, shifts) * sizes
        errors[..., span] = torch.einsum("trbi,bij->trbj", values[..., span] - rounded, mixing[:, part])
        values[..., span] = rounded
        if factor is not None:
            values[..., later] -= errors[..., span] @ factor[span, later]
    best = errors.square().sum(-1).nan_to_num_(torch.inf, torch.inf).argmin(0)
    return select(values, best), select(errors, best), select(steps, best)


def _variants(book: Book, values: Tensor, flips: Tensor, span: slice, steps: Tensor) -> tuple[Tensor, Tensor]:
    """Return the signs and shifts to try for the vectors at `span`, each with a first axis for the variants."""
    if book.signs >= Signs.SHIFTED_BLOCKS:
        shifts = steps.sign()[None, ..., None] * SHIFT
        return shifts.new_ones(()), shifts if book.signs == Signs.SHIFTED_BLOCKS else torch.cat((shifts, -shifts))
    negative = values[None, ..., span].signbit()
    if book.signs == Signs.EVEN:
        # Of an odd eight, flip the weight that costs least, or the next. Those that are rounded already cannot be.
        end, length = (span.start | 7) + 1, span.stop - span.start
        is_odd = values[..., end - 8 : end].signbit().sum(-1, keepdim=True) % 2 == 1
        costs = values[..., span.start : end].abs() * flips[:, span.start : end]
        cheapest = costs.topk(length // 4, largest=False).indices.movedim(-1, 0)[..., None]
        negative = negative ^ (is_odd & (cheapest == torch.arange(length, device=values.device)))
    return torch.where(negative, -1.0, 1.0), values.new_zeros(())


def _nearest(book: Book, mixing: Tensor, vectors: Tensor, signs: Tensor, shifts: Tensor) -> Tensor:
    """Return the signed, shifted entry of least loss for each of `[trials, rows, blocks, vector]`."""
    near = book.near[cells(book, signs * vectors - shifts)].movedim(-1, 1)
    tried = ((book.levels[book.entries][near].transpose(0, 1) + shifts) * signs).transpose(0, 1).flatten(0, 1)
    losses = torch.einsum("ktrbi,bij->ktrbj", tried - vectors, mixing).square_().sum(-1)
    return select(tried, losses.nan_to_num_(torch.inf, torch.inf).argmin(0))
