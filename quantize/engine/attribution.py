"""Estimates the KL that each of a checkpoint's real changes to the source causes.

To second order the KL is the same in both directions, so the gradients are taken in the checkpoint. The source is then
needed only to see how far each matrix has moved, and a sample of its rows tells that.
"""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from quantize.engine.model.hooks import FakeQuantHooks, KeysValues
from quantize.engine.output_changes import OutputChanges, draw
from quantize.source.matrices import Matrix
from quantize.source.some_rows import read_rows
from quantize.source.tensors import peak
from quantize.source.weights import Weights

ATTRIBUTED_TOKENS = 1024
ROWS_FOR_ONE_SAMPLED = 16
_FEWEST_ROWS, _MOST_ROWS = 16, 256  # sampled of a matrix. The experts of a layer share the most
_ALTERNATIONS = 4


class Attribution(OutputChanges):
    """Each matrix has two sums: one for its stored weights, and one for the rounding of its input."""

    def __init__(self, source: Weights, quantized: Weights, names: list[str], is_rescaled: bool) -> None:
        super().__init__(dict.fromkeys(names, 2))
        self.reads_cache = bool(quantized.kv_scales)
        self.cache: dict[str, float] = defaultdict(float)  # by attention block
        self._source, self._packed, self._is_rescaled = source, quantized.packed, is_rescaled
        self._served = FakeQuantHooks({}, quantized.kv_scales, quantized.kv_format)

    def kv(self, block: str, keys: Tensor, values: Tensor) -> KeysValues:
        for exact, served in zip((keys, values), self._served.kv(block, keys.detach(), values.detach()), strict=True):
            self._watch_cache(block, exact, served)
        return keys, values

    def queries(self, block: str, queries: Tensor) -> Tensor:
        self._watch_cache(block, queries, self._served.queries(block, queries.detach()))
        return queries

    def _watch_cache(self, block: str, exact: Tensor, served: Tensor) -> None:
        if exact.requires_grad:
            exact.register_hook(partial(self._add_cache, block, served.float() - exact.detach()))

    def _add_cache(self, block: str, change: Tensor, gradient: Tensor) -> None:
        self.cache[block] += (change * gradient.float()).square_().sum().item()

    def add_product(self, matrix: Matrix, weight: Tensor, x: Tensor, gradient: Tensor) -> None:
        x, weight, gradient = x.float(), weight.float(), gradient.float().flatten(0, -2)
        # A row's error grows with its weights. The mean is added for a row that was rounded to zeros.
        sizes = torch.linalg.vector_norm(weight, dim=1).square_()
        odds = gradient.square().sum(0) * (sizes + sizes.mean() + torch.finfo(sizes.dtype).tiny)
        if not peak(x) + (total := odds.sum().item()) < torch.inf:
            self.sums[matrix.name] += torch.nan
        elif total:
            rows, stands_for = draw(odds, self._rows_sampled(matrix))
            weighted = gradient[:, rows] * stands_for.sqrt()
            for index, change in enumerate(self._sampled_changes(matrix, rows, weight[rows], x.flatten(0, -2))):
                self.sums[matrix.name][index] += change.mul_(weighted).square_().sum().item()

    def _rows_sampled(self, matrix: Matrix) -> int:
        original = self._source.matrices[matrix.name]
        sharing = len(self._source.expert_blocks[original.expert.block]) if original.expert else 1
        return max(_FEWEST_ROWS, min(matrix.shape[0] // ROWS_FOR_ONE_SAMPLED, _MOST_ROWS // sharing))

    def _source_rows(self, matrix: Matrix, rows: Tensor) -> Tensor:
        return read_rows(self._source, self._source.matrices[matrix.name], rows.tolist()).to(rows.device, torch.float32)

    def _row_changes(self, matrix: Matrix, rows: Tensor, used: Tensor) -> Iterator[Tensor]:
        yield rows - self._source_rows(matrix, used).to(rows.device)

    def _sampled_changes(self, matrix: Matrix, rows: Tensor, stored: Tensor, x: Tensor) -> Iterator[Tensor]:
        """Yield what the weights, and then the rounded input, change in these `rows` of the output."""
        packed, exact = self._packed[matrix.name], self._source_rows(matrix, rows)
        if self._is_rescaled:
            by_row, by_column = _factors(stored, exact)
            # Each column's factor takes up one row's worth of the error.
            miss = (stored - exact * by_row[:, None] * by_column) * (len(rows) / max(len(rows) - 1, 1)) ** 0.5
        else:
            miss = stored - exact
        yield F.linear(x, miss)
        if packed.scheme.inputs:
            yield F.linear(packed.scheme.simulate_input(x, packed.input_scale) - x, stored)


def _factors(stored: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Estimate what `awq` or `smooth` multiplied each row and column by, since no checkpoint records that."""
    products, squares = stored * weight, weight * weight
    rows = columns = weight.new_ones(len(weight))
    for _ in range(_ALTERNATIONS):
        columns = _positive(rows @ products / (rows * rows @ squares))
        rows = _positive(products @ columns / (squares @ (columns * columns)))
    return rows, columns


def _positive(factors: Tensor) -> Tensor:
    return torch.where(factors.isfinite() & (factors > 0), factors, 1.0)
