"""A quantized matrix as frozen values times the scales that its format stores as floats, so that those can be trained.

Each block of a row is `sum(scale * values)` over one or two *terms*: its step, and its offset where that is a float.
"""

from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from calibrators.formats.affine import Affine
from calibrators.formats.ggml import Ggml
from calibrators.formats.ggml.fields import Field, Half, Values
from calibrators.formats.integer import Int, Int4UnderRows
from calibrators.formats.nvfp4 import Nvfp4
from calibrators.formats.scheme import Quantized
from calibrators.formats.weights import WeightFormat


class _Tensors:
    """The scales are tensors of their own: these fields of `Quantized`."""

    def __init__(self, *keys: str) -> None:
        self.keys = keys

    def read(self, quantized: Quantized) -> Tensor:
        return torch.stack([quantized.tensors[key] for key in self.keys])

    def write(self, quantized: Quantized, scales: Tensor) -> Quantized:
        return Quantized(
            quantized.scheme, quantized.shape, **quantized.tensors | dict(zip(self.keys, scales, strict=True))
        )


class _InBlocks:
    """The scales are the float16 `d` and `m` inside llama.cpp's blocks."""

    def __init__(self, weights: Ggml) -> None:
        fields, self._nbytes = weights.kind.fields, weights.kind.nbytes
        ends = accumulate(field.nbytes for field in fields)
        placed = [(field, slice(end - field.nbytes, end)) for field, end in zip(fields, ends, strict=True)]
        # IQ1_M spreads its `d` among other values, so there the whole block is read and written.
        self._fields: list[tuple[Field, slice]] = [each for each in placed if isinstance(each[0], Half)] or placed
        self.keys = ("d", "m") if Half("m") in fields else ("d",)

    def _values(self, blocks: Tensor) -> Values:
        values = Values()
        for field, place in self._fields:
            field.read(blocks[:, place], values)
        return values

    def read(self, quantized: Quantized) -> Tensor:
        values = self._values(quantized.codes.reshape(-1, self._nbytes))
        return torch.stack([values[key].view(quantized.shape[0], -1) for key in self.keys])

    def write(self, quantized: Quantized, scales: Tensor) -> Quantized:
        blocks = quantized.codes.reshape(-1, self._nbytes).clone()
        values = self._values(blocks)
        values |= {key: term.view_as(values[key]) for key, term in zip(self.keys, scales, strict=True)}
        for field, place in self._fields:
            blocks[:, place] = field.write(values)
        return replace(quantized, codes=blocks.view_as(quantized.codes))


def _place_of(weights: WeightFormat) -> _Tensors | _InBlocks | None:
    match weights:
        case Ggml() if weights.has_scales:
            return _InBlocks(weights)
        case Affine():
            return _Tensors("scales", "offsets")
        case Int4UnderRows():  # engines round its scales again, against each row's largest
            return None
        case Int() | Nvfp4():
            return _Tensors("scales")
    return None


def scales_shape(weights: WeightFormat, shape: tuple[int, ...]) -> tuple[int, int, int] | None:
    """Return `[terms, out, blocks]` for an `[out, in]` matrix, or None if the format has no scales to train."""
    place = _place_of(weights)
    return (len(place.keys), shape[0], shape[1] // weights.block) if place else None


def read_scales(quantized: Quantized) -> Tensor:
    """Return the scales, `[terms, out, blocks]`, in the dtype that stores them."""
    place = _place_of(quantized.scheme.weights)
    assert place
    return place.read(quantized)


def with_scales(quantized: Quantized, scales: Tensor) -> Quantized:
    """Return the same codes under other scales, which have the shape and dtype that `read_scales` gives."""
    place = _place_of(quantized.scheme.weights)
    assert place
    return place.write(quantized, scales)


def multiplied(weights: WeightFormat, scales: Tensor, factors: Tensor) -> Tensor:
    """Multiply stored scales by positive factors, and round the products to what the format can store.

    None changes its sign, overflows or becomes zero, and a zero stays one.
    """
    limits, start = torch.finfo(scales.dtype), scales.float()
    least = weights.lowest_scale if isinstance(weights, Nvfp4) else limits.smallest_normal * limits.eps
    sizes = start.abs()
    return (
        (sizes * factors).clamp_(min=sizes.clamp_(max=least)).clamp_(max=limits.max).copysign_(start).to(scales.dtype)
    )


class Factored(NamedTuple):
    """Holds a matrix with its codes decoded once, so that other scales cost one product for each weight."""

    weights: WeightFormat
    scales: Tensor  # as `read_scales` gives them
    values: Tensor  # [terms, out, blocks, block]: what each term's scale multiplies
    tensor_scale: Tensor | None
    order: Tensor | None  # of the columns along which blocks run

    @staticmethod
    def of(quantized: Quantized, dtype: torch.dtype) -> "Factored":
        weights, scales, tensor_scale = quantized.scheme.weights, read_scales(quantized), quantized.tensor_scale
        if tensor_scale is not None:  # the codes' own values are exact in any dtype
            quantized = replace(quantized, tensor_scale=torch.ones_like(tensor_scale))
        alone = torch.eye(len(scales), device=scales.device).to(scales.dtype)[..., None, None]
        values = torch.stack(
            [with_scales(quantized, one.expand_as(scales).contiguous()).dequantize(dtype) for one in alone]
        )
        if (order := weights.column_order(quantized.shape[1])) is not None:
            values = values[..., order := order.to(values.device)]
        return Factored(weights, scales, values.unflatten(2, (-1, weights.block)), tensor_scale, order)

    def weight(self, scales: Tensor) -> Tensor:
        """Return the `[out, in]` weights under these stored scales. They are computed in float32, and rounded once."""
        steps = (scales.float() if self.tensor_scale is None else scales.float() * self.tensor_scale)[..., None]
        weight = torch.empty_like(self.values[0]).flatten(1)
        for rows, _ in self.weights.slabs(weight):
            part = self.values[0, rows].to(torch.float32, copy=True).mul_(steps[0, rows])
            for values, step in zip(self.values[1:, rows], steps[1:, rows], strict=True):
                part.addcmul_(values, step)
            weight[rows] = part.flatten(1)
        return weight if self.order is None else weight[:, self.order.argsort()]

    def gradient(self, at_weight: Tensor) -> Tensor:
        """Take a gradient from the `[out, in]` weights to the scales, in float32."""
        at_weight = at_weight if self.order is None else at_weight[:, self.order]
        blocks = at_weight.reshape(self.values.shape[1:])
        gradient = torch.empty_like(self.scales, dtype=torch.float32)
        for rows, _ in self.weights.slabs(at_weight):
            gradient[:, rows] = (self.values[:, rows] * blocks[rows]).float().sum(-1)
        return gradient if self.tensor_scale is None else gradient.mul_(self.tensor_scale)
