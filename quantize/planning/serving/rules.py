"""The engines' rules."""

from collections import defaultdict

from quantize.planning.serving.assignment import Assignment, Verdict
from quantize.planning.serving.findings import Findings, no, unknown, verdict

_RUN = ("llama", "qwen3_moe", "qwen3_5_moe", "qwen3_5_moe_text", "granitemoe")


def verdicts(assignment: Assignment) -> dict[str, Verdict]:
    if assignment.export not in ("modelopt", "compressed_tensors"):
        return {}
    others = verdict([*_shared(assignment), *unknown("its loader was not checked")])
    return {"vllm": verdict(_vllm(assignment)), "sglang": others, "tensorrt_llm": others}


def _shared(assignment: Assignment) -> Findings:
    groups = defaultdict(set)
    for matrix in assignment.weights.matrices.values():
        scheme = assignment.schemes.get(matrix.name)
        groups[matrix.expert.block if matrix.expert else matrix.group].add(scheme.label if scheme else "none")
    mixed = [group for group, labels in groups.items() if len(labels) > 1]
    yield from no("it fuses {} into one layer, whose parts have different schemes", mixed)
    yield from no("it cannot read the packed block scales of {}", sorted(assignment.encoded))


def _vllm(assignment: Assignment) -> Findings:
    yield from _shared(assignment)
    matrices = assignment.weights.matrices
    yield from no("it keeps routers unquantized: {}", (n for n in assignment.schemes if matrices[n].role == "router"))
    if (model_type := assignment.weights.config.get("model_type")) not in _RUN:
        yield from unknown(f"its loader for {model_type} was not checked")
