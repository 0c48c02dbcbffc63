"""Measures the KL that each of a checkpoint's real changes to the source causes, as sensitivity.py does."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from quantize.engine.model.hooks import FakeQuantHooks, KeysValues
from quantize.engine.sensitivity import Sensitivity
from quantize.source.matrices import Matrix
from quantize.source.tensors import peak
from quantize.source.weights import Weights

ATTRIBUTED_TOKENS = 1024
_ALTERNATIONS = 4


class Attribution(Sensitivity):
    """Each matrix has two sums: one for its stored weights, and one for the rounding of its input."""

    def __init__(self, quantized: Weights, names: list[str], is_rescaled: bool) -> None:
        super().__init__(dict.fromkeys(names, ()))
        self.sums = {name: torch.zeros(2, dtype=torch.float64) for name in names}
        self.reads_cache = bool(quantized.kv_scales)
        self.cache: dict[str, float] = defaultdict(float)  # by attention block
        self._packed, self._is_rescaled = quantized.packed, is_rescaled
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
        self.cache[block] += (change * gradient).square_().sum().item()

    def _row_changes(self, matrix: Matrix, rows: Tensor, used: Tensor) -> Iterator[Tensor]:
        yield self._packed[matrix.name].read()[used.cpu()].to(rows.device).sub_(rows)

    def _output_changes(self, matrix: Matrix, weight: Tensor, x: Tensor) -> Iterator[Tensor]:
        packed = self._packed[matrix.name]
        stored, scheme, scale = packed.load().to(x.device).dequantize(), packed.scheme, packed.input_scale
        columns = x.new_ones(())
        if self._is_rescaled:
            rows, columns = _factors(stored, weight)
            stored = stored.div_(rows[:, None]).div_(columns)
            scale = scale and scheme.input_scale(peak(x / columns)).item()
        yield F.linear(x, stored.sub_(weight))
        if scheme.inputs:
            yield F.linear(scheme.simulate_input(x / columns, scale) * columns - x, weight)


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
