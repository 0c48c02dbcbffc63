"""A quantized module's tensors in ModelOpt's layout: storing beside loading."""

from collections.abc import Mapping

import torch
from torch import Tensor

from calibrators import Quantized
from calibrators.formats import Scheme, csf
from quantize.source.matrices import Matrix
from quantize.source.tensors import Stored

CSF_ROWS = 32
CSF_NAMES = {field: f"weight_scale.csf32_{field}" for field in csf.FIELDS}
# Every tensor of a quantized module but its weight and bias.
SCALE_NAMES = ("weight_scale", "weight_scale_inv", "weight_scale_2", "input_scale", *CSF_NAMES.values())


def kv_names(block: str) -> tuple[str, str]:
    return f"{block}.k_proj.k_scale", f"{block}.v_proj.v_scale"


def csf_saving(shape: tuple[int, ...]) -> int:
    """Bytes saved by packing a matrix's block scales, if none of them is an exception."""
    rows, columns = shape[0], shape[1] // 16
    blocks = rows // 32 * -(-columns // 2)
    pages = -(-(-(-rows // 128) * -(-columns // 4)) // 32)
    return rows * columns // 2 - rows - 2 * blocks - 6 * pages


def store(matrix: Matrix, quantized: Quantized, scale_encoding: str | None) -> dict[str, Tensor]:
    found = {"weight": quantized.codes}
    if scale_encoding:
        fields = csf.pack(quantized.scales.cpu().view(torch.uint8))
        found |= {CSF_NAMES[field]: values for field, values in fields.items()}
    elif quantized.scheme.name != "fp8_block":
        found["weight_scale"] = quantized.scales
    elif matrix.expert:  # vLLM loads block-FP8 experts with the code for DeepSeek's layout
        found["weight_scale_inv"] = quantized.scales
    else:
        found["weight_scale"] = quantized.scales[:, None, :, None]
    if quantized.tensor_scale is not None:
        found["weight_scale_2"] = quantized.tensor_scale
    return {f"{matrix.name}.{leaf}": tensor for leaf, tensor in found.items()}


def load(scheme: Scheme, shape: tuple[int, ...], stored: Mapping[str, Stored]) -> Quantized:
    """`stored` is keyed by the end of each name. Tensors that do not fit the scheme raise ValueError."""
    layout = scheme.weights.layout(shape)
    if CSF_NAMES["codes"] in stored:
        fields = {field: stored[leaf].read() for field, leaf in CSF_NAMES.items()}
        scales = csf.unpack(fields, *layout["scales"].shape).view(torch.float8_e4m3fn)
    else:
        scales = (stored.get("weight_scale") or stored["weight_scale_inv"]).read()
    wanted = layout["scales"].shape
    if layout["scales"].dtypes == (torch.float32,) and scales.itemsize == 2:  # as Qwen's releases have them
        scales = scales.float()
    if [size for size in scales.shape if size != 1] == [size for size in wanted if size != 1]:
        scales = scales.reshape(wanted)
    tensor_scale = stored["weight_scale_2"].read().squeeze() if "weight_scale_2" in stored else None
    return Quantized(scheme, shape, stored["weight"].read(), scales, tensor_scale)
