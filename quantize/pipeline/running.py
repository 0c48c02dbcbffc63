"""A run, from settings to a published checkpoint."""

import re
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from quantize import data
from quantize.check.verification import verify_checkpoint
from quantize.config.settings import Settings
from quantize.engine.architecture import UnknownArchitectureError
from quantize.engine.calibration import check_reach, quantize_weights
from quantize.engine.skeleton import Skeleton
from quantize.errors import CheckError, QuantizeError
from quantize.export.base import Checkpoint, Export
from quantize.export.registry import get_export, open_checkpoint
from quantize.export.spool import Spool
from quantize.jsonfile import Json, digest, file_sha256, read_json, write_json
from quantize.pipeline import manifest
from quantize.pipeline.coverage import coverage_warnings
from quantize.pipeline.evaluation import VALIDATION, Evaluation, enforce_max_kl, evaluate, prepare_evaluation
from quantize.pipeline.folder import CHECKPOINT, METRICS, RunFolder
from quantize.pipeline.inputs import check_fit, context_length, save_tokens
from quantize.pipeline.resources import check_disk, peak_memory, pick_device
from quantize.planning.build import make_plan
from quantize.planning.plan import Plan
from quantize.progress import log
from quantize.source.scan import check_source
from quantize.source.weights import open_source

_CALIBRATION_SIZES = {"cpu": (32, 256), "cuda": (512, 2048)}
_METRICS_VERSION = 1


@dataclass(frozen=True)
class Run:
    """A finished run. `manifest` and `metrics` are the contents of its JSON files."""

    checkpoint: Path
    manifest: Json
    metrics: Json


@dataclass(frozen=True)
class _Inputs:
    skeleton: Skeleton | None
    samples: data.Samples | None
    evaluation: Evaluation | None


class _Clock:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.seconds[stage] = round(time.monotonic() - started, 2)


def prepare(settings: Settings) -> tuple[Plan, Export]:
    export = get_export(settings.export_name, settings.export)
    return make_plan(settings.recipe, open_source(settings.source_name, settings.revision), export), export


def execute(settings: Settings, *, in_sweep: bool = False) -> Run:
    """In a sweep, `out` is the parent of the run's folder."""
    if settings.eval.max_kl and not settings.eval.enabled:
        raise QuantizeError("eval.max_kl needs scores, which eval=none skips. Use eval=quick.")
    data.check(settings.data)
    plan, export = prepare(settings)
    settings = _resolved(settings, plan)
    folder = _folder(settings, plan, in_sweep)
    with folder.claim(settings.overwrite):
        if folder.is_finished and not settings.overwrite:
            _revisit(settings, folder)
        else:
            _make(settings, plan, export, folder)
    checkpoint = folder.path / CHECKPOINT
    return Run(checkpoint, read_json(checkpoint / manifest.FILE), read_json(folder.path / METRICS))


def _resolved(settings: Settings, plan: Plan) -> Settings:
    """With the defaults that depend on the machine and the model filled in."""
    device = pick_device(settings.device)
    samples, seq_len = _CALIBRATION_SIZES[device.type]
    size = {
        "samples": settings.calib.samples or samples,
        "seq_len": settings.calib.seq_len or min(seq_len, context_length(plan.source) or seq_len),
    }
    return settings.model_copy(update={"device": str(device), "calib": settings.calib.model_copy(update=size)})


def _folder(settings: Settings, plan: Plan, in_sweep: bool) -> RunFolder:
    files = plan.source.files
    deciding = [
        files.identity(),
        settings.recipe.model_dump(mode="json", exclude={"description", "demo_model", "export"}, exclude_defaults=True),
        settings.export.model_dump(exclude={"name"}, exclude_defaults=True),
        [plan.export, settings.shard_size],
    ]
    if plan.needs_data:
        calib = settings.calib.model_dump(exclude_defaults=True)
        deciding.append([data.fingerprint(settings.data), calib, settings.seed, settings.device.partition(":")[0]])
    key = digest(deciding)
    name = re.sub(r"[^\w.-]+", "_", f"{Path(files.name).name}-{settings.recipe_name}-{key[:8]}")
    out = Path(settings.out or "outputs").expanduser()
    path = out / name if in_sweep or not settings.out else out
    ours, source = path.resolve(), Path(files.name)
    if source.is_absolute() and (ours.is_relative_to(source) or source.is_relative_to(ours)):
        raise QuantizeError(f"The run's folder {path} and the source {source} overlap. Choose an out elsewhere.")
    return RunFolder(path, key)


def _revisit(settings: Settings, folder: RunFolder) -> None:
    log.info("%s already holds this run. overwrite=true would redo it.", folder.path)
    absent = [
        file
        for file in read_json(folder.path / CHECKPOINT / manifest.FILE)["files"]
        if not (folder.path / CHECKPOINT / file).exists()
    ]
    if absent:
        raise CheckError(f"{folder.path / CHECKPOINT} has lost {absent[0]}. Set overwrite=true to make it again.")
    result = read_json(folder.path / METRICS)["eval"]
    wanted = settings.eval.model_dump(mode="json", exclude={"max_kl"})
    if settings.eval.enabled and (not result or result["settings"] != wanted):
        result = evaluate(str(folder.path), settings)
    enforce_max_kl(settings.eval, result)


def _make(settings: Settings, plan: Plan, export: Export, folder: RunFolder) -> None:
    clock, staged = _Clock(), folder.stage / CHECKPOINT
    log.info("Quantizing %s with %s into %s", plan.source.files.name, settings.recipe_name, folder.path)
    with clock("prepare"):
        folder.start()
        check_disk(plan, folder.path)
        inputs = _gather(settings, plan)
        warnings = [*plan.warnings, *(inputs.samples.warnings if inputs.samples else ())]
        for warning in warnings:
            log.info("Note: %s", warning)
        source_hashes = check_source(plan.source)
    with clock("quantize"):
        spool = Spool(export, folder.work / "spool")
        batches = inputs.samples.batches if inputs.samples else ()
        record = quantize_weights(plan, spool, torch.device(settings.device), inputs.skeleton, batches)
        warnings += [*record.warnings, *coverage_warnings(plan, record)]
    with clock("write"):
        hashes = export.write(plan, spool.tensors(plan), staged, settings.shard_size)
        shutil.rmtree(folder.work / "spool")
        checkpoint = _read_back(staged)
        files = checkpoint.weights.files
        hashes = {file: hashes.get(file) or file_sha256(files.path(file)) for file in files.sizes}
        if inputs.samples:
            save_tokens(inputs.samples, folder.stage)
    with clock("extras"):
        warnings += export.write_extras(plan, record, checkpoint, settings.trust_remote_code)
    with clock("verify"):
        content = manifest.build_manifest(settings, plan, record, inputs.samples, source_hashes, hashes, warnings)
        write_json(staged / manifest.FILE, content)
        validation = verify_checkpoint(checkpoint, content, settings.trust_remote_code)
        write_json(staged / VALIDATION, validation.report)
        _require(validation.errors, staged)
        warnings += validation.warnings
    result = None
    with clock("eval"):
        try:
            if inputs.evaluation:
                result, generation = inputs.evaluation.run(checkpoint.weights)
                write_json(staged / VALIDATION, validation.report | generation)
        except Exception as error:  # scores never withhold a checkpoint
            log.debug("Scoring failed", exc_info=True)
            warnings.append(f"Scoring failed ({type(error).__name__}: {error}). `quantize eval` can do it later.")
    metrics = {
        "format_version": _METRICS_VERSION,
        "source_bytes": sum(plan.source.files.sizes[shard] for shard in plan.source.shards),
        "output_bytes": validation.report["weight_bytes"],
        "bits_per_weight": 8 * validation.report["weight_bytes"] / plan.parameters,
        "seconds": clock.seconds,
        "peak_memory_bytes": peak_memory(),
        "serving": validation.report["serving"],
        "warnings": warnings,
        "eval": result,
    }
    write_json(folder.stage / METRICS, metrics)
    enforce_max_kl(settings.eval, result, f"The checkpoint is withheld, in {staged}.")
    folder.publish()


def _gather(settings: Settings, plan: Plan) -> _Inputs:
    """The model and the text. Whatever is wrong with them is found here, before any weight is read."""
    source = plan.source
    try:
        skeleton = Skeleton(source, torch.device(settings.device), settings.trust_remote_code)
    except UnknownArchitectureError as error:
        if plan.needs_data or settings.eval.enabled:
            raise QuantizeError(f"{error}\nA recipe that needs no data still works with eval=none.") from error
        return _Inputs(None, None, None)
    if not plan.needs_data and not settings.eval.enabled:
        return _Inputs(None, None, None)
    encoder = data.Encoder(source.files.folder(), trust_remote_code=settings.trust_remote_code)
    samples = None
    if plan.needs_data:
        samples = data.calibration(settings.data, settings.calib, encoder, seed=settings.seed)
        check_fit(source, samples, "calib.seq_len")
        check_reach(plan, skeleton, samples.batches)
        log.info("Calibration: %s samples of up to %s tokens", samples.record["samples"], settings.calib.seq_len)
    evaluation = prepare_evaluation(settings, source, encoder, samples) if settings.eval.enabled else None
    return _Inputs(skeleton if samples else None, samples, evaluation)


def _read_back(staged: Path) -> Checkpoint:
    checkpoint = open_checkpoint(staged)
    _require(checkpoint.problems, staged)
    return checkpoint


def _require(errors: tuple[str, ...], staged: Path) -> None:
    if errors:
        raise CheckError("\n".join([f"The checkpoint failed its checks and is withheld, in {staged}:", *errors]))
