"""Reproduces someone else's file or checkpoint: infers a recipe, runs it, and compares."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from quantize.config.compose import settings_over
from quantize.config.recipe import UNCORRECTED
from quantize.errors import QuantizeError
from quantize.formats.description import Description
from quantize.formats.sources import open_source
from quantize.inspection import differences
from quantize.inspection.assignment import Assignment, assign, planned, refuse_unsupported
from quantize.inspection.contents import contents
from quantize.inspection.inference import infer_recipe
from quantize.inspection.reading import describe, find
from quantize.jsonfile import Json
from quantize.planning.plan import Plan
from quantize.reproduction.workspace import Workspace
from quantize.runs.preparing.custom import Custom, instantiate
from quantize.runs.preparing.preparation import prepare
from quantize.runs.running import execute
from quantize.source.module import open_module
from quantize.source.weights import Weights

# Their checkpoint is what it is, whether or not an engine serves it or its scales stay above our floor.
_AS_THEY_ARE = {"serve": [], "scale_floor": False} | UNCORRECTED


def reproduce(theirs: Description, overrides: Sequence[str], dry_run: bool) -> Json:
    refuse_unsupported(theirs)
    if not theirs.export or not (theirs.modules or theirs.default):
        raise QuantizeError(
            f"{theirs.origin} quantizes nothing. Give the quantized one first, and its source as model=."
        )
    source, custom, trust_remote_code = _source(theirs, overrides)
    wanted = assign(theirs, source, trust_remote_code)
    if not wanted:
        raise QuantizeError(f"{theirs.origin} excludes all of {source.files.name}. Give the model it was made from.")
    about = {"description": f"Inferred from {Path(theirs.origin).name}"}
    base = {
        "recipe": about | infer_recipe(theirs, wanted, source) | _AS_THEY_ARE | theirs.recipe,
        "recipe_name": "reproduced",
        "export": theirs.export_options,
        "eval": {"enabled": False},
    }
    job = prepare(settings_over(base, overrides, theirs.origin), custom)
    workspace, plan, ours = Workspace(theirs.origin, job), job.plan, planned(job.plan)
    match = {
        "assignment": differences.assignments((name, wanted.get(name), ours.get(name)) for name in source.matrices),
        "kv_cache": differences.kv_caches(theirs.kv_cache, plan.recipe.kv_cache),
        "shapes": differences.shapes(theirs.shapes, {name: matrix.shape for name, matrix in source.matrices.items()}),
        "tensors": None,
    }
    values: Json = {"checkpoint": None, "ranges": None, "contents": None}
    if not dry_run:
        checkpoint = str(execute(workspace.settings, custom).checkpoint)
        made = describe(find(checkpoint))
        match["tensors"] = differences.tensors(theirs, made)
        values = {
            "checkpoint": checkpoint,
            "ranges": differences.calibrated_ranges(theirs.ranges, made.ranges),
            "contents": contents(theirs, made) if theirs.stored else None,
        }
    ok = not any(section and section["differences"] for section in match.values())
    notes = {"suspects": list(theirs.suspects), "unknown": list(_unknown(theirs, wanted, plan))}
    return workspace.finish({"kind": theirs.kind, "model": source.files.name, "ok": ok} | match | values | notes)


def _source(theirs: Description, overrides: Sequence[str]) -> tuple[Weights, Custom | None, bool]:
    """Open the source, under a recipe that stands in for the rules that are yet to be inferred from it."""
    others = [word for word in overrides if not word.lstrip("+").startswith("recipe.")]
    settings = settings_over({"recipe": {"rules": {"none": {"scheme": "none"}}}}, others, theirs.origin)
    if settings.custom:
        custom = instantiate(settings.custom)
        return open_module(custom.module), custom, settings.trust_remote_code
    if not settings.model:
        raise QuantizeError(f"{theirs.origin} does not say what it was made from. Add model=ID_OR_DIR.")
    return open_source(settings.model, settings.revision, settings.base_model), None, settings.trust_remote_code


def _unknown(theirs: Description, wanted: Assignment, plan: Plan) -> Iterator[str]:
    """Yield what cannot be recovered from their files."""
    if plan.needs_data:
        yield "Their calibration data. Whatever is measured on data differs, unless data= and calib give the same."
    if not all(storage.calibrator for storage in wanted.values()):
        used = "+".join(plan.recipe.calibrator)
        yield f"How their scales were chosen. The recipe has {used}; recipe.calibrator= tries another."
    if theirs.kv_cache is None:
        yield "Whether their KV cache is cast to FP8. recipe.kv_cache=fp8_cast does that."
    if theirs.default and any(matrix.role == "router" for matrix in plan.source.matrices.values()):
        yield "Whether routers are among its linear layers. They are left as they are."
    listed = theirs.counts.get("experts in a layer", 0)
    experts = max((m.expert.index + 1 for m in plan.source.matrices.values() if m.expert), default=0)
    if 0 < listed < experts:
        yield f"The dump lists {listed:,} of each layer's {experts:,} experts. Where those agree, the rest follow them."
    yield from theirs.untold
    if not theirs.stored:
        yield "Their weights, which the file does not hold. Give their checkpoint's folder to compare bytes."
