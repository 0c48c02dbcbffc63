"""Multiplies a few tokens by a matrix, as in decoding, where converting the matrix would cost more than that."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from calibrators.kernels.elements import KINDS, read, write
from calibrators.kernels.lanes import LANES, floats, sum_of_lanes
from calibrators.kernels.launch import Kernel, arguments
from calibrators.numerics import has_kernels

_MOST_TOKENS = 8
_ROWS = 4  # of the matrix in a work item, each with a sum of its own
_FLOAT32 = KINDS[torch.float32]


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Compute `F.linear(x, weight.to(x))` for `[tokens, in]`, with the sums in another order and no gradient."""
    rows, columns = weight.shape
    fits = weight.is_contiguous() and rows % _ROWS == 0 and columns % LANES == 0
    if not (fits and has_kernels(weight) and x.dtype == torch.float32 and 0 < len(x) <= _MOST_TOKENS):
        return F.linear(x, weight.to(x))
    y = x.new_empty(len(x), rows)
    _product(rows // _ROWS, _ROWS * columns, x.contiguous(), len(x), weight, KINDS[weight.dtype], rows, columns, y)
    return y


@Kernel
def _product(first: int, last: int, job: Any) -> None:
    x, tokens, weight, kind, rows, columns, y = arguments(job, 7)
    for row in range(first * _ROWS, last * _ROWS, _ROWS):
        for token in range(tokens):
            a = b = c = d = floats(0.0)
            for column in range(0, columns, LANES):
                values, at = read(x, _FLOAT32, token * columns + column, LANES), row * columns + column
                a = a + values * read(weight, kind, at, LANES)
                b = b + values * read(weight, kind, at + columns, LANES)
                c = c + values * read(weight, kind, at + 2 * columns, LANES)
                d = d + values * read(weight, kind, at + 3 * columns, LANES)
            for place, sums in enumerate((a, b, c, d)):
                write(y, _FLOAT32, token * rows + row + place, 1, floats(sum_of_lanes(sums)))
