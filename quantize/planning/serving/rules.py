"""Puts an assignment to every engine."""

from quantize.planning.serving import sglang, tensorrt_llm, vllm
from quantize.planning.serving.assignment import Assignment, Verdict
from quantize.planning.serving.findings import verdict

_ENGINES = {"vllm": vllm.findings, "sglang": sglang.findings, "tensorrt_llm": tensorrt_llm.findings}


def verdicts(assignment: Assignment) -> dict[str, Verdict]:
    """By engine. Empty for an export that is not meant for these engines."""
    if assignment.export not in ("modelopt", "compressed_tensors"):
        return {}
    return {engine: verdict(findings(assignment)) for engine, findings in _ENGINES.items()}
