"""What the calibration data reached, and what it missed."""

from collections import defaultdict
from collections.abc import Iterator

from quantize.engine.record import KEPT, NO_DRIFT, NOT_KEPT, Record
from quantize.errors import matrix_count, some
from quantize.jsonfile import Json
from quantize.module_names import condense
from quantize.planning.plan import Plan

FEW_TOKENS = 32


def coverage(plan: Plan, record: Record, data: Json) -> Json:
    """The data's record with what it reached, for the manifest. Each module's entry there has its tokens by task."""
    counts = {
        task: [m.tokens[task] for m in record.modules.values() if m.tokens and task in m.tokens]
        for task in data["tasks"]
    }
    # Only the matrices can tell how many tokens a user's own loop has fed.
    tasks = {task: {"tokens": {"used": max(counts[task], default=0)}} | own for task, own in data["tasks"].items()}
    experts = _expert_tokens(plan, record)
    return data | {
        "tasks": tasks,
        "matrices": len(record.modules),
        "matrices_reached": {task: len(found) for task, found in counts.items()},
        "experts": len(experts),
        "experts_with_few_tokens": {name: count for name, count in experts.items() if count < FEW_TOKENS},
    }


def task_warnings(record: Record) -> Iterator[str]:
    """These name the user's tasks."""
    if unused := [task for task in record.tasks if not any(task in (m.tokens or ()) for m in record.modules.values())]:
        yield f"These tasks reached no quantized matrix: {some(unused)}"


def coverage_warnings(plan: Plan, record: Record) -> Iterator[str]:
    matrices = plan.source.matrices
    idle = [name for name, module in record.modules.items() if module.tokens == {} and plan.choices[name].needs_data]
    if dense := [name for name in idle if not matrices[name].expert]:
        yield f"{matrix_count(len(dense))} saw no calibration data: {some(condense(dense), 8)}"
    fallbacks = defaultdict(list)
    for name, module in record.modules.items():
        if module.calibrator not in (plan.choices[name].chain.label, KEPT) and module.tokens != {}:
            fallbacks[plan.choices[name].chain.label, module.calibrator, module.fallback].append(name)
    for (wanted, used, why), names in fallbacks.items():
        yield f"{matrix_count(len(names))} got {used} in place of {wanted} ({why}): {some(condense(names), 3)}"
    if unpaired := [name for name, module in record.modules.items() if NO_DRIFT in (module.fallback or "")]:
        yield f"{some(condense(unpaired), 3)}: {NO_DRIFT}"
    experts = _expert_tokens(plan, record)
    if unrouted := [name for name, count in experts.items() if not count]:
        yield (
            f"{len(unrouted):,} of {len(experts):,} experts saw no tokens; the manifest says what stood in for "
            f"their statistics: {some(condense(unrouted), 3)}"
        )


def kept_code_warnings(record: Record) -> Iterator[str]:
    refused = defaultdict(list)
    for name, module in record.modules.items():
        if NOT_KEPT in (module.fallback or ""):
            refused[module.fallback].append(name)
    for why, names in refused.items():
        yield f"{matrix_count(len(names))} had to be rounded a second time ({why}): {some(condense(names), 3)}"
    if rounded := {name: module.rounded_blocks for name, module in record.modules.items() if module.rounded_blocks}:
        yield (
            f"{sum(rounded.values()):,} blocks have scales too small for NVFP4 and were rounded again; the rest keep "
            f"the source's codes: {some(condense(rounded), 3)}"
        )


def _expert_tokens(plan: Plan, record: Record) -> dict[str, int]:
    return {
        plan.source.matrices[name].parent: sum(module.tokens.values())
        for name, module in record.modules.items()
        if module.tokens is not None and plan.source.matrices[name].expert and plan.choices[name].needs_data
    }
