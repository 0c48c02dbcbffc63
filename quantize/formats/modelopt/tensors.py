"""A quantized module's tensors in ModelOpt's layout: how they are named, written and read."""

from dataclasses import replace

import torch
from torch import Tensor

from calibrators import Quantized
from calibrators.formats import csf, get_scheme
from quantize.formats.description import PACKED_SCALES
from quantize.formats.layouts.packed import CSF_NAMES
from quantize.formats.modelopt import configs
from quantize.formats.reading import ModuleTensors, input_scale, packed_in, require
from quantize.source.matrices import Matrix
from quantize.source.tensors import dtype_name
from quantize.source.weights import Packed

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


def read_module(declared: configs.Declared, name: str, module: ModuleTensors) -> Packed:
    """Read a module in the algorithm that the config gives it. Tensors that do not fit that raise ValueError."""
    algorithm = declared.entry_of(name).quant_algo or ""
    if algorithm not in configs.SCHEME_NAMES:
        raise ValueError("it has quantized tensors, but the config gives it no algorithm")
    scheme, codes = get_scheme(configs.SCHEME_NAMES[algorithm]), module.get("weight")
    if codes is None or len(codes.shape) != 2:
        raise ValueError(f"it has scales, but no two-dimensional {algorithm} weight")
    layout = scheme.weights.layout(codes.shape)
    if codes.dtype not in layout["codes"].dtypes:
        raise ValueError(f"the config says {algorithm}, but its weight is {dtype_name(codes.dtype)}")
    has_packed_scales = any(leaf in module for leaf in CSF_NAMES.values())
    if "weight_scale_inv" not in module:
        require(module, CSF_NAMES.values() if has_packed_scales else ["weight_scale"], algorithm)
    if "tensor_scale" in layout:
        require(module, ["weight_scale_2"], algorithm)
    packed = packed_in(scheme, module, input_scale(scheme, module))
    return replace(packed, scale_encoding=PACKED_SCALES if has_packed_scales else None)
