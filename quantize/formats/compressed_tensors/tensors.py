"""A quantized module's tensors in the compressed-tensors layout: storing beside loading."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from calibrators import Quantized
from calibrators.formats import Scheme
from calibrators.formats.elements import pack_bits
from calibrators.formats.integer import AsymmetricInt
from quantize.formats.compressed_tensors.spelling import FLOAT_BYTES, INTEGER_BYTES, PACKED_INTEGERS, layout
from quantize.formats.packed import unpack_zero_points
from quantize.formats.reading import Own, positive_scalar, require
from quantize.source.weights import Packed

LEAVES = (
    *("weight_packed", "weight_scale", "weight_global_scale", "weight_shape", "weight_zero_point", "weight_g_idx"),
    *("input_scale", "input_global_scale", "input_zero_point"),
)
_SHAPE_BYTES = 16
_SIGN = 0x80


def kv_names(block: str) -> tuple[str, str]:
    return f"{block}.k_scale", f"{block}.v_scale"


def extra_bytes(scheme: Scheme, shape: tuple[int, ...]) -> int:
    """Beyond the format's own count: the shape of packed integers, and zero points as they are packed."""
    zeros = scheme.weights.layout(shape).get("zero_points")
    packing = zeros.shape[1] * (4 * _words(scheme, shape[0]) - shape[0]) if zeros else 0
    return _SHAPE_BYTES * (layout(scheme) == PACKED_INTEGERS) + packing


def _words(scheme: Scheme, count: int) -> int:
    return -(-count * scheme.bits // 32)


def store(quantized: Quantized) -> dict[str, Tensor]:
    """By the end of each name. The format keeps the reciprocals of NVFP4's tensor scales."""
    scheme, codes = quantized.scheme, quantized.codes
    found = {"weight_scale": torch.atleast_1d(quantized.scales)}
    if quantized.tensor_scale is not None:
        found["weight_global_scale"] = quantized.tensor_scale.reciprocal().reshape(1)
    if layout(scheme) == INTEGER_BYTES:
        codes = (codes ^ _SIGN).view(torch.int8)
    if layout(scheme) == PACKED_INTEGERS:
        codes, found["weight_shape"] = codes.view(torch.int32), torch.tensor(quantized.shape)
    if (zeros := quantized.zero_points) is not None:  # packed down the columns
        biased = pad((zeros.T.int() + (1 << scheme.bits - 1)).byte(), (0, -len(zeros) % (32 // scheme.bits)))
        found["weight_zero_point"] = (
            pack_bits(biased, scheme.bits).flatten().view(torch.int32).view(len(biased), -1).T.contiguous()
        )
    return {_codes_leaf(scheme): codes} | found


def _codes_leaf(scheme: Scheme) -> str:
    return "weight" if layout(scheme) in (FLOAT_BYTES, INTEGER_BYTES) else "weight_packed"


def store_input(scheme: Scheme, amax: float) -> dict[str, Tensor]:
    scale = scheme.input_scale(amax).reshape(1)
    return {_input_leaf(scheme): scale if _input_leaf(scheme) == "input_scale" else scale.reciprocal()}


def _input_leaf(scheme: Scheme) -> str:
    return "input_global_scale" if scheme.inputs and scheme.inputs.name == "nvfp4" else "input_scale"


def refuse_extras(own: Own, is_symmetric: bool) -> None:
    """Raise ValueError for a tensor that changes the weights in a way that the config or our readers do not."""
    if "weight_g_idx" in own:
        raise ValueError("its weight_g_idx assigns columns to groups out of order, which is not read here")
    zeros = own.get("weight_zero_point")
    if is_symmetric and zeros and zeros.read().float().any():
        raise ValueError("it has zero points, though the config says that it is symmetric")


def has_other_layout(scheme: Scheme, own: Own) -> bool:
    """Return whether the codes are packed where we store them one to a byte, or the other way round."""
    return _codes_leaf(scheme) not in own and not own.keys().isdisjoint(("weight", "weight_packed"))


def describe(scheme: Scheme, own: Own) -> Packed:
    """Tensors that do not fit the scheme raise ValueError, here or when they are loaded."""
    codes, inputs = _codes_leaf(scheme), _input_leaf(scheme)
    is_static = scheme.activations == "static"
    needed = (
        [codes, "weight_scale"] + ["weight_global_scale"] * scheme.weights.shares_tensor_scale + [inputs] * is_static
    )
    needed += ["weight_zero_point"] * isinstance(scheme.weights, AsymmetricInt)
    require(own, needed + ["weight_shape"] * (layout(scheme) == PACKED_INTEGERS), scheme.label)
    if len(own[codes].shape) != 2:
        raise ValueError(f"its {codes} is not two-dimensional")
    rows, words = own[codes].shape
    shape = (rows, words * own[codes].dtype.itemsize * 8 // scheme.bits)
    scheme.weights.check_shape(shape)
    input_scale = positive_scalar(own[inputs]) ** (1 if inputs == "input_scale" else -1) if is_static else None
    return Packed(scheme, shape, partial(_load, scheme, shape, own), input_scale)


def _load(scheme: Scheme, shape: tuple[int, ...], own: Own) -> Quantized:
    codes, scales, rest = own[_codes_leaf(scheme)].read(), own["weight_scale"].read(), {}
    if layout(scheme) == FLOAT_BYTES:
        scales = scales if scheme.weights.scales_in_weight_dtype else scales.float()
        return Quantized(scheme, shape, codes, scales.squeeze() if scheme.weights.has_one_scale else scales)
    if layout(scheme) == INTEGER_BYTES:
        if codes.dtype != torch.int8:
            raise ValueError("the config says int8, but its weight is not")
        return Quantized(scheme, shape, codes.view(torch.uint8) ^ _SIGN, scales)
    if layout(scheme) == PACKED_INTEGERS and tuple(own["weight_shape"].read().tolist()) != shape:
        raise ValueError("its weight_shape does not fit its weight_packed")
    if scheme.weights.shares_tensor_scale:
        rest["tensor_scale"] = own["weight_global_scale"].read().squeeze().reciprocal()
    if isinstance(scheme.weights, AsymmetricInt):
        zeros = own["weight_zero_point"]
        if (zeros.dtype, zeros.shape) != (torch.int32, (_words(scheme, shape[0]), shape[1] // scheme.block)):
            raise ValueError("its weight_zero_point does not fit its weight_packed")
        rest["zero_points"] = unpack_zero_points(zeros, shape[0], scheme.bits).to(torch.int8)
    return Quantized(scheme, shape, codes.view(torch.uint8), scales, **rest)
