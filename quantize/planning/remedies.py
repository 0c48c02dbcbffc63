"""The few rules that would take most from a checkpoint's KL for their bytes."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from quantize.config.recipe import Rule
from quantize.errors import QuantizeError
from quantize.jsonfile import Json
from quantize.planning.build import make_plan
from quantize.planning.limits import Limits
from quantize.planning.plan import Plan
from quantize.source.matrices import Matrix

_MOST, _MOST_TRIED = 3, 6
_SPEND = 0.02  # of the checkpoint's bytes, for one rule, unless a single layer takes more
_LEAST_GAIN = 0.02  # of the KL
_UNQUANTIZED: Json = {"scheme": "none"}
_ROOMIER: Mapping[str, list[Json]] = {
    "modelopt": [{"scheme": "fp8"}, {"scheme": "mxfp8"}],
    "compressed_tensors": [{"scheme": "fp8_dynamic"}],
    "gguf": [{"scheme": "q8_0"}],
    "mlx": [{"scheme": "int", "bits": 8, "group_size": 64}],
}
# What is left of a 4-bit matrix's loss in 8 bits: E4M3 has a tenth of NVFP4's squared error, and integers next to none.
_LEFT = {"fp8": 0.1, "mxfp8": 0.1, "fp8_dynamic": 0.1}

Kind = tuple[str, tuple[str, ...]]  # a role, and the last parts of the names


@dataclass(frozen=True)
class Unit:
    """Matrices of one layer that must share a scheme."""

    kind: Kind
    layer: int | None
    matrices: Sequence[Matrix]


def units_of(plan: Plan, limits: Limits) -> list[Unit]:
    found = defaultdict(list)
    for matrix in (plan.source.matrices[name] for name in plan.choices):
        if matrix.part == "text":
            found[limits.unit_of(plan.source, matrix) or matrix.name].append(matrix)
    return [
        Unit((own[0].role or "other", tuple(dict.fromkeys(m.leaf for m in own))), own[0].layer, own)
        for own in found.values()
    ]


def remedies(plan: Plan, limits: Limits, shares: Mapping[str, float], tp: int | None = None) -> list[Json]:
    """`shares` of the KL are by matrix. Each rule has been planned, so the export and the engines take it."""
    kinds = defaultdict(list)
    for unit in units_of(plan, limits):
        if all(re.fullmatch(r"[A-Za-z_]\w*", leaf, re.ASCII) for leaf in unit.kind[1]):
            kinds[unit.kind].append(unit)
    drafts = sorted(
        filter(None, (_draft(plan, limits, own, shares) for own in kinds.values())), key=lambda one: -one[0]
    )
    found: list[Json] = []
    for _, units in drafts[:_MOST_TRIED]:
        found += filter(None, [next(_planned(plan, limits, units, shares, tp), None)] if len(found) < _MOST else ())
    return sorted(found, key=lambda one: -one["gain"] / max(one["bytes"], 1))


def _draft(
    plan: Plan, limits: Limits, units: list[Unit], shares: Mapping[str, float]
) -> tuple[float, list[Unit]] | None:
    """The layers of one kind that gain most for their bytes, and that gain a byte."""

    def cost(unit: Unit) -> float:
        return sum(limits.nbytes(matrix, plan.choices[matrix.name]) for matrix in unit.matrices)  # twice the bits

    taken: list[Unit] = []
    for unit in sorted(units, key=lambda unit: -_share([unit], shares) / cost(unit)):
        if taken and sum(map(cost, [*taken, unit])) > _SPEND * plan.output_bytes:
            break
        taken.append(unit)
    gain = _share(taken, shares)
    return (gain / sum(map(cost, taken)), taken) if gain >= _LEAST_GAIN else None


def _share(units: Sequence[Unit], shares: Mapping[str, float]) -> float:
    return math.fsum(shares.get(matrix.name, 0.0) for unit in units for matrix in unit.matrices)


def _planned(
    plan: Plan, limits: Limits, units: list[Unit], shares: Mapping[str, float], tp: int | None
) -> Iterator[Json]:
    (role, leaves), layers = units[0].kind, sorted(unit.layer for unit in units if unit.layer is not None)
    selection = {"roles": [role] * (role != "other"), "names": list(leaves), "layers": layers}
    name = f"raise_{role}_{leaves[0]}"
    while name in plan.recipe.rules:
        name += "_"
    is_narrow = all(plan.choices[matrix.name].scheme.bits < 8 for unit in units for matrix in unit.matrices)
    last = plan.choices[units[0].matrices[0].name].chain.last
    # A matrix that makes up for earlier errors has to go on doing so: without that, more bits gained nothing.
    calibrator = last.name if last.has_feedback else "mse"
    roomier = [one | {"calibrator": calibrator} for one in _ROOMIER.get(plan.export, ()) if is_narrow]
    for storage in (*roomier, *[_UNQUANTIZED] * (not last.follows_source)):
        rule = {key: value for key, value in selection.items() if value} | storage
        recipe = plan.recipe.model_copy(update={"rules": plan.recipe.rules | {name: Rule.model_validate(rule)}})
        try:
            raised = make_plan(recipe, plan.source, limits, tp)
        except QuantizeError:
            continue
        if all(
            raised.verdicts[engine].status == one.status
            for engine, one in plan.verdicts.items()
            if engine in plan.serve
        ):
            yield {
                "override": f"recipe.rules.{name}={_spelt(rule)}",
                "gain": _share(units, shares) * (1 - _LEFT.get(storage["scheme"], 0)),
                # Such matrices make up for each other, and the tracing counts a correction as an error.
                "is_upper_bound": last.follows_source,
                "bytes": raised.output_bytes - plan.output_bytes,
            }


def _spelt(value: object) -> str:
    """In Hydra's grammar."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_spelt(one)}" for key, one in value.items()) + "}"
    return f"[{','.join(map(str, value))}]" if isinstance(value, list) else str(value)
