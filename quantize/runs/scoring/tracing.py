"""Where a checkpoint's KL comes from and what would lower it, as metrics.json has it under "losses"."""

from collections import defaultdict

from calibrators.registry import AWQ, SMOOTH
from quantize.config.recipe import Recipe
from quantize.config.settings import ExportSettings
from quantize.evaluation.attribution import Losses
from quantize.formats.export import Export
from quantize.formats.registry import get_export
from quantize.jsonfile import Json
from quantize.planning.build import make_plan
from quantize.planning.plan import Plan
from quantize.planning.remedies import remedies, units_of
from quantize.report import facts
from quantize.source.weights import Weights


def is_rescaled(manifest: Json) -> bool:
    return any({AWQ, SMOOTH} & set(module["calibrator"].split("+")) for module in manifest["modules"].values())


def plan_of(source: Weights, manifest: Json) -> tuple[Plan, Export]:
    export = get_export(manifest["export"], ExportSettings(**manifest["settings"]["export"]))
    return make_plan(Recipe(**facts.recipe(manifest)), source, export, manifest["settings"].get("tp")), export


def describe(losses: Losses, plan: Plan, export: Export, tp: int | None) -> Json:
    """Shares are of the estimates' sum."""
    total, groups = losses.total or 1.0, []
    for unit in units_of(plan, export):
        parts = zip(*(losses.matrices.get(matrix.name, (0.0, 0.0)) for matrix in unit.matrices), strict=True)
        weights, activations = (round(sum(part) / total, 6) for part in parts)
        kind = f"{unit.kind[0].replace('_', ' ')}: {', '.join(unit.kind[1])}"
        groups.append({"kind": kind, "layer": unit.layer, "weights": weights, "activations": activations})
    cache: dict[int | None, float] = defaultdict(float)
    for block, loss in losses.cache.items():
        cache[plan.source.attention_blocks[block][0].layer] += loss / total
    groups += [
        {"kind": "KV cache", "layer": layer, "weights": 0.0, "activations": round(share, 6)}
        for layer, share in cache.items()
    ]
    shares = {name: sum(parts) / total for name, parts in losses.matrices.items()}
    return {
        "tokens": losses.tokens,
        "estimated_kl": losses.total,
        "groups": groups,
        "remedies": remedies(plan, export, shares, tp),
    }
