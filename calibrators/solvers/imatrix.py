"""Calibrators `imatrix` and `hessian`: the search of `mse`, with each error weighted by what the inputs show."""

from typing import ClassVar

import torch
from torch import Tensor

from calibrators.formats import Scheme
from calibrators.formats.scheme import Quantized
from calibrators.formats.search import select
from calibrators.numerics import diagonal_blocks
from calibrators.solvers.calibrator import Calibrator
from calibrators.solvers.moments import Moments

_DAMPING = 0.01  # so that a block whose inputs were all zero is rounded by squared error


class Imatrix(Calibrator):
    """Each column's error counts by the energy of its input."""

    name = "imatrix"
    needs_data: ClassVar[bool] = True
    reads_diagonal: ClassVar[bool] = True
    rows_are_independent: ClassVar[bool] = True
    leaves: ClassVar[float] = 0.6
    bytes_per_weight: ClassVar[int] = 20
    square_matrices: ClassVar[int] = 1

    def refusal(self, scheme: Scheme) -> str | None:
        return None if scheme.weights.has_short_blocks else "it picks a scale for each short block of a row"

    def encode(self, weight: Tensor, scheme: Scheme, amax: float, inputs: Moments | None) -> Quantized:
        assert inputs is not None
        search = scheme.weights.search(weight, amax, importance := inputs.importance)
        return Quantized(scheme, weight.shape, **search.pack(weight, search.least_error(weight, importance)))


class Hessian(Imatrix):
    """Each scale is the candidate that changes the output least, going by its own block's inputs."""

    name = "hessian"
    reads_diagonal: ClassVar[bool] = False
    leaves: ClassVar[float] = 0.5

    def encode(self, weight: Tensor, scheme: Scheme, amax: float, inputs: Moments | None) -> Quantized:
        assert inputs is not None
        search = scheme.weights.search(weight, amax, inputs.importance)
        size = search.size
        blocks = diagonal_blocks(inputs.second, size)
        energy = blocks.diagonal(0, 1, 2).mean(-1).clamp(min=1e-30)[:, None, None]
        blocks = blocks / energy + _DAMPING * torch.eye(size, device=weight.device)
        chosen = []
        for rows, _ in scheme.weights.slabs(weight):
            by_row = weight[rows].float().unflatten(1, (-1, size))
            candidates = search.candidates(by_row, (rows, slice(None)))
            misses = (search.nearest(by_row, scales).sub_(by_row).transpose(0, 1) for scales in candidates)
            losses = torch.stack([(miss @ blocks).mul_(miss).sum(-1).T for miss in misses])
            chosen.append(select(candidates, losses.nan_to_num_(torch.inf, torch.inf).min(0).indices))
        return Quantized(scheme, weight.shape, **search.pack(weight, torch.cat(chosen).contiguous()))
