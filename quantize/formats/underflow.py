"""Finds the matrices whose weights are too small for NVFP4 without a tensor scale."""

from collections.abc import Callable

import torch

from calibrators import Quantized
from calibrators.formats.mlx import SingleLevelNvfp4
from quantize.engine.record import Record
from quantize.errors import some
from quantize.module_names import condense
from quantize.planning.plan import Plan

_TOO_MUCH_ERROR = 0.125  # with scales in range, rounding normal weights leaves 0.095
# Error feedback also moves weights far. Underflow is told from it by the share of blocks that can scale no lower.
_AT_THE_FLOOR = 0.1


def underflow_warnings(plan: Plan, record: Record, load: Callable[[str], Quantized], remedy: str) -> list[str]:
    """Return a warning if any matrix has underflowed. `load` reads a written matrix by its name in the plan."""
    errors = {
        name: record.modules[name].error
        for name, choice in plan.choices.items()
        if isinstance(choice.scheme.weights, SingleLevelNvfp4) and record.modules[name].error > _TOO_MUCH_ERROR
    }
    hit = [name for name in errors if (load(name).scales.view(torch.uint8) <= 1).float().mean() >= _AT_THE_FLOOR]
    if not hit:
        return []
    worst = max(hit, key=errors.__getitem__)
    return [
        f"Underflow: this NVFP4 has no tensor scale and holds nothing between 0 and 0.001, and the weights of "
        f"{some(condense(hit))} are too small for it. Their relative error reaches {errors[worst]:.0%} in {worst}, "
        f"where under 10% is usual. {remedy}"
    ]
