"""A quantized matrix as the rows of a GGUF tensor, and back."""

from functools import cache

import torch
from torch import Tensor

from calibrators import Quantized
from calibrators.formats import SCHEMES, Scheme
from calibrators.formats.elements import pack_bits, unpack_bits
from calibrators.formats.ggml import Ggml
from calibrators.formats.ggml.fields import deinterleave, interleave
from calibrators.formats.mlx import SingleLevelNvfp4
from calibrators.formats.nvfp4 import Nvfp4
from quantize.formats.gguf.type_codes import TENSOR_TYPES
from quantize.formats.layouts.foreign import ForeignWeights

# llama.cpp's kernels on a CPU leave no choice about activations, so these are weights alone.
NVFP4, SCALED_NVFP4 = Scheme("nvfp4", SingleLevelNvfp4()), Scheme("nvfp4", Nvfp4())
_WIDTHS = {"mxfp4": 32, "nvfp4": 64}  # of a block, which starts with its scales


def block_width(scheme: Scheme) -> int:
    return _WIDTHS.get(scheme.name, scheme.block)


@cache
def scheme_of(kind: str, has_tensor_scale: bool, heads: tuple[int, int] | None) -> Scheme | None:
    """Return our scheme for one of llama.cpp's types, or None if that type is not written here."""
    if kind == "nvfp4":
        return SCALED_NVFP4 if has_tensor_scale else NVFP4
    scheme = SCHEMES.get(kind)
    if scheme and isinstance(scheme.weights, Ggml):
        return scheme.with_options(heads=heads)
    return scheme if kind == "mxfp4" else None


def foreign_scheme(kind: str) -> Scheme:
    """Return a scheme that names a type which is only read, and gives its whole bits a weight."""
    _, block, block_bytes = TENSOR_TYPES[kind]
    return Scheme(kind, ForeignWeights(8 * block_bytes // block, block))


def to_rows(quantized: Quantized) -> Tensor:
    scheme, rows = quantized.scheme, len(quantized.codes)
    if isinstance(scheme.weights, Ggml):
        return quantized.codes
    count = quantized.shape[1] // block_width(scheme)
    codes = interleave(unpack_bits(quantized.codes, 4), 4, scheme.block // 2)
    fields = [field.view(torch.uint8).view(rows, count, -1) for field in (quantized.scales, codes)]
    return torch.cat(fields, -1).flatten(1)


def from_rows(scheme: Scheme, shape: tuple[int, ...], rows: Tensor, tensor_scale: Tensor | None) -> Quantized:
    if isinstance(scheme.weights, Ggml):
        return Quantized(scheme, shape, rows.view(torch.uint8), torch.empty((len(rows), 0), dtype=torch.uint8))
    width = block_width(scheme)
    scales, codes = rows.unflatten(1, (shape[1] // width, -1)).split([width // scheme.block, width // 2], -1)
    scales = scales.flatten(1).contiguous().view(scheme.weights.layout(shape)["scales"].dtypes[0])
    codes = pack_bits(deinterleave(codes.flatten(1), 4, scheme.block // 2), 4)
    return Quantized(scheme, shape, codes, scales, tensor_scale)
