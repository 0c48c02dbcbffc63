"""Calibrator `hessian`: each scale is the candidate that changes the output least, going by its own block's inputs."""

from typing import ClassVar

import torch
from torch import Tensor

from calibrators.formats import Scheme
from calibrators.formats.scheme import Quantized
from calibrators.solvers.calibrator import Calibrator
from calibrators.solvers.moments import Moments

_DAMPING = 0.01  # so that a block whose inputs were all zero is rounded by squared error


class Hessian(Calibrator):
    name = "hessian"
    needs_data: ClassVar[bool] = True
    rows_are_independent: ClassVar[bool] = True

    def supports(self, scheme: Scheme) -> bool:
        return scheme.weights.tile_rows == 1 and scheme.block > 1

    def encode(self, weight: Tensor, scheme: Scheme, amax: float, inputs: Moments | None) -> Quantized:
        assert inputs is not None
        size, tensor_scale = scheme.block, scheme.weights.tensor_scale(amax, weight.device)
        blocks = inputs.second.unflatten(0, (-1, size)).unflatten(2, (-1, size)).diagonal(0, 0, 2).permute(2, 0, 1)
        energy = blocks.diagonal(0, 1, 2).mean(-1).clamp(min=1e-30)[:, None, None]
        blocks = blocks / energy + _DAMPING * torch.eye(size, device=weight.device)
        chosen = []
        for rows, _ in scheme.weights.slabs(weight):
            tiles = scheme.weights.tiles(weight[rows].float()).transpose(0, 1).contiguous()  # [blocks, rows, size]
            candidates = scheme.weights.nearby(scheme.weights.tile_scales(tiles, tensor_scale, weight.dtype))
            misses = (scheme.weights.nearest(tiles, scales, tensor_scale).sub_(tiles) for scales in candidates)
            losses = torch.stack([(miss @ blocks).mul_(miss).sum(-1) for miss in misses])
            chosen.append(select(candidates, losses.nan_to_num_(torch.inf, torch.inf).min(0).indices).transpose(0, 1))
        return scheme.pack(weight, torch.cat(chosen).contiguous(), tensor_scale)


def select(candidates: Tensor, best: Tensor) -> Tensor:
    """`candidates[best]`, elementwise. Stored scales may have a last axis of their own, or be 8-bit floats."""
    source = candidates.view(torch.uint8) if candidates.itemsize == 1 else candidates
    index = best.reshape(1, *best.shape, *[1] * (source.ndim - 1 - best.ndim)).expand(1, *source.shape[1:])
    return source.gather(0, index)[0].view(candidates.dtype)
