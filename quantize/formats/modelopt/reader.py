"""Reads a ModelOpt-format checkpoint, ours or anyone's, from its configs and headers."""

from dataclasses import replace
from functools import partial

from calibrators.formats import KV_CACHES, get_scheme
from quantize.errors import QuantizeError, some
from quantize.formats.containers import Container
from quantize.formats.modelopt import config, tensors
from quantize.formats.reading import Own, positive_scalar, read_packed, require
from quantize.jsonfile import Json
from quantize.source.files import Files
from quantize.source.tensors import dtype_name
from quantize.source.weights import Packed, Weights

_SCHEMES = {algorithm: get_scheme(name) for name, algorithm in config.ALGORITHMS.items()}


def read(container: Container, files: Files, content: Json) -> tuple[Weights, tuple[str, ...]]:
    declared = next(iter(config.declarations(files, content).values()))
    algorithms = {entry.get("quant_algo") for entry in declared.layers.values()} | {declared.algorithm}
    if foreign := sorted(map(str, algorithms - {*_SCHEMES, config.MIXED, None})):
        raise QuantizeError(f"{files.name} uses {some(foreign)}. Only {', '.join(_SCHEMES)} can be read.")
    if declared.kv_cache not in (None, *KV_CACHES):
        raise QuantizeError(f"{files.name} has a KV cache of {declared.kv_cache}. Only FP8 and NVFP4 can be read.")
    kv_names = tensors.kv_names if declared.kv_cache else None
    weights, problems = read_packed(
        container, files, content, tensors.SCALE_NAMES, partial(_packed, declared), kv_names
    )
    return replace(weights, kv_format=declared.kv_cache or weights.kv_format), problems


def _packed(declared: config.Declared, module: str, own: Own) -> Packed:
    algorithm = declared.algorithm_of(module)
    if algorithm not in _SCHEMES:
        raise ValueError("it has quantized tensors, but the config gives it no algorithm")
    scheme = _SCHEMES[algorithm]
    codes = own.get("weight")
    if codes is None or len(codes.shape) != 2:
        raise ValueError(f"it has scales, but no two-dimensional {algorithm} weight")
    shape = (codes.shape[0], codes.shape[1] * 8 // scheme.bits)
    scheme.weights.check_shape(shape)
    layout = scheme.weights.layout(shape)
    if codes.dtype not in layout["codes"].dtypes:
        raise ValueError(f"the config says {algorithm}, but its weight is {dtype_name(codes.dtype)}")
    encoding = "csf_32x2_v1" if any(leaf in own for leaf in tensors.CSF_NAMES.values()) else None
    needed = [*tensors.CSF_NAMES.values()] if encoding else [] if "weight_scale_inv" in own else ["weight_scale"]
    needed += ["weight_scale_2"] * ("tensor_scale" in layout) + ["input_scale"] * (scheme.activations == "static")
    require(own, needed, algorithm)
    input_scale = positive_scalar(own["input_scale"]) if scheme.activations == "static" else None
    return Packed(scheme, shape, partial(tensors.load, scheme, shape, own), input_scale, encoding)
