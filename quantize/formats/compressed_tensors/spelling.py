"""How compressed-tensors' config describes each format. It stores any scheme whose two formats are listed here."""

from typing import Any

from calibrators.formats import SCHEMES, Scheme
from calibrators.formats.integer import AsymmetricInt
from quantize.jsonfile import Json

FP8: Json = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "tensor", "dynamic": False}
_GROUPS = FP8 | {"strategy": "group"}
_NVFP4 = FP8 | {"num_bits": 4, "strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
_MXFP4 = _GROUPS | {"num_bits": 4, "group_size": 32, "scale_dtype": "torch.uint8"}
_TOKENS = FP8 | {"strategy": "token", "dynamic": True}
PACKED_INTEGERS, FLOAT_BYTES, INTEGER_BYTES = "pack-quantized", "float-quantized", "int-quantized"

# By the name of a number format. A weight format also has the name of the layout that stores it.
WEIGHTS: dict[str, tuple[str, Json]] = {
    "nvfp4": ("nvfp4-pack-quantized", _NVFP4),
    "fp8": (FLOAT_BYTES, FP8),
    "fp8_rows": (FLOAT_BYTES, FP8 | {"strategy": "channel"}),
    "fp8_block": (FLOAT_BYTES, FP8 | {"strategy": "block", "block_structure": [128, 128]}),
    "mxfp4": ("mxfp4-pack-quantized", _MXFP4),
    "int": (PACKED_INTEGERS, _GROUPS | {"type": "int"}),
    "int4_under_rows": (PACKED_INTEGERS, _GROUPS | {"type": "int"}),
    "int8_rows": (INTEGER_BYTES, FP8 | {"type": "int", "strategy": "channel"}),
}
INPUTS: dict[str, Json] = {
    "nvfp4": _NVFP4 | {"dynamic": "local"},
    "fp8": FP8,
    "fp8_block": _GROUPS | {"group_size": 128, "dynamic": True},
    "fp8_token": _TOKENS,
    "int8_token": _TOKENS | {"type": "int"},
    "mxfp4": _MXFP4 | {"dynamic": True},
}

# The settings that decide what is stored, with the library's defaults.
_ESSENTIAL: Json = {"num_bits": 8, "type": "int", "symmetric": True, "dynamic": False}
_ESSENTIAL |= dict.fromkeys(("strategy", "group_size", "block_structure"))


def essence(settings: Json | None) -> Json | None:
    """Return the settings of a group's weights or inputs in one spelling. Malformed ones raise ValueError."""
    if not settings:
        return None
    essential = {key: default if settings.get(key) is None else settings[key] for key, default in _ESSENTIAL.items()}
    size, tile = essential["group_size"], essential["block_structure"]
    strategy = essential["strategy"] or {None: "tensor", -1: "channel"}.get(size, "group")
    size, tile = size if "group" in strategy else None, tile if strategy == "block" else None
    sides: Any = tile if strategy == "block" else [1, size if "group" in strategy else 1]
    if len(sides) != 2 or not all(type(side) is int and side > 0 for side in sides):
        raise ValueError(f"the strategy {strategy} has no valid size")
    return essential | {"strategy": strategy, "group_size": size, "block_structure": tile}


def schemes() -> list[Scheme]:
    """Return the schemes that this format stores."""
    known = (scheme for scheme in SCHEMES.values() if scheme.weights.name in WEIGHTS)
    return [scheme for scheme in known if scheme.inputs is None or scheme.inputs.name in INPUTS]


def layout(scheme: Scheme) -> str:
    return WEIGHTS[scheme.weights.name][0]


def group(scheme: Scheme) -> Json:
    """Return the entry of `config_groups` for a scheme, without its targets."""
    sizes = {"num_bits": scheme.bits, "symmetric": not isinstance(scheme.weights, AsymmetricInt)}
    sizes |= {"group_size": scheme.block} if scheme.weights.has_short_blocks else {}
    return {
        "format": layout(scheme),
        "weights": WEIGHTS[scheme.weights.name][1] | sizes,
        "input_activations": scheme.inputs and INPUTS[scheme.inputs.name],
    }
