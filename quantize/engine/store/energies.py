"""Sums the square of each input of each matrix, over the tokens that the source's passes bring on this rank."""

from collections import Counter

import torch
from torch import Tensor


class Energies:
    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}
        self._tokens = Counter[str]()

    def add(self, matrix: str, squares: Tensor, tokens: int) -> None:
        self._sums[matrix] = self._sums[matrix] + squares if matrix in self._sums else squares
        self._tokens[matrix] += tokens

    def take(self, matrix: str) -> Tensor | None:
        """Return a matrix's sums, `[in + 1]` with the count of tokens last, and forget them."""
        if (sums := self._sums.pop(matrix, None)) is None:
            return None
        return torch.cat([sums, sums.new_full((1,), self._tokens.pop(matrix))])


def sum_of_squares(x: Tensor) -> Tensor:
    """Return `[in]` in float32, for inputs `[..., in]`."""
    return x.detach().reshape(-1, x.shape[-1]).to(torch.float32, copy=True).square_().sum(0)
