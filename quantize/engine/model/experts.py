"""Runs an MoE block one expert at a time.

The gating function, biases and norms are the transformers module's own; only the matrix products are done here.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from calibrators.products import tf32
from quantize.engine.model.kinds import ModelKind
from quantize.source.matrices import Matrix

Projections = Mapping[str | None, Matrix]  # one expert's gate (if it has one), up and down
Read = Callable[[Matrix], Tensor]
Product = Callable[[Matrix, Tensor], Tensor]  # x [tokens, in] -> [tokens, out]


@dataclass(frozen=True)
class ExpertBlock:
    name: str  # in the checkpoint
    module: Any
    experts: Sequence[Projections]
    allows_tf32: bool = False

    @cached_property
    def _has_plain_gate(self) -> bool:
        """Tell whether the gating is just `act_fn(gate) * up`, so that gate and up need not be joined."""
        name = getattr(getattr(self.module, "_apply_gate", None), "__name__", None)
        has_bias = getattr(self.module, "has_bias", False)
        return name is None or (name == "_default_apply_gate" and self.module.is_concatenated and not has_bias)

    def hidden(self, index: int, x: Tensor, product: Product) -> Tensor:
        """Return the input of an expert's down projection."""
        module, expert = self.module, self.experts[index]
        up = self._times(product, expert["up"], x)
        if "gate" not in expert:
            return module.act_fn(self._biased(up, "up_proj_bias", index))
        gate = self._times(product, expert["gate"], x)
        if self._has_plain_gate:
            return module.act_fn(gate) * up
        in_halves = getattr(module, "is_concatenated", True)
        joined = torch.cat([gate, up], -1) if in_halves else torch.stack([gate, up], -1).flatten(-2)
        return module._apply_gate(self._biased(joined, "gate_up_proj_bias", index))

    def output(self, index: int, hidden: Tensor, product: Product) -> Tensor:
        y = self._biased(self._times(product, self.experts[index]["down"], hidden), "down_proj_bias", index)
        return self.module.post_expert_norm(y) if getattr(self.module, "has_post_expert_norm", False) else y

    def run(self, index: int, x: Tensor, product: Product) -> Tensor:
        return self.output(index, self.hidden(index, x, product), product)

    def forward(self, kind: ModelKind, product: Callable[[], Product], /, *args: Tensor, **kwargs: Tensor) -> Tensor:
        """Run the whole block on one call's arguments, with a fresh `product` for each expert. Gradients pass."""
        routing = kind.routing((*args, *kwargs.values()), len(self.experts))
        total = torch.zeros_like(routing.x)
        for index in routing.experts.unique().tolist():
            picks = (routing.experts == index).nonzero()[:, 0]
            rows, weights = routing.rows[picks], routing.weights[picks, None]
            total.index_add_(0, rows, (self.run(index, routing.x[rows], product()) * weights).to(total.dtype))
        return scattered(total, routing.positions, routing.shape)

    def _times(self, product: Product, matrix: Matrix, x: Tensor) -> Tensor:
        with tf32(self.allows_tf32):
            return product(matrix, x)

    def _biased(self, y: Tensor, bias: str, index: int) -> Tensor:
        return y + getattr(self.module, bias)[index] if getattr(self.module, "has_bias", False) else y


def scattered(rows: Tensor, positions: Tensor, shape: torch.Size) -> Tensor:
    """Return a block's output, given the outputs for the rows of a `Routing`."""
    if len(rows) != (count := shape[:-1].numel()):
        rows = rows.new_zeros(count, shape[-1]).index_copy(0, positions, rows)
    return rows.view(shape)


def linear(weight: Read, hook: Callable[[str, Tensor], Tensor] = lambda matrix, x: x) -> Product:
    """Return a product that keeps each weight once it has converted it. Make a new one for each expert."""
    converted: dict[str, Tensor] = {}

    def product(matrix: Matrix, x: Tensor) -> Tensor:
        if matrix.name not in converted:
            converted[matrix.name] = weight(matrix).to(x)
        return F.linear(hook(matrix.name, x), converted[matrix.name])

    return product
