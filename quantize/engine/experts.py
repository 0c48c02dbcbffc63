"""Runs an MoE block one expert at a time, on the tokens of any number of batches.

The gating function, biases and norms are the transformers module's own; only the matrix products are done here.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quantize.engine.routing import Routed
from quantize.source.matrices import Matrix
from quantize.source.tensors import Stored
from quantize.source.weights import Weights

STACKED_PARAMETERS = ("gate_up_proj", "up_proj", "down_proj")

Projections = Mapping[str | None, Matrix]  # one expert's gate (if it has one), up and down
Read = Callable[[Matrix], Tensor]
Product = Callable[[Matrix, Tensor], Tensor]  # x [tokens, in] -> [tokens, out]


def stacks_of(module: nn.Module) -> list[str]:
    """The names of the module's own stacked expert weights, if it is a kind of block that can be run here."""
    names = [name for name, weight in module.named_parameters(recurse=False) if weight.ndim == 3]
    known = hasattr(module, "_apply_gate") or hasattr(module, "act_fn")
    return names if known and len(names) == 2 and set(names) < set(STACKED_PARAMETERS) else []


@dataclass(frozen=True)
class ExpertBlock:
    name: str  # in the checkpoint
    module: Any
    experts: Sequence[Projections]

    def hidden(self, index: int, x: Tensor, product: Product) -> Tensor:
        """The input of an expert's down projection."""
        module, expert = self.module, self.experts[index]
        up = product(expert["up"], x)
        if "gate" not in expert:
            return module.act_fn(self._biased(up, "up_proj_bias", index))
        gate = product(expert["gate"], x)
        if not hasattr(module, "_apply_gate"):
            return module.act_fn(gate) * up
        joined = torch.cat([gate, up], -1) if module.is_concatenated else torch.stack([gate, up], -1).flatten(-2)
        return module._apply_gate(self._biased(joined, "gate_up_proj_bias", index))

    def output(self, index: int, hidden: Tensor, product: Product) -> Tensor:
        y = self._biased(product(self.experts[index]["down"], hidden), "down_proj_bias", index)
        return self.module.post_expert_norm(y) if getattr(self.module, "has_post_expert_norm", False) else y

    def apply(self, index: int, routed: Routed, product: Product) -> None:
        """Add one expert's part to the block's output."""
        for share in routed.shares[index].chunks():
            routed.add(share, self.output(index, self.hidden(index, routed.inputs.take(share.rows), product), product))

    def _biased(self, y: Tensor, bias: str, index: int) -> Tensor:
        return y + getattr(self.module, bias)[index] if getattr(self.module, "has_bias", False) else y


def linear(weight: Read, tap: Callable[[str, Tensor], Tensor]) -> Product:
    """It keeps each weight as it has converted it, so make one for each expert."""
    converted: dict[str, Tensor] = {}

    def product(matrix: Matrix, x: Tensor) -> Tensor:
        if matrix.name not in converted:
            converted[matrix.name] = weight(matrix).to(x)
        return F.linear(tap(matrix.name, x), converted[matrix.name])

    return product


def read_ahead(weights: Weights, block: ExpertBlock, indices: Sequence[int]) -> Iterator[tuple[int, Read]]:
    """Each expert with a reader that holds its weights, while a thread reads the next one's from the disk."""

    def load(index: int) -> dict[Matrix, Tensor]:
        # Decoding is left to the caller's thread: the kernels have threads of their own.
        return {
            one: weights.read(one)
            for one in block.experts[index].values()
            if isinstance(weights.tensors[one.tensor], Stored)
        }

    with ThreadPoolExecutor(1) as pool:
        coming = [pool.submit(load, index) for index in indices[:1]]
        for position, index in enumerate(indices):
            held = coming.pop().result()
            coming += [pool.submit(load, following) for following in indices[position + 1 : position + 2]]
            yield index, partial(_held, weights, held)
            held.clear()


def _held(weights: Weights, held: dict[Matrix, Tensor], matrix: Matrix) -> Tensor:
    if matrix not in held:
        held[matrix] = weights.read(matrix)
    return held[matrix]
