"""The few rules that would take most from a checkpoint's KL for their bytes."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from quantize.config.recipe import Rule
from quantize.errors import QuantizeError
from quantize.jsonfile import Json
from quantize.planning.build import make_plan
from quantize.planning.limits import Limits
from quantize.planning.plan import Plan
from quantize.serving.schemes import export_row, row_of
from quantize.source.matrices import Matrix

_MOST, _MOST_TRIED = 3, 6
_SPEND = 0.02  # of the checkpoint's bytes, for one rule, unless a single layer takes more
_LEAST_GAIN = 0.02  # of the KL
# What is left of a 4-bit matrix's loss in 8 bits: E4M3 has a tenth of NVFP4's squared error, and integers next to none.
_LEFT_IN_FP8 = 0.1

Kind = tuple[str, tuple[str, ...]]  # a role, and the last parts of the names


@dataclass(frozen=True)
class Unit:
    """Matrices of one layer that must share a scheme."""

    kind: Kind
    layer: int | None
    matrices: Sequence[Matrix]


def units_of(plan: Plan, limits: Limits) -> list[Unit]:
    members = defaultdict(list)
    for matrix in (plan.source.matrices[name] for name in plan.choices):
        if matrix.part == "text":
            members[limits.unit_of(plan.source, matrix) or matrix.name].append(matrix)
    return [
        Unit((group[0].role or "other", tuple(dict.fromkeys(matrix.leaf for matrix in group))), group[0].layer, group)
        for group in members.values()
    ]


def remedies(plan: Plan, limits: Limits, blame: Mapping[str, float], tp: int | None = None) -> list[Json]:
    """Return the best rules to add, given each matrix's fraction of the KL. The export and the engines take each."""
    kinds = defaultdict(list)
    for unit in units_of(plan, limits):
        if all(re.fullmatch(r"[A-Za-z_]\w*", leaf, re.ASCII) for leaf in unit.kind[1]):
            kinds[unit.kind].append(unit)
    candidates = filter(None, (_worth_raising(plan, limits, units, blame) for units in kinds.values()))
    best = sorted(candidates, key=lambda candidate: -candidate[0])[:_MOST_TRIED]
    planned = filter(None, (_remedy(plan, limits, units, blame, tp) for _, units in best))
    return sorted(islice(planned, _MOST), key=lambda remedy: -remedy["gain"] / max(remedy["bytes"], 1))


def _worth_raising(
    plan: Plan, limits: Limits, units: list[Unit], blame: Mapping[str, float]
) -> tuple[float, list[Unit]] | None:
    """Pick the units of one kind that gain most for their bytes. Return the gain for each byte, and the units."""

    def cost(unit: Unit) -> float:
        return sum(limits.nbytes(matrix, plan.choices[matrix.name]) for matrix in unit.matrices)  # twice the bits

    taken: list[Unit] = []
    for unit in sorted(units, key=lambda unit: -_blame_of([unit], blame) / cost(unit)):
        if taken and sum(map(cost, [*taken, unit])) > _SPEND * plan.output_bytes:
            break
        taken.append(unit)
    gain = _blame_of(taken, blame)
    return (gain / sum(map(cost, taken)), taken) if gain >= _LEAST_GAIN else None


def _blame_of(units: Sequence[Unit], blame: Mapping[str, float]) -> float:
    return math.fsum(blame.get(matrix.name, 0.0) for unit in units for matrix in unit.matrices)


def _remedy(plan: Plan, limits: Limits, units: list[Unit], blame: Mapping[str, float], tp: int | None) -> Json | None:
    """Return the first rule for these units that can be planned, and that leaves the engines' verdicts as they are."""
    (role, leaves), layers = units[0].kind, sorted(unit.layer for unit in units if unit.layer is not None)
    selection = {"roles": [] if role == "other" else [role], "names": list(leaves), "layers": layers}
    name = f"raise_{role}_{leaves[0]}"
    while name in plan.recipe.rules:
        name += "_"
    last, storages = plan.choices[units[0].matrices[0].name].chain.last, []
    if all(plan.choices[matrix.name].scheme.bits < 8 for unit in units for matrix in unit.matrices):
        # A matrix that makes up for earlier errors has to go on doing so, or more bits gain nothing.
        calibrator = last.name if last.has_feedback else "mse"
        storages += [storage | {"calibrator": calibrator} for storage in export_row(plan.export).remedies]
    if not last.follows_source:
        storages.append({"scheme": "none"})
    for storage in storages:
        rule = {key: value for key, value in selection.items() if value} | storage
        recipe = plan.recipe.model_copy(update={"rules": plan.recipe.rules | {name: Rule.model_validate(rule)}})
        try:
            raised = make_plan(recipe, plan.source, limits, tp)
        except QuantizeError:
            continue
        if all(raised.verdicts[engine].status == plan.verdicts[engine].status for engine in plan.serve):
            left = _LEFT_IN_FP8 if row_of(storage["scheme"]).is_fp8 else 0
            return {
                "override": f"recipe.rules.{name}={_in_hydra_grammar(rule)}",
                "gain": _blame_of(units, blame) * (1 - left),
                # Such matrices make up for each other, and the tracing counts a correction as an error.
                "is_upper_bound": last.follows_source,
                "bytes": raised.output_bytes - plan.output_bytes,
            }
    return None


def _in_hydra_grammar(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_in_hydra_grammar(inner)}" for key, inner in value.items()) + "}"
    return f"[{','.join(map(str, value))}]" if isinstance(value, list) else str(value)
