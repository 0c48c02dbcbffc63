"""A quantized module's tensors in the compressed-tensors layout: how they are written and read."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from calibrators import Quantized
from calibrators.formats import Scheme
from calibrators.formats.elements import pack_bits
from calibrators.formats.integer import AsymmetricInt
from quantize.formats.compressed_tensors.spelling import FLOAT_BYTES, INTEGER_BYTES, PACKED_INTEGERS, layout
from quantize.formats.reading import ModuleTensors, input_scale, packed_in, require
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
    """Count what the scheme's size leaves out: the shape of packed integers, and the padding of zero points."""
    zeros = scheme.weights.layout(shape).get("zero_points")
    packing = zeros.shape[1] * (4 * _words(scheme, shape[0]) - shape[0]) if zeros else 0
    return packing + (_SHAPE_BYTES if layout(scheme) == PACKED_INTEGERS else 0)


def _words(scheme: Scheme, count: int) -> int:
    return -(-count * scheme.bits // 32)


def store(quantized: Quantized) -> dict[str, Tensor]:
    """Return a module's tensors, by the ends of their names. The format keeps reciprocals of NVFP4's tensor scales."""
    scheme, codes = quantized.scheme, quantized.codes
    tensors = {"weight_scale": torch.atleast_1d(quantized.scales)}
    if quantized.tensor_scale is not None:
        tensors["weight_global_scale"] = quantized.tensor_scale.reciprocal().reshape(1)
    if layout(scheme) == INTEGER_BYTES:
        codes = (codes ^ _SIGN).view(torch.int8)
    if layout(scheme) == PACKED_INTEGERS:
        codes, tensors["weight_shape"] = codes.view(torch.int32), torch.tensor(quantized.shape)
    if (zeros := quantized.zero_points) is not None:  # packed down the columns
        biased = pad((zeros.T.int() + (1 << scheme.bits - 1)).byte(), (0, -len(zeros) % (32 // scheme.bits)))
        words = pack_bits(biased, scheme.bits).flatten().view(torch.int32).view(len(biased), -1)
        tensors["weight_zero_point"] = words.T.contiguous()
    return {_codes_leaf(scheme): codes} | tensors


def _codes_leaf(scheme: Scheme) -> str:
    return "weight" if layout(scheme) in (FLOAT_BYTES, INTEGER_BYTES) else "weight_packed"


def store_input(scheme: Scheme, amax: float) -> dict[str, Tensor]:
    scale = scheme.input_scale(amax).reshape(1)
    return {_input_leaf(scheme): scale if _input_leaf(scheme) == "input_scale" else scale.reciprocal()}


def _input_leaf(scheme: Scheme) -> str:
    return "input_global_scale" if scheme.inputs and scheme.inputs.name == "nvfp4" else "input_scale"


def refuse_extras(module: ModuleTensors, is_symmetric: bool) -> None:
    """Raise ValueError for a tensor that changes the weights in a way that the config or our readers do not."""
    if "weight_g_idx" in module:
        raise ValueError("its weight_g_idx assigns columns to groups out of order, which is not read here")
    zeros = module.get("weight_zero_point")
    if is_symmetric and zeros and zeros.read().float().any():
        raise ValueError("it has zero points, though the config says that it is symmetric")


def has_other_layout(scheme: Scheme, module: ModuleTensors) -> bool:
    """Tell whether the codes are packed where we store them one to a byte, or the other way round."""
    return _codes_leaf(scheme) not in module and not module.keys().isdisjoint(("weight", "weight_packed"))


def read_module(scheme: Scheme, module: ModuleTensors) -> Packed:
    """Read a module that is stored as we store it. Tensors that do not fit the scheme raise ValueError."""
    needs = {
        _codes_leaf(scheme): True,
        "weight_scale": True,
        "weight_global_scale": scheme.weights.shares_tensor_scale,
        "weight_zero_point": isinstance(scheme.weights, AsymmetricInt),
        "weight_shape": layout(scheme) == PACKED_INTEGERS,
    }
    require(module, (leaf for leaf, is_needed in needs.items() if is_needed), scheme.label)
    if len(module["weight_scale"].shape) > 2:
        raise ValueError("its weight_scale has more than two axes")
    if needs["weight_zero_point"] and module["weight_zero_point"].dtype != torch.int32:
        raise ValueError("its weight_zero_point does not fit its weight_packed")
    return packed_in(scheme, module, input_scale(scheme, module, _input_leaf(scheme)))
