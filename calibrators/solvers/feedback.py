"""Rounds columns with error feedback, each block under the best of several scales, in torch or by a kernel.

A *panel* is the blocks whose errors are then passed on to all later columns in one matrix product. A kernel rounds a
whole panel in one call, whatever the format.
"""

from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from calibrators import kernels
from calibrators.formats.elements import Element
from calibrators.formats.ggml.codebook_search import CodebookSearch
from calibrators.formats.search import Search, select
from calibrators.formats.trials import stored_steps_by_torch
from calibrators.kernels import gpu
from calibrators.numerics import has_kernels

# In columns. They decide the order of sums, and so the bytes.
_PANEL, _PANEL_IN_ONE_LAUNCH = 128, 512


class Grouping(NamedTuple):
    """How many columns are rounded as one, share a scale, and make a panel."""

    vector: int
    block: int
    panel: int

    @staticmethod
    def of(search: Search, columns: Tensor) -> "Grouping":
        width = _PANEL if columns.is_cpu else _PANEL_IN_ONE_LAUNCH
        return Grouping(search.element.vector, search.size, max(width // search.size, 1) * search.size)


def round_panel(panel: Tensor, factor: Tensor, search: Search, blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Round float32 `[columns, out]` in place. Return it, its scaled errors, and the scales `[blocks, out, ...]`.

    `blocks` are the places of its blocks in a row of the weight.
    """
    rounded, errors, chosen = _round_panel(panel.contiguous(), factor, search, blocks, None)
    return panel if rounded is panel else panel.copy_(rounded), errors, search.scales_of(chosen)


def improve_panel(
    panel: Tensor,
    scales: Tensor,
    slopes: Tensor,
    hessian: Tensor,
    factors: tuple[Tensor, Tensor],
    search: Search,
    blocks: Tensor,
) -> Tensor:
    """Round each block again with the others fixed, and keep that in the rows where it is better. Return the changes.

    Args:
        panel, scales: as `round_panel` gave them. Both are changed in place.
        slopes: `[columns, out]`, the panel's rows of the Hessian times the errors of the whole matrix.
        hessian: the panel's own part, `[columns, columns]`.
        factors: the inverses of that part's diagonal blocks, and their upper Cholesky factors, `[blocks, size, size]`.
    """
    (inverses, uppers), sides = factors, (len(blocks), search.size)
    free = panel - (inverses @ slopes.unflatten(0, sides)).flatten(0, 1)  # where each block would go if not rounded
    # How far that moves when an earlier column changes. Within a block, errors are fed forward as they were at first.
    pulls = torch.einsum("ebi,bji->ebj", hessian.unflatten(1, sides), inverses).contiguous()
    pulls.view(*sides, *sides).diagonal(0, 0, 2).copy_(uppers.permute(1, 2, 0))
    rounded, changes, chosen = _round_panel(free.contiguous(), pulls.flatten(1), search, blocks, panel)
    panel.copy_(rounded)
    is_better = chosen[0, ..., None] != 0 if search.rule.has_offsets else chosen[0] != 0
    torch.where(is_better, search.scales_of(chosen), scales, out=scales)
    return changes


def _round_panel(
    panel: Tensor, factor: Tensor, search: Search, blocks: Tensor, old: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the panel, what its columns feed forward, and the steps and offsets, `[2, blocks, out]`.

    Given `old` values, a block keeps them wherever they are no worse, which a step of zero marks. The columns then
    feed forward how far they have moved from those, and not their errors.
    """
    rule, codes, size = search.rule, search.element.grid, search.size
    units = search.units_at((slice(None), blocks), (panel.shape[1], len(blocks))).mT
    if isinstance(search, CodebookSearch):
        return search.round_panel(panel, factor, units[0], old)
    if has_kernels(panel):
        return kernels.gptq.round_panel(panel, factor, units, old, rule, codes, size)
    settings = {"rule": rule, "codes": codes, "size": size, "again": old is not None}
    return gpu.round_panel(partial(_by_blocks, search), panel, factor, units, old, **settings)


def _by_blocks(
    search: Search, panel: Tensor, factor: Tensor, units: Tensor, old: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    fed, chosen = torch.empty_like(panel), panel.new_zeros((2, *units.shape[1:]))
    for block, first in enumerate(range(0, len(panel), search.size)):
        span = slice(first, first + search.size)
        free, own = panel[span], factor[span, span]
        tried = stored_steps_by_torch(search.rule, search.element.grid, free.amin(0), free.amax(0), units[:, block])
        offsets = tried[1] if search.rule.has_offsets else torch.zeros_like(tried[0])
        best, rounded, fed[span] = _by_torch(search.element, free, own, tried[0], offsets)
        chosen[0, block], chosen[1, block] = select(tried[0], best), select(offsets, best)
        if old is not None:
            is_better = _sum_of_squares(fed[span]) < _sum_of_squares(_errors_of(old[span], free, own))
            rounded, chosen[0, block] = rounded.where(is_better, old[span]), chosen[0, block].where(is_better, 0.0)
            fed[span] = rounded - old[span]
        panel[span] = rounded
        for column in range(first, span.stop):  # one at a time, which a kernel can do to the same bits
            panel[span.stop :] -= factor[column, span.stop :, None] * fed[column]
    return panel, fed, chosen


def _errors_of(rounded: Tensor, block: Tensor, factor: Tensor) -> Tensor:
    """Return the scaled errors that rounding the block to these values would give."""
    errors, weights = block.clone(), 1 / factor.diagonal()
    for i in range(len(block)):
        errors[i] = (errors[i] - rounded[i]) * weights[i]
        errors[i + 1 :] -= factor[i, i + 1 :, None] * errors[i]
    return errors


def _sum_of_squares(errors: Tensor) -> Tensor:
    return reduce(torch.add, errors * errors)


def round_block(
    block: Tensor, factor: Tensor, steps: Tensor, offsets: Tensor | None, element: Element
) -> tuple[Tensor, Tensor, Tensor]:
    """Run the block's GPTQ steps under every candidate, and keep the one of least loss for each row of the weight.

    Args:
        block: `[size, out]` weights, float32, in the order in which they are rounded.
        factor: `[size, size]`, the block's part of the upper Cholesky factor of the inverse Hessian.
        steps, offsets: `[candidates, out]`. The first wins a tie.

    Returns:
        The winning candidates `[out]`, the rounded weights, and the scaled errors to feed forward, both `[size, out]`.
    """
    offsets = torch.zeros_like(steps) if offsets is None else offsets
    if has_kernels(block):
        return kernels.gptq.round_block(block, factor, steps, offsets, element.grid)
    settings = {"grid": element.grid, "size": len(block), "choices": len(steps)}
    return gpu.round_block(partial(_by_torch, element), block, factor, steps, offsets, **settings)


def _by_torch(
    element: Element, block: Tensor, factor: Tensor, steps: Tensor, offsets: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    rounded = block[:, None].repeat(1, len(steps), 1)
    errors = torch.empty_like(rounded)
    inverses, weights = 1 / steps, 1 / factor.diagonal()
    for i, column in enumerate(rounded):
        nearest = element.round((column - offsets) * inverses) * steps + offsets
        errors[i] = (column - nearest) * weights[i]
        rounded[i] = nearest
        rounded[i + 1 :] -= factor[i, i + 1 :, None, None] * errors[i]
    best = _sum_of_squares(errors).nan_to_num_(torch.inf, torch.inf).argmin(0)
    picks = best.expand(len(block), 1, -1)
    return best, rounded.gather(1, picks)[:, 0], errors.gather(1, picks)[:, 0]
