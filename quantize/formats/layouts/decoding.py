"""Finds the quantized weights among tensors with Hugging Face's names, by the tensors alone.

ModelOpt's format, compressed-tensors, FP8 and MXFP4 releases all share these layouts, and some releases mix them.
"""

from collections.abc import Collection, Iterable, Mapping

import torch

from quantize.errors import QuantizeError, some
from quantize.formats.description import quantization_section
from quantize.formats.layouts.packed import PackedWeight, find_packed
from quantize.formats.layouts.scaled import ScaledWeight, Tile, find_scaled
from quantize.jsonfile import Json
from quantize.source.files import Files
from quantize.source.headers import read_source_headers
from quantize.source.tensors import Stored, dtype_name
from quantize.source.weights import Weights

LaidOut = PackedWeight | ScaledWeight
WAY_OUT = "Start from the model's unquantized weights, or from a release in a format that docs/models.md lists."

_PACKED_SUFFIXES = (".qweight", ".weight_packed", ".W_q", "_blocks")
_RUNTIME_SCALES = (
    *(".input_scale", ".input_global_scale", ".input_zero_point", ".activation_scale", ".qscale_act"),
    *(".k_scale", ".v_scale", ".q_scale", ".prob_scale", ".kv_scale"),
)
# With these, codes times scales is not the weight that the plain model has.
_TRANSFORMS = {
    ".weight_g_idx": "assigns columns to groups out of order",
    "pre_quant_scale": "rescales a module's input",
    ".svdquant_lora_a": "adds a low-rank branch",
}


def find_quantized(
    stored: Mapping[str, Stored], int_bits: Collection[int] = (), tiles: Iterable[object] = ()
) -> dict[str, LaidOut]:
    """Return the quantized weights by name. The config's widths of integers and tiles settle what shapes leave open."""
    weights: dict[str, LaidOut] = dict(find_packed(stored, int_bits))
    used = {part for weight in weights.values() for part in weight.parts}
    rest = {name: tensor for name, tensor in stored.items() if name not in used}
    return weights | dict(find_scaled(rest, [tile for tile in map(as_tile, tiles) if tile]))


def as_tile(value: object) -> Tile | None:
    """Return a config's value as a tile, if it is a pair of positive integers."""
    if isinstance(value, list | tuple) and len(value) == 2 and all(type(size) is int and size > 0 for size in value):
        return value[0], value[1]
    return None


def decoded_source(files: Files, config: Json, int_bits: Collection[int] = (), tiles: Iterable[object] = ()) -> Weights:
    """Open a source, plain or quantized, with its tensors as a model sees them. Scales of activations are dropped."""
    stored = read_source_headers(files, config)
    decoded = find_quantized(stored, int_bits, [quantization_section(config).get("weight_block_size"), *tiles])
    dropped = {
        part: f"part of the source's {weight.origin} form of {name}, used up in decoding"
        for name, weight in decoded.items()
        for part in weight.parts
        if part != name
    }
    if decoded:
        _refuse_transforms(files.name, stored)
        dropped |= {name: "the source's run-time scale" for name in stored if name.endswith(_RUNTIME_SCALES)}
    if twice := [name for name, weight in decoded.items() if name in stored and name not in weight.parts]:
        raise QuantizeError(f"{files.name} holds {some(twice)} both plain and packed. Remove the stale shard.")
    _refuse_packed(files.name, {name: stored[name] for name in stored if name not in dropped and name not in decoded})
    # A decoded tensor stands where its codes did.
    renamed = {weight.parts[0]: name for name, weight in decoded.items()}
    names = (renamed.get(name, name) for name in stored if name in renamed or name not in dropped)
    return Weights(files, config, stored, {name: decoded.get(name) or stored[name] for name in names}, dropped)


def _refuse_transforms(origin: str, stored: Mapping[str, Stored]) -> None:
    for suffix, effect in _TRANSFORMS.items():
        if names := [name for name in stored if name.endswith(suffix)]:
            raise QuantizeError(f"{some(names, 1)} in {origin} {effect}, which is not undone here. {WAY_OUT}")


def _refuse_packed(origin: str, plain: Mapping[str, Stored]) -> None:
    def is_packed(name: str, tensor: Stored) -> bool:
        is_stack = tensor.dtype in (torch.uint8, torch.int8) and ".experts." in name and len(tensor.shape) > 1
        is_integer_weight = name.endswith(".weight") and not tensor.dtype.is_floating_point
        return name.endswith(_PACKED_SUFFIXES) or is_stack or is_integer_weight

    if packed := [f"{name} ({dtype_name(tensor.dtype)})" for name, tensor in plain.items() if is_packed(name, tensor)]:
        raise QuantizeError(
            f"{origin} is already quantized: {some(packed, 1)} hold packed integers, without scales in a form that is "
            f"read here. {WAY_OUT}"
        )
