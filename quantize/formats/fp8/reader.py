"""Reads a checkpoint with `quant_method: fp8`. Some makers keep their experts in MXFP4 or NVFP4 under that name."""

from functools import partial

from calibrators.formats import SCHEMES, Scheme
from quantize.errors import QuantizeError
from quantize.formats.base import Checkpoint, Format
from quantize.formats.compressed_tensors import other_schemes, spelling
from quantize.formats.config_keys import quantization_section
from quantize.formats.layouts.decoding import as_tile
from quantize.formats.layouts.foreign import ForeignWeights
from quantize.formats.reading import ModuleTensors, input_scale, read_modules, require
from quantize.formats.shared_layouts import module_weight, packed_in, with_stacks_split
from quantize.jsonfile import Json
from quantize.source.files import Files
from quantize.source.weights import Packed

_LEAVES = ("weight_scale_inv", "weight_scale", "weight_scale_2", "input_scale")


def declared_scheme(section: Json) -> Scheme | None:
    """Return the scheme that the config gives its FP8 modules, or None if that cannot be read."""
    tile, inputs = section.get("weight_block_size"), section.get("activation_scheme", "dynamic")
    if inputs == "static":
        return SCHEMES["fp8"] if tile is None else None
    if inputs != "dynamic" or (tile is not None and not as_tile(tile)):
        return None
    if tile == [128, 128]:
        return SCHEMES["fp8_block"]
    span = {"strategy": "group", "group_size": tile[1]} if tile else {"strategy": "token"}
    return other_schemes.scheme_of(_weight_settings(section), spelling.essence(spelling.FP8 | span | {"dynamic": True}))


def _weight_settings(section: Json) -> Json:
    """Say in compressed-tensors' words how the weights are stored."""
    tile = section.get("weight_block_size")
    return spelling.essence(spelling.FP8 | ({"strategy": "block", "block_structure": tile} if tile else {})) or {}


def read(format: Format, files: Files, config: Json) -> Checkpoint:
    section = quantization_section(config)
    if (scheme := declared_scheme(section)) is None:
        raise QuantizeError(
            f"{files.name} is FP8 of a kind that is not read here. Those that are have dynamic activation scales, or "
            "static ones with one scale for each weight tensor."
        )
    checkpoint = read_modules(format, files, config, _LEAVES, partial(_read_module, section, scheme))
    tile = section.get("weight_block_size")
    return with_stacks_split(checkpoint, lambda stack: scheme if stack.bits == 8 else SCHEMES["mxfp4"], tile)


def _read_module(section: Json, scheme: Scheme, name: str, module: ModuleTensors) -> Packed:
    require(module, ["weight"], scheme.label)
    if not module["weight"].dtype.is_floating_point:
        is_nvfp4 = module_weight(module, "MXFP4 or NVFP4", (), None).origin == "NVFP4"
        scheme = SCHEMES[("nvfp4" if "input_scale" in module else "nvfp4_w4a16") if is_nvfp4 else "mxfp4"]
    elif "scale" not in module:
        require(module, ["weight_scale_inv" if section.get("weight_block_size") else "weight_scale"], scheme.label)
    if isinstance(scheme.weights, ForeignWeights):
        return other_schemes.read_module(scheme, _weight_settings(section), module)
    return packed_in(scheme, module, input_scale(scheme, module))
