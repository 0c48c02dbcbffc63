"""A run, from settings to a published checkpoint."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from quantize import data
from quantize.check.verification import Validation, verify_checkpoint
from quantize.config.settings import Settings
from quantize.engine.calibration import quantize_weights
from quantize.errors import CheckError, QuantizeError
from quantize.export.base import Checkpoint
from quantize.export.registry import open_checkpoint
from quantize.export.spool import Spool
from quantize.jsonfile import Json, file_sha256, read_json, write_json
from quantize.pipeline import manifest
from quantize.pipeline.coverage import coverage_warnings
from quantize.pipeline.custom import Custom
from quantize.pipeline.evaluation import VALIDATION, Evaluation, enforce_max_kl, evaluate
from quantize.pipeline.folder import CHECKPOINT, METRICS, RunFolder
from quantize.pipeline.inputs import save_tokens
from quantize.pipeline.preparation import Job, gather, prepare, run_folder
from quantize.pipeline.reporting import write_reports
from quantize.pipeline.resources import check_disk, peak_memory
from quantize.progress import log
from quantize.source.scan import check_source

_METRICS_VERSION = 1


@dataclass(frozen=True)
class Run:
    """A finished run. `manifest` and `metrics` are the contents of its JSON files."""

    checkpoint: Path
    manifest: Json
    metrics: Json


class _Clock:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.seconds[stage] = round(time.monotonic() - started, 2)


def execute(settings: Settings, custom: Custom | None = None, *, in_sweep: bool = False) -> Run:
    if settings.eval.max_kl and not settings.eval.enabled:
        raise QuantizeError("eval.max_kl needs scores, which eval=none skips. Use eval=quick.")
    data.check(settings.data)
    job = prepare(settings, custom)
    folder = run_folder(job, in_sweep)
    with folder.claim(settings.overwrite):
        if folder.is_finished and not settings.overwrite:
            _revisit(job.settings, folder)
        else:
            _make(job, folder)
    checkpoint = folder.path / CHECKPOINT
    return Run(checkpoint, read_json(checkpoint / manifest.FILE), read_json(folder.path / METRICS))


def _revisit(settings: Settings, folder: RunFolder) -> None:
    log.info("%s already holds this run. overwrite=true would redo it.", folder.path)
    checkpoint = folder.path / CHECKPOINT
    for file, sha in read_json(checkpoint / manifest.FILE)["files"].items():
        if not (checkpoint / file).is_file() or file_sha256(checkpoint / file) != sha:
            raise CheckError(f"{checkpoint / file} is missing or has changed. Set overwrite=true to make it again.")
    result = read_json(folder.path / METRICS)["eval"]
    wanted = settings.eval.model_dump(mode="json", exclude={"max_kl"})
    # A file to score on may have changed under the same name.
    if settings.eval.enabled and (not result or result["settings"] != wanted or settings.eval.data):
        result = evaluate(str(folder.path), settings)
    enforce_max_kl(settings.eval, result)


def _make(job: Job, folder: RunFolder) -> None:
    settings, plan, export = job.settings, job.plan, job.export
    clock, staged = _Clock(), folder.stage / CHECKPOINT
    log.info("Quantizing %s with %s into %s", plan.source.files.name, settings.recipe_name, folder.path)
    with clock("prepare"):
        inputs = gather(job)
        warnings = [*plan.warnings, *inputs.warnings]
        for warning in warnings:
            log.info("Note: %s", warning)
        folder.start()
        check_disk(plan, folder.path)
        source_hashes = {} if job.custom else check_source(plan.source)
    with clock("quantize"):
        spool = Spool(export, folder.work / "spool")
        record = quantize_weights(plan, spool, torch.device(settings.device), inputs.feed)
        warnings += [*record.warnings, *coverage_warnings(plan, record)]
    with clock("write"):
        hashes = export.write(plan, spool.tensors(plan), staged, settings.shard_size)
        shutil.rmtree(folder.work / "spool")
        if inputs.samples:
            save_tokens(inputs.samples, folder.stage)
    with clock("extras"):
        warnings += export.write_extras(plan, record, _read_back(staged), settings.trust_remote_code)
    with clock("verify"):
        checkpoint = _read_back(staged)
        files = checkpoint.weights.files
        hashes = {file: hashes.get(file) or file_sha256(files.path(file)) for file in files.sizes}
        content = manifest.build_manifest(settings, plan, record, inputs.calibration, source_hashes, hashes, warnings)
        write_json(staged / manifest.FILE, content)
        validation = verify_checkpoint(checkpoint, content, settings.trust_remote_code)
        write_json(staged / VALIDATION, validation.report)
        _require(validation.errors, staged)
        warnings += validation.warnings
    with clock("eval"):
        result = _score(inputs.evaluation, checkpoint, validation, warnings) if inputs.evaluation else None
    metrics = {
        "format_version": _METRICS_VERSION,
        "source_bytes": plan.source_bytes,
        "output_bytes": validation.report["weight_bytes"],
        "bits_per_weight": 8 * validation.report["weight_bytes"] / plan.parameters,
        "seconds": clock.seconds,
        "peak_memory_bytes": peak_memory(),
        "serving": validation.report["serving"],
        "warnings": warnings,
        "eval": result,
    }
    write_json(folder.stage / METRICS, metrics)
    write_reports(folder.stage, plan.source.files)
    enforce_max_kl(settings.eval, result, f"The checkpoint is withheld, in {staged}.")
    folder.publish()


def _score(evaluation: Evaluation, checkpoint: Checkpoint, validation: Validation, warnings: list[str]) -> Json | None:
    try:
        result, generation = evaluation.run(checkpoint.weights)
    except Exception as error:  # scores never withhold a checkpoint
        warnings.append(f"Scoring failed ({type(error).__name__}: {error}). `quantize eval` can do it later.")
        return None
    write_json(checkpoint.weights.files.path(VALIDATION), validation.report | generation)
    return result


def _read_back(staged: Path) -> Checkpoint:
    checkpoint = open_checkpoint(staged)
    _require(checkpoint.problems, staged)
    return checkpoint


def _require(errors: tuple[str, ...], staged: Path) -> None:
    if errors:
        raise CheckError("\n".join([f"The checkpoint failed its checks and is withheld, in {staged}:", *errors]))
