"""Rounds one block of columns with error feedback, under the best of several scales. Torch, beside its kernels."""

from functools import partial

import torch
from torch import Tensor

from calibrators.formats.elements import Element
from calibrators.kernels import gpu
from calibrators.numerics import has_kernels


def round_block(
    block: Tensor, factor: Tensor, steps: Tensor, offsets: Tensor | None, element: Element
) -> tuple[Tensor, Tensor, Tensor]:
    """For each row of the weight, run the block's GPTQ steps under every candidate, and keep the least loss.

    Args:
        block: `[size, out]` weights, float32, in the order in which they are rounded.
        factor: `[size, size]`, the block's part of the upper Cholesky factor of the inverse Hessian.
        steps, offsets: `[candidates, out]`. The first wins a tie.

    Returns:
        The winning candidates `[out]`, the rounded weights, and the scaled errors to feed forward, both `[size, out]`.
    """
    offsets = torch.zeros_like(steps) if offsets is None else offsets
    if has_kernels(block):
        from calibrators.kernels import gptq

        return gptq.round_block(block, factor, steps, offsets, element.grid)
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
