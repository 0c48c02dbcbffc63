"""How given hardware runs a scheme in an export, by the rows of `schemes`."""

from calibrators.formats import Scheme
from quantize.config.hardware import Hardware
from quantize.serving.schemes import EXPORTS, Support, export_row, row_of

WORDS: dict[Support, str] = {
    "native": "native",
    "fallback": "slower fallback: weights only",
    "emulated": "slow emulation",
    "no": "not served",
    "unknown": "not known",
}
ENGINE_EXPORTS = tuple(name for name, row in EXPORTS.items() if row.runs_on == "engines")


def support(scheme: Scheme, export: str, hardware: Hardware, in_experts: bool = False) -> Support:
    runs_on, row = export_row(export).runs_on, row_of(scheme.name)
    if runs_on == "mac":
        return "native" if hardware.family == "mac" else "no"
    if runs_on != "engines":
        return "native" if runs_on == "anything" else "unknown"
    if not hardware.is_gpu:
        return "unknown" if hardware.family == "cpu" else "no"
    if (in_experts and hardware.family in row.no_experts_on) or rounds_exact_inputs(scheme, hardware, in_experts):
        return "no"
    return getattr(row.kernels, hardware.family)


def rounds_exact_inputs(scheme: Scheme, hardware: Hardware, in_experts: bool) -> bool:
    """Say whether vLLM rounds the inputs of a weight-only scheme, with no option that prevents it."""
    row = row_of(scheme.name)
    return hardware.family in (row.rounds_expert_inputs_on if in_experts else row.rounds_dense_inputs_on)
