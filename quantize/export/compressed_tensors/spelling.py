"""How compressed-tensors' config describes each format. It stores any scheme whose two formats are listed here."""

from calibrators.formats import SCHEMES, Scheme
from quantize.jsonfile import Json

FP8: Json = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "tensor", "dynamic": False}
_GROUPS = FP8 | {"strategy": "group"}
_NVFP4 = FP8 | {"num_bits": 4, "strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}

# By the format's name. A weight format has the name of its layout too.
WEIGHTS: dict[str, tuple[str, Json]] = {
    "nvfp4": ("nvfp4-pack-quantized", _NVFP4),
    "fp8": ("float-quantized", FP8),
    "mxfp4": ("mxfp4-pack-quantized", _GROUPS | {"group_size": 32, "scale_dtype": "torch.uint8"}),
    "int": ("pack-quantized", _GROUPS | {"type": "int"}),
}
INPUTS: dict[str, Json] = {"nvfp4": _NVFP4 | {"dynamic": "local"}, "fp8": FP8}


def schemes() -> list[Scheme]:
    known = (scheme for scheme in SCHEMES.values() if scheme.weights.name in WEIGHTS)
    return [scheme for scheme in known if scheme.inputs is None or scheme.inputs.name in INPUTS]


def group(scheme: Scheme) -> Json:
    layout, weights = WEIGHTS[scheme.weights.name]
    sizes = {"num_bits": scheme.bits} | ({"group_size": scheme.block} if scheme.block > 1 else {})
    return {
        "format": layout,
        "weights": weights | sizes,
        "input_activations": scheme.inputs and INPUTS[scheme.inputs.name],
    }
