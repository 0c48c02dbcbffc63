"""Runs an MoE block one expert at a time, on the tokens of any number of batches.

The gating function, biases and norms are the transformers module's own; only the matrix products are done here.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from quantize.source.matrices import Matrix

STACKED_PARAMETERS = ("gate_up_proj", "up_proj", "down_proj")
ROWS_AT_ONCE = 8192

Projections = Mapping[str | None, Matrix]  # one expert's gate (if it has one), up and down
Product = Callable[[Matrix, Tensor], Tensor]  # x [tokens, in] -> [tokens, out]


def stacks_of(module: nn.Module) -> list[str]:
    """The names of the module's own stacked expert weights, if it is a kind of block that can be run here."""
    names = [name for name, weight in module.named_parameters(recurse=False) if weight.ndim == 3]
    known = hasattr(module, "_apply_gate") or hasattr(module, "act_fn")
    return names if known and len(names) == 2 and set(names) < set(STACKED_PARAMETERS) else []


@dataclass(frozen=True)
class Share:
    """The tokens routed to one expert: their rows among all tokens, and their routing weights [rows, 1]."""

    rows: Tensor
    weights: Tensor

    def chunks(self) -> Iterator["Share"]:
        for start in range(0, len(self.rows), ROWS_AT_ONCE):
            yield Share(self.rows[start : start + ROWS_AT_ONCE], self.weights[start : start + ROWS_AT_ONCE])


class Routed:
    """An MoE block's inputs and routing over several calls, and the sum of its experts' outputs so far."""

    def __init__(self, calls: Sequence[Sequence[Tensor]], count: int) -> None:
        self._shapes = [call[0].shape for call in calls]
        self.inputs = torch.cat([call[0].flatten(0, -2) for call in calls])
        self.output = torch.zeros_like(self.inputs)
        device = self.inputs.device
        if len(calls[0]) == 1:
            # Llama 4 gives every expert a scaled copy of every token, which is zero where it is not routed.
            owners = torch.cat([torch.arange(count).repeat_interleave(len(call[0]) // count) for call in calls])
            rows = self.inputs.any(dim=-1).nonzero()[:, 0]
            chosen, weights = owners.to(device)[rows], self.inputs.new_ones(len(rows))
        else:
            chosen, weights = (torch.cat([call[index].flatten() for call in calls]) for index in (1, 2))
            rows = torch.arange(len(chosen), device=device) // calls[0][1].shape[-1]
        order = chosen.argsort(stable=True)
        sizes = torch.bincount(chosen, minlength=count).tolist()
        self.shares = list(map(Share, rows[order].split(sizes), weights[order, None].split(sizes)))

    def counts(self) -> list[list[int]]:
        """For each call, the tokens that each expert gets."""
        ends = torch.tensor([shape[:-1].numel() for shape in self._shapes]).cumsum(0)
        calls = (torch.bucketize(share.rows.cpu(), ends, right=True) for share in self.shares)
        return torch.stack([torch.bincount(call, minlength=len(ends)) for call in calls], dim=1).tolist()

    def add(self, share: Share, output: Tensor) -> None:
        self.output.index_add_(0, share.rows, (output * share.weights).to(self.output.dtype))

    def outputs(self) -> list[Tensor]:
        pieces = self.output.split([shape[:-1].numel() for shape in self._shapes])
        return [piece.view(shape) for piece, shape in zip(pieces, self._shapes, strict=True)]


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
            routed.add(share, self.output(index, self.hidden(index, routed.inputs[share.rows], product), product))

    def _biased(self, y: Tensor, bias: str, index: int) -> Tensor:
        return y + getattr(self.module, bias)[index] if getattr(self.module, "has_bias", False) else y


def linear(weight: Callable[[Matrix], Tensor], tap: Callable[[str, Tensor], Tensor]) -> Product:
    return lambda matrix, x: F.linear(tap(matrix.name, x), weight(matrix).to(x))
