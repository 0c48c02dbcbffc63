"""Keeps the factors on a layer's matrices, which cancel each other. The model that runs is never changed."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from quantize.source.matrices import Matrix


@dataclass
class Rescaling:
    """Holds the column and row factors of a layer's matrices, by matrix name."""

    columns: dict[str, Tensor] = field(default_factory=dict)  # multiplied by these, as its input is divided by them
    rows: dict[str, Tensor] = field(default_factory=dict)  # divided by these

    def apply(self, matrix: Matrix, weight: Tensor, device: torch.device) -> Tensor:
        columns, rows = self.columns.get(matrix.name), self.rows.get(matrix.name)
        if columns is None and rows is None:
            return weight
        values = weight.to(device, torch.float32)
        values = values if columns is None else values * columns
        return (values if rows is None else values / rows[:, None]).to(weight.dtype)

    def undo(self, matrix: Matrix, weight: Tensor) -> Tensor:
        columns, rows = self.columns.get(matrix.name), self.rows.get(matrix.name)
        weight = weight if columns is None else weight / columns
        return weight if rows is None else weight * rows[:, None]
