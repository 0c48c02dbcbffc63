"""Calibrator `mse`: each scale is the candidate that leaves the least squared error in the weights."""

import torch
from torch import Tensor

from calibrators.calibrator import Calibrator
from calibrators.moments import Moments
from calibrators.quantized import Quantized
from calibrators.schemes import Scheme


class Mse(Calibrator):
    name = "mse"

    def encode(self, weight: Tensor, scheme: Scheme, amax: float, inputs: Moments | None) -> Quantized:
        tensor_scale = scheme.tensor_scale(amax, weight.device)
        scales = scheme.exact_scales(weight, amax)
        if scales is None:
            scales = scheme.max_scales(weight, amax)
            for rows, own in scheme.independent_slabs(weight):
                scales[own] = _search(weight[rows], scheme, scales[own], tensor_scale)
        return scheme.pack(weight, scales, tensor_scale)


def _search(weight: Tensor, scheme: Scheme, start: Tensor, tensor_scale: Tensor | None) -> Tensor:
    """A candidate replaces `start` only where it is strictly better."""
    best, least = start, scheme.errors(weight, scheme.steps(start, tensor_scale))
    for candidate in scheme.candidates(start):
        error = scheme.errors(weight, scheme.steps(candidate, tensor_scale))
        better = error < least
        best, least = torch.where(better, candidate, best), torch.where(better, error, least)
    return best
