"""Undoes the shrinkage of a matrix that is rounded to few bits.

The rounding with the least error makes a matrix's outputs smaller, by about the share of them that is lost. An expert
multiplies three such matrices' gains, and the shortfall adds up from layer to layer where random errors partly cancel.
So the model is better off with outputs of the right size, though each matrix's own error then grows a little.
"""

import torch
from torch import Tensor

from calibrators.formats.ggml import Ggml
from calibrators.formats.scheme import Quantized
from calibrators.formats.trainable import multiplied, read_scales, with_scales
from calibrators.solvers.moments import Moments

_MOST_BITS = 3  # at four, the outputs shrink by under 1%
_ROWS, _MOST_GAIN = 32, 1.25


def without_shrinkage(quantized: Quantized, weight: Tensor, inputs: Moments) -> Quantized:
    """Enlarge the scales until the outputs, projected on those of `weight`, are as large as those."""
    scheme = quantized.scheme
    if not isinstance(scheme.weights, Ggml) or scheme.bits > _MOST_BITS:
        return quantized
    rows = slice(None, None, max(len(weight) // _ROWS, 1))
    exact, sample = weight[rows].float(), {name: tensor[rows] for name, tensor in quantized.tensors.items()}
    along = exact @ inputs.second
    gain = (along * exact).sum() / (along * scheme.weights.decode(sample, exact.shape, torch.float32)).sum()
    gain = gain.nan_to_num_(1.0, 1.0, 1.0).clamp_(1.0, _MOST_GAIN)
    return with_scales(quantized, multiplied(scheme.weights, read_scales(quantized), gain))
