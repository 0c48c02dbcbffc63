"""How the values of a tower's tensors differ between transformers and llama.cpp."""

import torch
from torch import Tensor

from quantize.formats.gguf.projector.tower import Settings


def by_frame(kernel: Tensor, settings: Settings) -> tuple[Tensor, ...]:
    """Divide a convolution over frames, [out, 3, frames, y, x], into one for each frame."""
    return kernel.unbind(2)


def as_convolution(weight: Tensor, settings: Settings) -> Tensor:
    """Turn a linear layer over a patch's pixels, [out, y * x * 3], into a kernel, [out, 3, y, x]."""
    size = settings.vision.patch_size
    return weight.unflatten(1, (size, size, 3)).movedim(-1, 1)


def colour_by_colour(values: Tensor, settings: Settings) -> Tensor:
    """Reorder a last axis that goes pixel by pixel."""
    return values.unflatten(-1, (-1, 3)).transpose(-1, -2).flatten(-2)


def plus_one(norm: Tensor, settings: Settings) -> Tensor:
    return norm.float() + 1


def as_vector(bound: Tensor, settings: Settings) -> Tensor:
    return bound.reshape(1)


def axes_first(table: Tensor, settings: Settings) -> Tensor:
    """Turn [position, axis, width] into [axis, position, width]."""
    return table.transpose(0, 1)


def rotary_in_pairs(rows: Tensor, settings: Settings) -> Tensor:
    """Put side by side the rows of each head that rotate together, which lie in its two halves."""
    return rows.unflatten(0, (settings.vision.num_attention_heads, 2, -1)).transpose(1, 2).flatten(0, 2)


def rotary_by_axis(qkv: Tensor, settings: Settings) -> Tensor:
    """Gather in each head of the queries and keys the pairs that turn with x, and then those that turn with y."""
    by_pair = qkv.unflatten(0, (3, settings.vision.num_attention_heads, -1, 2, 2))
    return torch.cat([by_pair[:2].transpose(2, 3).flatten(0, 4), by_pair[2].flatten(0, 3)])
