"""Reads a ModelOpt-format checkpoint, ours or anyone's, from its configs and headers."""

from dataclasses import replace
from functools import partial

from calibrators.formats import KV_CACHES, get_scheme
from quantize.errors import QuantizeError, some
from quantize.formats.base import Checkpoint, Format
from quantize.formats.description import PACKED_SCALES
from quantize.formats.layouts.packed import CSF_NAMES
from quantize.formats.modelopt import configs, tensors
from quantize.formats.reading import ModuleTensors, input_scale, read_modules, require
from quantize.formats.shared_layouts import packed_in
from quantize.jsonfile import Json
from quantize.source.files import Files
from quantize.source.tensors import dtype_name
from quantize.source.weights import Packed


def read(format: Format, files: Files, config: Json) -> Checkpoint:
    declared = next(iter(configs.declarations(files, config).values()))
    algorithms = {entry.get("quant_algo") for entry in declared.layers.values()} | {declared.algorithm}
    if foreign := sorted(map(str, algorithms - {*configs.SCHEME_NAMES, configs.MIXED, None})):
        raise QuantizeError(f"{files.name} uses {some(foreign)}. Only {', '.join(configs.SCHEME_NAMES)} can be read.")
    if declared.kv_cache not in (None, *KV_CACHES):
        raise QuantizeError(f"{files.name} has a KV cache of {declared.kv_cache}. Only FP8 and NVFP4 can be read.")
    kv_names = tensors.kv_names if declared.kv_cache else None
    checkpoint = read_modules(format, files, config, tensors.SCALE_NAMES, partial(_read_module, declared), kv_names)
    kv_format = declared.kv_cache or checkpoint.weights.kv_format
    return replace(checkpoint, weights=replace(checkpoint.weights, kv_format=kv_format))


def _read_module(declared: configs.Declared, name: str, module: ModuleTensors) -> Packed:
    algorithm = declared.algorithm_of(name)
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
