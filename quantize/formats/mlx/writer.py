"""From tensors under the source's names to MLX's: renamed, stacked and transformed, all lazily."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from calibrators import Quantized
from quantize.formats.mlx.families import Family
from quantize.planning.plan import Plan
from quantize.source.matrices import natural
from quantize.source.tensors import Computed, Lazy

LEAVES = ("weight", "scales", "biases")


@dataclass(frozen=True, slots=True)
class Stack:
    """One matrix of each expert, on a new first axis. Only the experts that are asked for are read."""

    parts: tuple[Lazy, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self.parts), *self.parts[0].shape

    @property
    def dtype(self) -> torch.dtype:
        return self.parts[0].dtype

    def read(self, rows: slice | None = None) -> Tensor:
        return torch.stack([part.read().to(self.dtype) for part in self.parts[rows or slice(None)]])


def store(quantized: Quantized) -> dict[str, Tensor]:
    """By the end of each name."""
    words = quantized.codes.view(torch.uint32)
    if quantized.offsets is None:
        return {"weight": words, "scales": quantized.scales.view(torch.uint8)}
    return {"weight": words, "scales": quantized.scales, "biases": quantized.offsets}


def arrange(family: Family, plan: Plan, tensors: Mapping[str, Lazy]) -> dict[str, Lazy]:
    left = dict(tensors)
    given = replace(plan.source, tensors=tensors)
    stacks: dict[str, dict[int, Lazy]] = defaultdict(dict)
    for matrix in plan.source.matrices.values():
        if not matrix.expert or plan.fates[matrix.tensor].kind == "dropped":
            continue
        own = {leaf: left.pop(f"{matrix.name}.{leaf}") for leaf in LEAVES if f"{matrix.name}.{leaf}" in left}
        if not own:  # it is still in the source's own stack
            own["weight"] = Computed(tensors[matrix.tensor].dtype, matrix.shape, partial(given.read, matrix))
            left.pop(matrix.tensor, None)
        for leaf, tensor in own.items():
            stacks[f"{family.to_mlx(matrix.name)}.{leaf}"][matrix.expert.index] = tensor
    arranged: dict[str, Lazy] = {name: Stack(tuple(map(one.__getitem__, sorted(one)))) for name, one in stacks.items()}
    for name, tensor in left.items():
        arranged[family.to_mlx(name)] = _transformed(family, family.to_mlx(name), tensor)
    return {name: arranged[name] for name in sorted(arranged, key=natural)}


def _transformed(family: Family, name: str, tensor: Lazy) -> Lazy:
    if family.is_shifted(name):
        return Computed(tensor.dtype, tensor.shape, lambda: tensor.read().float() + 1)
    return turned(tensor) if family.is_convolution(name) else tensor


def turned(convolution: Lazy) -> Lazy:
    """`[C, 1, K]` <-> `[C, K, 1]`."""
    channels, middle, last = convolution.shape
    shape = (channels, last, middle)
    return Computed(convolution.dtype, shape, lambda: convolution.read().reshape(shape))
