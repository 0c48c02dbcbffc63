"""Whether each serving engine can serve an assignment. The plan and `verify` ask the same rules."""

from dataclasses import replace

from quantize.serving import common, sglang, tensorrt_llm, vllm
from quantize.serving.assignment import Assignment, Verdict, find, verdict
from quantize.serving.kernels import ENGINE_EXPORTS
from quantize.serving.tensor_parallel import Sharding

__all__ = ["Assignment", "Verdict", "verdicts"]

# Each engine's rules, and its option for the tensor-parallel size.
_ENGINES = {
    "vllm": (vllm.findings, "--tensor-parallel-size"),
    "sglang": (sglang.findings, "--tp-size"),
    "tensorrt_llm": (tensorrt_llm.findings, "--tp_size"),
}


def verdicts(assignment: Assignment, tp: int | None = None) -> dict[str, Verdict]:
    """Return each engine's verdict for `tp` ranks. An export that is not meant for these engines has none."""
    if assignment.export not in ENGINE_EXPORTS:
        return {}
    sharding, ranks = Sharding(assignment), tp or 1
    divided, sizes, answers = list(sharding.findings(ranks)), sharding.sizes(), {}
    for engine, (findings, option) in _ENGINES.items():
        whole = [*findings(assignment), *common.unheard_of(assignment)]
        arguments = find("argument", f"{option} {tp}") if ranks > 1 else ()
        answer = verdict([*whole, *divided, *arguments])
        answers[engine] = replace(answer, tp=tp, tp_sizes=() if verdict(whole).status == "no" else sizes)
    return answers
