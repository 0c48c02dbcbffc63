"""What the calibration data reached, and what it missed."""

from collections.abc import Iterator

from quantize.engine.record import Record
from quantize.errors import some
from quantize.jsonfile import Json
from quantize.planning.names import condense
from quantize.planning.plan import Plan

FEW_TOKENS = 32


def coverage(plan: Plan, record: Record, tasks: list[str]) -> Json:
    """For the manifest. Each module's own entry there has its tokens by task."""
    reached = {task: sum(task in (module.tokens or ()) for module in record.modules.values()) for task in tasks}
    experts = _expert_tokens(plan, record)
    return {
        "matrices": len(record.modules),
        "matrices_reached": reached,
        "experts": len(experts),
        "experts_with_few_tokens": {name: count for name, count in experts.items() if count < FEW_TOKENS},
    }


def coverage_warnings(plan: Plan, record: Record) -> Iterator[str]:
    matrices = plan.source.matrices
    idle = [name for name, module in record.modules.items() if module.tokens == {} and plan.choices[name].needs_data]
    if dense := [name for name in idle if not matrices[name].expert]:
        yield f"{len(dense):,} matrices saw no calibration data: {some(condense(dense), 8)}"
    experts = _expert_tokens(plan, record)
    if unrouted := [name for name, count in experts.items() if not count]:
        yield (
            f"{len(unrouted):,} of {len(experts):,} experts saw no tokens; the manifest says what stood in for "
            f"their statistics: {some(condense(unrouted), 3)}"
        )


def _expert_tokens(plan: Plan, record: Record) -> dict[str, int]:
    return {
        plan.source.matrices[name].parent: sum(module.tokens.values())
        for name, module in record.modules.items()
        if module.tokens is not None and plan.source.matrices[name].expert and plan.choices[name].needs_data
    }
