"""Puts an assignment to every engine."""

from dataclasses import replace

from quantize.serving import common, sglang, tensorrt_llm, vllm
from quantize.serving.assignment import Assignment, Verdict
from quantize.serving.findings import argument, verdict
from quantize.serving.kernels import ENGINE_EXPORTS
from quantize.serving.tensor_parallel import Shares

# Each engine's rules, and its option for the tensor-parallel size.
_ENGINES = {
    "vllm": (vllm.findings, "--tensor-parallel-size"),
    "sglang": (sglang.findings, "--tp-size"),
    "tensorrt_llm": (tensorrt_llm.findings, "--tp_size"),
}


def verdicts(assignment: Assignment, tp: int | None = None) -> dict[str, Verdict]:
    """By engine, on `tp` ranks or on one. Empty for an export that is not meant for these engines."""
    if assignment.export not in ENGINE_EXPORTS:
        return {}
    shares = Shares(assignment)
    divided, sizes, answers = list(shares.findings(tp or 1)), shares.sizes(), {}
    for engine, (findings, option) in _ENGINES.items():
        whole = [*findings(assignment), *common.unheard_of(assignment)]
        answer = verdict([*whole, *divided, *(argument(f"{option} {tp}") if (tp or 1) > 1 else ())])
        answers[engine] = replace(answer, tp=tp, tp_sizes=() if verdict(whole).status == "no" else sizes)
    return answers
