"""How each family of hardware runs each scheme, by vLLM 0.35.0's default kernels. Read in its source; none was run."""

from typing import Literal

from calibrators.formats import Scheme
from quantize.config.hardware import Hardware

Support = Literal["native", "fallback", "emulated", "no", "unknown"]
WORDS: dict[Support, str] = {
    "native": "native",
    "fallback": "slower fallback: weights only",
    "emulated": "slow emulation",
    "no": "not served",
    "unknown": "not known",
}
ENGINE_EXPORTS = ("modelopt", "compressed_tensors", "fp8")

_LETTERS: dict[str, Support] = {"N": "native", "W": "fallback", "E": "emulated", "X": "no"}
_FAMILIES = ("ampere", "ada", "hopper", "blackwell", "blackwell_rtx", "cdna3", "cdna4")
_KERNELS = {
    "fp8": "WNNNNNN",
    "fp8_dynamic": "WNNNNNN",
    "fp8_block": "WWNNNNN",
    "mxfp8": "WWWNNEN",
    "int8": "NNNXXNN",
    "int": "NNNNNNN",
    "w4a8": "XXNXXXX",
    "nvfp4": "WWWNNEE",
    "nvfp4_w4a16": "NNNNNXX",
    "mxfp4": "NNNNNEN",
    "mxfp4_w4a4": "WWWNNEN",
}


def support(scheme: Scheme, export: str, hardware: Hardware, in_experts: bool = False) -> Support:
    if export not in ENGINE_EXPORTS:
        if export == "mlx":
            return "native" if hardware.family == "mac" else "no"
        return "native" if export == "gguf" else "unknown"
    if not hardware.is_gpu:
        return "unknown" if hardware.family == "cpu" else "no"
    if scheme.name not in _KERNELS:
        return "unknown"
    if in_experts and scheme.weights.name == "mxfp4" and hardware.family.startswith("cdna"):
        return "no"  # these take Marlin, which AMD lacks
    if rounds_exact_inputs(scheme, hardware, in_experts):
        return "no"
    return _LETTERS[_KERNELS[scheme.name][_FAMILIES.index(hardware.family)]]


def rounds_exact_inputs(scheme: Scheme, hardware: Hardware, in_experts: bool) -> bool:
    """Say whether vLLM rounds the inputs of a weight-only scheme to 4 bits, with no option that prevents it."""
    families = ("blackwell", "blackwell_rtx") if in_experts else ("cdna4",)
    return scheme.name == "mxfp4" and hardware.family in families
