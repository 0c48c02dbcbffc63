"""From tensors under the source's names to MLX's: renamed, stacked and transformed, all lazily."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from calibrators import Quantized
from quantize.formats.mlx.families import Family
from quantize.planning.plan import Plan
from quantize.source.matrices import natural
from quantize.source.tensors import Computed, Lazy, Stack

LEAVES = ("weight", "scales", "biases")


def store(quantized: Quantized) -> dict[str, Tensor]:
    """Return a module's tensors, by the ends of their names."""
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
        module = {leaf: left.pop(f"{matrix.name}.{leaf}") for leaf in LEAVES if f"{matrix.name}.{leaf}" in left}
        if not module:  # it is still in the source's own stack
            module["weight"] = Computed(tensors[matrix.tensor].dtype, matrix.shape, partial(given.read, matrix))
            left.pop(matrix.tensor, None)
        for leaf, tensor in module.items():
            stacks[f"{family.to_mlx(matrix.name)}.{leaf}"][matrix.expert.index] = tensor
    arranged: dict[str, Lazy] = {
        name: Stack([experts[index] for index in sorted(experts)]) for name, experts in stacks.items()
    }
    for name, tensor in left.items():
        arranged[family.to_mlx(name)] = _transformed(family, family.to_mlx(name), tensor)
    return {name: arranged[name] for name in sorted(arranged, key=natural)}


def _transformed(family: Family, name: str, tensor: Lazy) -> Lazy:
    if family.is_shifted(name):
        return Computed(tensor.dtype, tensor.shape, lambda: tensor.read().float() + 1)
    return turned(tensor) if family.is_convolution(name) else tensor


def turned(convolution: Lazy) -> Lazy:
    """Swap the last two axes of a convolution: `[C, 1, K]` and `[C, K, 1]`."""
    channels, middle, last = convolution.shape
    shape = (channels, last, middle)
    return Computed(convolution.dtype, shape, lambda: convolution.read().reshape(shape))
