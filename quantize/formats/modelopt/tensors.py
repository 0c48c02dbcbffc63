"""A quantized module's tensors in ModelOpt's layout: how they are named and written."""

import torch
from torch import Tensor

from calibrators import Quantized
from calibrators.formats import csf
from quantize.formats.layouts.packed import CSF_NAMES
from quantize.source.matrices import Matrix

CSF_ROWS = 32
# Every tensor of a quantized module but its weight and bias.
SCALE_NAMES = ("weight_scale", "weight_scale_inv", "weight_scale_2", "input_scale", *CSF_NAMES.values())


def kv_names(block: str) -> tuple[str, str]:
    return f"{block}.k_proj.k_scale", f"{block}.v_proj.v_scale"


def csf_saving(shape: tuple[int, ...]) -> int:
    """Count the bytes saved by packing a matrix's block scales, if none of them is an exception."""
    rows, columns = shape[0], shape[1] // 16
    blocks = rows // 32 * -(-columns // 2)
    pages = -(-(-(-rows // 128) * -(-columns // 4)) // 32)
    return rows * columns // 2 - rows - 2 * blocks - 6 * pages


def store(matrix: Matrix, quantized: Quantized, scale_encoding: str | None) -> dict[str, Tensor]:
    tensors = {"weight": quantized.codes}
    if scale_encoding:
        fields = csf.pack(quantized.scales.cpu().view(torch.uint8))
        tensors |= {CSF_NAMES[field]: values for field, values in fields.items()}
    elif quantized.scheme.name != "fp8_block":
        tensors["weight_scale"] = quantized.scales
    elif matrix.expert:  # vLLM loads block-FP8 experts with the code for DeepSeek's layout
        tensors["weight_scale_inv"] = quantized.scales
    else:
        tensors["weight_scale"] = quantized.scales[:, None, :, None]
    if quantized.tensor_scale is not None:
        tensors["weight_scale_2"] = quantized.tensor_scale
    return {f"{matrix.name}.{leaf}": tensor for leaf, tensor in tensors.items()}
