"""Calibrator `mse`: each scale is the candidate that leaves the least squared error in the weights."""

import torch
from torch import Tensor

from calibrators.formats import Scheme
from calibrators.formats.scheme import Quantized
from calibrators.solvers.calibrator import Calibrator
from calibrators.solvers.moments import Moments


class Mse(Calibrator):
    name = "mse"

    def encode(self, weight: Tensor, scheme: Scheme, amax: float, inputs: Moments | None) -> Quantized:
        if scheme.weights.needs_search:
            search = scheme.weights.search(weight, amax)
            return Quantized(scheme, weight.shape, **search.pack(weight, search.least_error(weight)))
        tensor_scale = scheme.weights.tensor_scale(amax, weight.device)
        scales = scheme.weights.exact_scales(weight, amax)
        if scales is None:
            scales = scheme.weights.max_scales(weight, amax)
            for rows, scale_rows in scheme.weights.independent_slabs(weight):
                scales[scale_rows] = _search(weight[rows], scheme, scales[scale_rows], tensor_scale)
        return scheme.pack(weight, scales, tensor_scale)


def _search(weight: Tensor, scheme: Scheme, start: Tensor, tensor_scale: Tensor | None) -> Tensor:
    """Return the scales of least error. A candidate replaces `start` only where it is strictly better."""
    best, least = start, scheme.weights.errors(weight, scheme.weights.steps(start, tensor_scale))
    for candidate in scheme.weights.candidates(start):
        error = scheme.weights.errors(weight, scheme.weights.steps(candidate, tensor_scale))
        better = error < least
        best, least = torch.where(better, candidate, best), torch.where(better, error, least)
    return best
