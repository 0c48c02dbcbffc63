"""Reads a few rows of a matrix, and leaves the rest on the disk."""

from collections.abc import Sequence

import torch

from quantize.source.matrices import Matrix
from quantize.source.tensors import Stored, rows_of
from quantize.source.weights import Weights


def read_rows(weights: Weights, matrix: Matrix, rows: Sequence[int]) -> torch.Tensor:
    """Return these rows of the `[out, in]` matrix. It is read whole if its rows do not lie apart in the file."""
    tensor = weights.tensors[matrix.tensor]
    has_rows = isinstance(tensor, Stored) or not (matrix.stacked or getattr(tensor, "is_read_whole", False))
    if matrix.transposed or not has_rows:
        return weights.read(matrix)[list(rows)]
    if isinstance(tensor, Stored) and matrix.stacked and matrix.expert:
        start, _, step = matrix.stacked
        tensor, rows = tensor.member(matrix.expert.index), [start + step * row for row in rows]
    return rows_of(tensor, rows)
