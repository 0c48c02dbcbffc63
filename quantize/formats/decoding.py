"""Shows a checkpoint that is quantized already as plain weights, and refuses one that cannot be."""

from collections.abc import Iterator, Mapping

import torch

from quantize.errors import QuantizeError, some
from quantize.formats.packed import find_packed
from quantize.formats.scaled import Tile, find_scaled
from quantize.jsonfile import Json
from quantize.source.derived import Encoded
from quantize.source.matrices import text_config
from quantize.source.tensors import Lazy, Stored, dtype_name

WEIGHTS_KEY = "transformers_weights"  # the file that transformers takes the weights from
# The keys of config.json that say how the weights are stored.
CONFIG_KEYS = ("quantization_config", "compression_config", WEIGHTS_KEY)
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
_WAY_OUT = "Start from the model's unquantized weights, or from a release in FP8, MXFP4, NVFP4 or compressed-tensors."


def decode(origin: str, stored: Mapping[str, Stored], config: Json) -> tuple[dict[str, Lazy], dict[str, str]]:
    """The tensors as a model sees them, and why each stored tensor that is not among them is left out."""
    declared = _declared(config)
    decoded: dict[str, Encoded] = dict(find_packed(stored, _int_bits(declared)))
    used = {part for tensor in decoded.values() for part in tensor.parts}
    decoded |= find_scaled({name: one for name, one in stored.items() if name not in used}, list(_tiles(declared)))
    dropped = {
        part: f"part of the source's {tensor.origin} form of {name}, used up in decoding"
        for name, tensor in decoded.items()
        for part in tensor.parts
        if part != name
    }
    if decoded:
        _refuse_transforms(origin, stored, declared)
        _require_zero_points(origin, stored, declared)
        dropped |= {name: "the source's run-time scale" for name in stored if name.endswith(_RUNTIME_SCALES)}
    if twice := [name for name, tensor in decoded.items() if name in stored and name not in tensor.parts]:
        raise QuantizeError(f"{origin} holds {some(twice)} both plain and packed. Remove the stale shard.")
    _refuse_packed(origin, {name: one for name, one in stored.items() if name not in dropped and name not in decoded})
    # A decoded tensor stands where its codes did.
    renamed = {tensor.parts[0]: name for name, tensor in decoded.items()}
    names = (renamed.get(name, name) for name in stored if name in renamed or name not in dropped)
    return {name: decoded.get(name) or stored[name] for name in names}, dropped


def _declared(config: Json) -> Json:
    places = (section.get(key) for section in (config, text_config(config)) for key in CONFIG_KEYS)
    return next((place for place in places if place and isinstance(place, dict)), {})


def _weight_formats(declared: Json) -> list[Json]:
    groups = declared.get("config_groups")
    found = (one.get("weights") for one in groups.values() if isinstance(one, dict)) if isinstance(groups, dict) else ()
    return [weights for weights in found if isinstance(weights, dict)]


def _int_bits(declared: Json) -> set[int]:
    widths = (one.get("num_bits") for one in _weight_formats(declared) if one.get("type", "int") == "int")
    return {bits for bits in widths if type(bits) is int}


def _tiles(declared: Json) -> Iterator[Tile]:
    formats = _weight_formats(declared)
    grouped = [one.get("block_structure") or [1, one.get("group_size")] for one in formats]
    for tile in (declared.get("weight_block_size"), *grouped):
        if isinstance(tile, list) and len(tile) == 2 and all(type(size) is int and size > 0 for size in tile):
            yield tile[0], tile[1]


def _refuse_transforms(origin: str, stored: Mapping[str, Stored], declared: Json) -> None:
    if declared.get("transform_config"):
        raise QuantizeError(f"{origin} has a transform_config: its weights are rotated, and not read here. {_WAY_OUT}")
    for suffix, effect in _TRANSFORMS.items():
        if found := [name for name in stored if name.endswith(suffix)]:
            raise QuantizeError(f"{some(found, 1)} in {origin} {effect}, which is not undone here. {_WAY_OUT}")


def _require_zero_points(origin: str, stored: Mapping[str, Stored], declared: Json) -> None:
    is_asymmetric = any(weights.get("symmetric") is False for weights in _weight_formats(declared))
    if is_asymmetric and not any(name.endswith("_zero_point") and "weight" in name for name in stored):
        raise QuantizeError(
            f"config.json in {origin} says that its weights have zero points, and none is stored. {_WAY_OUT}"
        )


def _refuse_packed(origin: str, plain: Mapping[str, Stored]) -> None:
    def is_packed(name: str, tensor: Stored) -> bool:
        is_stack = tensor.dtype in (torch.uint8, torch.int8) and ".experts." in name and len(tensor.shape) > 1
        return (
            name.endswith(_PACKED_SUFFIXES)
            or is_stack
            or (name.endswith(".weight") and not tensor.dtype.is_floating_point)
        )

    if packed := [f"{name} ({dtype_name(one.dtype)})" for name, one in plain.items() if is_packed(name, one)]:
        raise QuantizeError(
            f"{origin} is already quantized: {some(packed, 1)} hold packed integers, without scales in a form that is "
            f"read here. {_WAY_OUT}"
        )
