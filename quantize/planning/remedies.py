"""The few rules that would take most from a checkpoint's KL for their bytes."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

from calibrators.registry import BEST
from quantize.config.recipe import Rule
from quantize.errors import QuantizeError
from quantize.jsonfile import Json
from quantize.planning.build import make_plan
from quantize.planning.limits import Limits
from quantize.planning.plan import Plan
from quantize.serving.schemes import export_row, row_of
from quantize.source.matrices import Matrix

_MOST, _MOST_TRIED = 3, 6
_MOST_LISTED = 5  # layers that a rule names one by one
_SPEND = 0.02  # of the checkpoint's bytes, for one rule, unless a single layer takes more
_LEAST_GAIN = 0.02  # of the KL
# What is left of a 4-bit matrix's loss in 8 bits: E4M3 has a tenth of NVFP4's squared error, and integers next to none.
_LEFT_IN_FP8 = 0.1
# Tracing takes a fit's corrections for errors, and misses that later matrices make up for earlier ones. So only
# this share of what it blames on a fitted matrix is really gained, on average (`python -m benchmarks.losses`).
_REAL_UNDER_A_FIT = 0.6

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
    """Pick the units of one kind that gain most for their bytes. Return the gain for each byte, and the units.

    They are a few layers or a run of layers, so that a short rule can name them.
    """
    costs = [sum(limits.nbytes(m, plan.choices[m.name]) for m in unit.matrices) for unit in units]  # twice the bits
    count = max(1, min(len(units), int(_SPEND * plan.output_bytes / max(costs))))
    in_order = sorted(units, key=lambda unit: unit.layer or 0)
    runs = [in_order[first : first + count] for first in range(len(units) - count + 1)]
    worst = sorted(units, key=lambda unit: -_blame_of([unit], blame))[: min(count, _MOST_LISTED)]
    taken = max([*runs, worst], key=lambda some: _blame_of(some, blame))
    gain = _blame_of(taken, blame)
    return (gain / (len(taken) * max(costs)), taken) if gain >= _LEAST_GAIN else None


def _blame_of(units: Sequence[Unit], blame: Mapping[str, float]) -> float:
    return math.fsum(blame.get(matrix.name, 0.0) for unit in units for matrix in unit.matrices)


def _selection(plan: Plan, units: list[Unit]) -> Json:
    """Return the shortest conditions that select these units and no other matrix."""
    (role, leaves), layers = units[0].kind, sorted({unit.layer for unit in units if unit.layer is not None})
    text = [matrix for matrix in plan.source.matrices.values() if matrix.part == "text"]
    of_role, named = {m.name for m in text if m.role == role}, {m.name for m in text if m.leaf in leaves}
    both: Json = {"roles": role, "names": list(leaves) if len(leaves) > 1 else leaves[0]}
    enough = [{"roles": role}] if of_role and of_role <= named else []
    enough += [{"names": both["names"]}] if not of_role or named <= of_role else []
    selection = min([*enough, both], key=lambda conditions: len(str(conditions)))
    if not layers:
        return selection
    first, last, kind = layers[0], layers[-1], named & of_role or named
    between = {m.layer for m in text if m.name in kind and m.layer is not None and first <= m.layer <= last}
    return selection | {"layers": f"{first}..{last}" if len(layers) == len(between) > 2 else layers}


def _remedy(plan: Plan, limits: Limits, units: list[Unit], blame: Mapping[str, float], tp: int | None) -> Json | None:
    """Return the first rule for these units that can be planned, and that leaves the engines' verdicts as they are."""
    name = f"up_{units[0].kind[1][0].removesuffix('_proj')}"
    if any(m.role != units[0].kind[0] and m.leaf == units[0].kind[1][0] for m in plan.source.matrices.values()):
        name += f"_{units[0].kind[0].partition('_')[0]}"
    while name in plan.recipe.rules:
        name += "_"
    choice, storages = plan.choices[units[0].matrices[0].name], []
    last = choice.chain.last
    if all(plan.choices[matrix.name].scheme.bits < 8 for unit in units for matrix in unit.matrices):
        # A matrix that makes up for earlier errors has to go on doing so, or more bits gain nothing.
        calibrator = BEST if choice.is_best else last.name if last.has_feedback else "mse"
        named = {} if plan.recipe.calibrator == (calibrator,) else {"calibrator": calibrator}
        storages += [storage | named for storage in export_row(plan.export).remedies]
    if not last.follows_source:
        storages.append({"scheme": "none"})
    selection = _selection(plan, units)
    for storage in storages:
        rule = selection | storage
        recipe = plan.recipe.model_copy(update={"rules": plan.recipe.rules | {name: Rule.model_validate(rule)}})
        try:
            raised = make_plan(recipe, plan.source, limits, tp)
        except QuantizeError:
            continue
        if all(raised.verdicts[engine].status == plan.verdicts[engine].status for engine in plan.serve):
            left = _LEFT_IN_FP8 if row_of(storage["scheme"]).is_fp8 else 0
            return {
                "override": f"recipe.rules.{name}={_in_hydra_grammar(rule)}",
                "gain": _blame_of(units, blame) * (1 - left) * (_REAL_UNDER_A_FIT if last.follows_source else 1),
                "is_upper_bound": False,
                "bytes": raised.output_bytes - plan.output_bytes,
            }
    return None


def _in_hydra_grammar(value: object) -> str:
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_in_hydra_grammar(inner)}" for key, inner in value.items()) + "}"
    return f"[{','.join(map(str, value))}]" if isinstance(value, list) else str(value)
