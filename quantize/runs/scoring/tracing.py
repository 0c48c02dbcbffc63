"""Traces a checkpoint's KL to its fused groups, and finds the overrides that would lower it."""

from collections import defaultdict

from calibrators.registry import AWQ, SMOOTH
from quantize.config.recipe import Recipe
from quantize.config.settings import ExportSettings, ScoringSettings
from quantize.engine.compute import Compute
from quantize.engine.cost.footprint import tracing_bytes
from quantize.engine.model.meta_model import MetaModel
from quantize.errors import QuantizeError
from quantize.evaluation.attribution import LossEstimates, TracedText, attribute
from quantize.formats.export import Export
from quantize.formats.registry import get_export
from quantize.planning.build import make_plan
from quantize.planning.plan import Plan
from quantize.planning.remedies import remedies, units_of
from quantize.records.files import read_manifest
from quantize.records.metrics import GroupLoss, Losses, Remedy
from quantize.report import facts
from quantize.runs.workspace.machine import free_memory, pick_device
from quantize.source.weights import Weights


def trace_losses(source: Weights, quantized: Weights, text: TracedText, settings: ScoringSettings) -> Losses | None:
    """Return None for another tool's checkpoint, whose recipe is not known."""
    device = pick_device(settings.device)
    if (manifest := read_manifest(quantized.files)) is None:
        return None
    if source.is_rolling:
        raise QuantizeError("with keep_source=false it would fetch the source once more")
    export, tp = get_export(manifest.export, ExportSettings(**manifest.settings.export)), manifest.settings.tp
    plan = make_plan(Recipe(**facts.recipe(manifest)), source, export, tp)
    if (needed := tracing_bytes(plan, settings.eval)) > free_memory(device):
        raise QuantizeError(f"it needs {needed / 1e9:,.1f} GB of memory, which is not free")
    is_rescaled = any({AWQ, SMOOTH} & set(module.calibrator.split("+")) for module in manifest.modules.values())
    meta_model = MetaModel(quantized, Compute(device), settings.trust_remote_code)
    return _as_shares(attribute(meta_model, source, text, is_rescaled), plan, export, tp)


def _as_shares(estimates: LossEstimates, plan: Plan, export: Export, tp: int | None) -> Losses:
    total, groups = estimates.total or 1.0, []
    for unit in units_of(plan, export):
        parts = zip(*(estimates.matrices.get(matrix.name, (0.0, 0.0)) for matrix in unit.matrices), strict=True)
        weights, activations = (round(sum(part) / total, 6) for part in parts)
        kind = f"{unit.kind[0].replace('_', ' ')}: {', '.join(unit.kind[1])}"
        groups.append(GroupLoss(kind=kind, layer=unit.layer, weights=weights, activations=activations))
    cache: dict[int | None, float] = defaultdict(float)
    for block, loss in estimates.cache.items():
        cache[plan.source.attention_blocks[block][0].layer] += loss / total
    for layer, share in cache.items():
        groups.append(GroupLoss(kind="KV cache", layer=layer, weights=0.0, activations=round(share, 6)))
    shares = {name: sum(parts) / total for name, parts in estimates.matrices.items()}
    overrides = [Remedy(**remedy) for remedy in remedies(plan, export, shares, tp)]
    return Losses(tokens=estimates.tokens, estimated_kl=estimates.total, groups=groups, remedies=overrides)
