"""Finds the range of a matrix, by a kernel where there is one. Importing this compiles nothing."""

import torch
from torch import Tensor

from calibrators import kernels
from calibrators.numerics import has_kernels


def largest_magnitude(x: Tensor) -> float:
    """Return max |x| of a non-empty matrix. The result is not finite if any element is not."""
    if has_kernels(x):
        return float(kernels.tiled.peaks(x, x.shape[1]).numpy().max())
    low, high = torch.aminmax(x)
    return torch.maximum(-low, high).abs().item()
