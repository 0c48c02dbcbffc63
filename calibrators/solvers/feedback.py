"""Rounds columns with error feedback, each block under the best of several scales, in torch or by a kernel.

A *panel* is the blocks whose errors are then passed on to all later columns in one matrix product.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from calibrators import kernels
from calibrators.formats.elements import Element
from calibrators.formats.nvfp4 import Nvfp4
from calibrators.formats.search import Search, select
from calibrators.formats.weights import BlockSearch
from calibrators.kernels import gpu
from calibrators.numerics import IQ4_GRID, has_kernels

# In columns. They decide the order of sums, and so the bytes.
_PANEL, _PANEL_IN_ONE_LAUNCH = 128, 512

Feed = Callable[[Tensor, Tensor, Tensor, slice], object]  # the panel, its factor and errors, and the block that is next


def panel_width(search: Search, columns: Tensor) -> int:
    width = _PANEL_IN_ONE_LAUNCH if _is_one_launch(search, columns) else _PANEL
    return max(width // search.size, 1) * search.size


def round_panel(panel: Tensor, factor: Tensor, search: Search, blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Round float32 `[columns, out]` in place. Return it, its scaled errors, and the scales `[blocks, out, ...]`.

    `blocks` are the places of its blocks in a row of the weight.
    """
    if not _is_one_launch(search, panel):
        return _by_blocks(search, blocks, _feed_at_once, panel, factor)
    assert isinstance(search, BlockSearch) and isinstance(search.weights, Nvfp4)

    def reference(panel: Tensor, factor: Tensor, tensor_scale: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        anywhere = torch.arange(len(panel) // search.size)  # no NVFP4 block depends on its place
        return _by_blocks(replace(search, tensor_scale=tensor_scale), anywhere, _feed_in_order, panel, factor)

    return gpu.round_nvfp4_panel(reference, panel, factor, search.tensor_scale, lowest_code=search.weights.lowest_code)


def _is_one_launch(search: Search, columns: Tensor) -> bool:
    return isinstance(search, BlockSearch) and type(search.weights) is Nvfp4 and not columns.is_cpu


def _by_blocks(
    search: Search, blocks: Tensor, feed: Feed, panel: Tensor, factor: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    errors, scales = torch.empty_like(panel), []
    for first, place in zip(range(0, len(panel), search.size), blocks.split(1), strict=True):
        feed(panel, factor, errors, span := slice(first, first + search.size))
        candidates = search.candidates(panel[span].T[:, None], (slice(None), place))[:, :, 0]
        steps, offsets = search.grids(candidates)
        best, panel[span], errors[span] = round_block(panel[span], factor[span, span], steps, offsets, search.element)
        scales.append(select(candidates, best))
    return panel, errors, torch.stack(scales)


def _feed_at_once(panel: Tensor, factor: Tensor, errors: Tensor, span: slice) -> None:
    panel[span].addmm_(factor[: span.start, span].T, errors[: span.start], alpha=-1)


def _feed_in_order(panel: Tensor, factor: Tensor, errors: Tensor, span: slice) -> None:
    """Feed the errors forward a column at a time, which a kernel can do to the same bits."""
    for column in range(max(2 * span.start - span.stop, 0), span.start):
        panel[span.start :] -= factor[column, span.start :, None] * errors[column]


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
    if element.grid == IQ4_GRID:  # Triton's kernel knows only the grids of floats and integers
        return _by_torch(element, block, factor, steps, offsets)
    settings = {"grid": element.grid, "size": len(block), "choices": len(steps)}
    return gpu.round_block(partial(_by_torch, element), block, factor, steps, offsets, **settings)


def _by_torch(
    element: Element, block: Tensor, factor: Tensor, steps: Tensor, offsets: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    rounded = block[:, None].repeat(1, len(steps), 1)
    errors = torch.empty_like(rounded)
    loss = torch.zeros_like(steps)
    inverses, weights = 1 / steps, 1 / factor.diagonal()
    for i, column in enumerate(rounded):
        nearest = element.round((column - offsets) * inverses) * steps + offsets
        errors[i] = (column - nearest) * weights[i]
        rounded[i] = nearest
        rounded[i + 1 :] -= factor[i, i + 1 :, None, None] * errors[i]
        loss += errors[i] * errors[i]
    best = loss.nan_to_num_(torch.inf, torch.inf).argmin(0)
    picks = best.expand(len(block), 1, -1)
    return best, rounded.gather(1, picks)[:, 0], errors.gather(1, picks)[:, 0]
