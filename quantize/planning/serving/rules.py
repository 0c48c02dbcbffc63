"""The engines' rules."""

from collections import defaultdict

from quantize.errors import some
from quantize.planning.names import condense
from quantize.planning.serving.assignment import Assignment, Verdict


def verdicts(assignment: Assignment) -> dict[str, Verdict]:
    groups = defaultdict(set)
    for matrix in assignment.weights.matrices.values():
        scheme = assignment.schemes.get(matrix.name)
        groups[matrix.expert.block if matrix.expert else matrix.group].add(scheme.label if scheme else "none")
    mixed = [group for group, labels in groups.items() if len(labels) > 1]
    reasons = (f"it fuses {some(condense(mixed))} into one layer, whose parts have different schemes",) if mixed else ()
    return dict.fromkeys(("vllm", "sglang", "tensorrt_llm"), Verdict("no" if mixed else "unknown", reasons))
