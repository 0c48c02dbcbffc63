"""A quantized module's tensors in the compressed-tensors layout: storing beside loading."""

from functools import partial

import torch
from torch import Tensor

from calibrators import Quantized
from calibrators.formats import Scheme
from quantize.export.reading import Own, positive_scalar, require
from quantize.source.weights import Packed

LEAVES = ("weight_packed", "weight_scale", "weight_global_scale", "weight_shape", "input_scale", "input_global_scale")


def kv_names(block: str) -> tuple[str, str]:
    return f"{block}.k_scale", f"{block}.v_scale"


def store(quantized: Quantized) -> dict[str, Tensor]:
    """By the end of each name. The format keeps the reciprocals of NVFP4's tensor scales."""
    if quantized.scheme.weights.name == "fp8":
        return {"weight": quantized.codes, "weight_scale": quantized.scales.reshape(1)}
    found = {"weight_packed": quantized.codes, "weight_scale": quantized.scales}
    if quantized.tensor_scale is not None:
        found["weight_global_scale"] = quantized.tensor_scale.reciprocal().reshape(1)
    if quantized.scheme.weights.name == "int":
        found |= {"weight_packed": quantized.codes.view(torch.int32), "weight_shape": torch.tensor(quantized.shape)}
    return found


def store_input(scheme: Scheme, amax: float) -> dict[str, Tensor]:
    scale = scheme.input_scale(amax).reshape(1)
    return {_input_leaf(scheme): scale if _input_leaf(scheme) == "input_scale" else scale.reciprocal()}


def _input_leaf(scheme: Scheme) -> str:
    return "input_global_scale" if scheme.inputs and scheme.inputs.name == "nvfp4" else "input_scale"


def describe(scheme: Scheme, own: Own) -> Packed:
    """Tensors that do not fit the scheme raise ValueError, here or when they are loaded."""
    codes, inputs = "weight" if scheme.weights.name == "fp8" else "weight_packed", _input_leaf(scheme)
    is_static = scheme.activations == "static"
    needed = (
        [codes, "weight_scale"] + ["weight_global_scale"] * scheme.weights.shares_tensor_scale + [inputs] * is_static
    )
    require(own, needed + ["weight_shape"] * (scheme.weights.name == "int"), scheme.label)
    if len(own[codes].shape) != 2:
        raise ValueError(f"its {codes} is not two-dimensional")
    rows, words = own[codes].shape
    shape = (rows, words * own[codes].dtype.itemsize * 8 // scheme.bits)
    scheme.weights.check_shape(shape)
    input_scale = positive_scalar(own[inputs]) ** (1 if inputs == "input_scale" else -1) if is_static else None
    return Packed(scheme, shape, partial(_load, scheme, shape, own), input_scale)


def _load(scheme: Scheme, shape: tuple[int, ...], own: Own) -> Quantized:
    scales = own["weight_scale"].read()
    if scheme.weights.name == "fp8":
        return Quantized(scheme, shape, own["weight"].read(), scales.float().squeeze())
    if scheme.weights.name == "int" and tuple(own["weight_shape"].read().tolist()) != shape:
        raise ValueError("its weight_shape does not fit its weight_packed")
    tensor_scale = (
        own["weight_global_scale"].read().squeeze().reciprocal() if scheme.weights.shares_tensor_scale else None
    )
    return Quantized(scheme, shape, own["weight_packed"].read().view(torch.uint8), scales, tensor_scale)
