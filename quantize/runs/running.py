"""A run, from settings to a published checkpoint."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from quantize.config.settings import Settings
from quantize.engine.ranks import Communicator, join, unseen_ranks
from quantize.engine.record import Record
from quantize.errors import CheckError, QuantizeError, is_full_disk
from quantize.evaluation.stored_values import Values, read_values
from quantize.evaluation.verification import verify_checkpoint
from quantize.formats.base import Checkpoint
from quantize.formats.registry import open_checkpoint
from quantize.formats.staging import StagingWriter
from quantize.jsonfile import Json, file_sha256, read_json, write_json
from quantize.planning.plan import Plan
from quantize.progress import log, quiet
from quantize.records import manifest
from quantize.records import public as public_record
from quantize.records.coverage import coverage_warnings, kept_code_warnings, task_warnings
from quantize.records.left_out import left_out_files, left_out_notes
from quantize.runs.delivery import Clock, deliver, fit_of, help_to_score, is_made, revisit
from quantize.runs.preparing.custom import Custom
from quantize.runs.preparing.preparation import Inputs, Job, check_settings, gather, prepare
from quantize.runs.quantizing import Source, quantize, spend_budget
from quantize.runs.reuse import choose_folder
from quantize.runs.workspace import shared_results as sharing
from quantize.runs.workspace.batches import save_tokens
from quantize.runs.workspace.folder import CHECKPOINT, METRICS, RunFolder
from quantize.runs.workspace.machine import check_disk, peak_memory, pick_device, reset_peak_memory
from quantize.runs.workspace.reporting import VALIDATION
from quantize.runs.workspace.shared_results import Shared
from quantize.workers import ONE_PROCESS, Workers

_METRICS_VERSION = 1


@dataclass(frozen=True)
class Run:
    """A finished run. `manifest` is the full one, with its private parts, and `metrics` is metrics.json."""

    checkpoint: Path
    manifest: Json
    metrics: Json


class _Hashes(NamedTuple):
    source: dict[str, str]
    shards: dict[str, str]


def execute(settings: Settings, custom: Custom | None = None, *, in_sweep: bool = False) -> Run:
    """Under a launcher, every rank calls this. They calibrate, write, verify and score together."""
    ranks = join(pick_device(settings.device))
    if in_sweep:
        reset_peak_memory()
    with ranks.together(), quiet(not ranks.is_main):
        if ranks.size > 1 and (custom or settings.custom):
            raise QuantizeError("A custom model's own loops cannot be split among ranks. Run it as one process.")
        check_settings(settings)
        job = prepare(settings, custom)
        folder = choose_folder(job, in_sweep, ranks)
        sweep = Shared(folder.path.parent / sharing.FOLDER if in_sweep and not job.custom else None)
        with folder.claim(settings.overwrite) if ranks.is_main else nullcontext(), _full_disk_explained(folder):
            if not ranks.from_main(lambda: is_made(folder, settings.overwrite)):
                _make(job, folder, sweep, ranks)
            else:
                revisit(job, folder, ranks)
        checkpoint = folder.path / CHECKPOINT
        return ranks.from_main(
            lambda: Run(checkpoint, manifest.manifest_of(checkpoint), read_json(folder.path / METRICS))
        )


@contextmanager
def _full_disk_explained(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not is_full_disk(error):
            raise
        raise QuantizeError(
            f"The disk is full ({error}). Finished layers are kept in {folder.path}: make room, and run the same "
            "command again."
        ) from error


def _make(job: Job, folder: RunFolder, sweep: Shared, ranks: Communicator) -> None:
    clock, shared = Clock(), sweep if sweep.folder else Shared(folder.kept)
    log.info("Quantizing %s with %s into %s", job.plan.source.files.name, job.settings.recipe_name, folder.path)
    with clock("prepare"):
        inputs = gather(job, folder.scratch, ranks)
        for warning in (*job.plan.warnings, *inputs.warnings):
            log.info("Note: %s", warning)
        ranks.from_main(folder.start)
        if not folder.is_started:
            raise QuantizeError(f"{folder.path} is not the folder that rank 0 has there. Give an out that all share.")
        ranks.from_main(lambda: check_disk(job.needs, folder.path, folder.work))
        source = Source.open(job, folder, sweep, ranks)
    with clock("quantize"):
        job = spend_budget(job, inputs, folder, shared, ranks)
        staging, record = quantize(job, inputs, folder, sweep, ranks)
    with clock("write"):
        written = _write(job, source, staging, folder, ranks)
    with clock("verify"):
        values = read_values(_read_back(folder).weights, ranks)
    peaks = ranks.gather(peak_memory())
    evaluation = inputs.evaluation and replace(inputs.evaluation, shared=sweep, scratch=folder.scratch)
    if not ranks.is_main:
        return help_to_score(evaluation, ranks)
    with unseen_ranks():
        _finish(job, inputs, written, values, record, folder, clock, peaks)
    return deliver(job, evaluation, folder, clock, ranks)


def _write(job: Job, source: Source, staging: StagingWriter, folder: RunFolder, ranks: Communicator) -> _Hashes:
    """Each rank writes its own shards, unless the source has to be fetched again in order."""

    def write(workers: Workers) -> _Hashes:
        with source.read_in_order():
            read, tensors = source.hashes(), staging.tensors(job.plan)
            return _Hashes(
                read, job.export.write(job.plan, tensors, folder.stage / CHECKPOINT, job.settings.shard_size, workers)
            )

    return ranks.from_main(lambda: write(ONE_PROCESS)) if source.rolling else write(ranks)


def _finish(
    job: Job,
    inputs: Inputs,
    written: _Hashes,
    values: Values,
    record: Record,
    folder: RunFolder,
    clock: Clock,
    peaks: list[int],
) -> None:
    """`peaks` are each rank's memory so far."""
    settings, plan, export, staged = job.settings, job.plan, job.export, folder.stage / CHECKPOINT
    if inputs.samples:
        save_tokens(inputs.samples, folder.stage)
    with clock("extras"):
        names = public_record.public_task_names(inputs.calibration["tasks"] if inputs.calibration else ())
        renamed = replace(record, tasks=[names[task] for task in record.tasks])
        extras = export.write_extras(plan, renamed, _read_back(folder), settings.trust_remote_code)
    warnings, public_warnings = _warnings(plan, inputs, record, extras)
    with clock("verify"):
        checkpoint = _read_back(folder)
        files = checkpoint.weights.files
        hashes = {file: written.shards.get(file) or file_sha256(files.path(file)) for file in files.sizes}
        content = manifest.build_manifest(
            settings, plan, record, inputs.calibration, written.source, hashes, warnings, len(peaks)
        )
        public = public_record.public_manifest(content, public_warnings)
        manifest.write_manifests(staged, content, public)
        validation = verify_checkpoint(checkpoint, public, settings.trust_remote_code, values)
        notes = public_record.public_notes(validation.warnings, plan.source.files)
        notes += public_record.count_of_private(len(validation.warnings) - len(notes))
        write_json(staged / VALIDATION, validation.report | {"warnings": notes})
        _require(validation.errors, folder)
        warnings += validation.warnings
    metrics = {
        "format_version": _METRICS_VERSION,
        "source_bytes": plan.source_bytes,
        "output_bytes": validation.report["weight_bytes"],
        "bits_per_weight": 8 * validation.report["weight_bytes"] / plan.parameters,
        "seconds": clock.seconds,
        "peak_memory_bytes": max(peak_memory(), *peaks),
        "spilled_bytes": record.spilled_bytes,
        "serving": validation.report["serving"],
        "hardware": fit_of(checkpoint, settings),
        "warnings": warnings,
        "left_out_files": left_out_files(plan.source),
        "eval": None,
        "earlier_evals": [],
    }
    write_json(folder.stage / METRICS, metrics)


def _warnings(plan: Plan, inputs: Inputs, record: Record, extras: list[str]) -> tuple[list[str], list[str]]:
    """All of the run's warnings, and those for the checkpoint. None about the data or the source's folder is public."""
    of_model = [
        *plan.warnings,
        *record.warnings,
        *coverage_warnings(plan, record),
        *kept_code_warnings(record),
        *extras,
    ]
    of_inputs = [*inputs.warnings, *task_warnings(record), *left_out_notes(plan.source)]
    public = public_record.public_notes((note for note in of_model if note not in plan.source.notes), plan.source.files)
    warnings = [*of_model, *of_inputs]
    return warnings, public + public_record.count_of_private(len(warnings) - len(public))


def _read_back(folder: RunFolder) -> Checkpoint:
    checkpoint = open_checkpoint(folder.stage / CHECKPOINT)
    _require(checkpoint.problems, folder)
    return checkpoint


def _require(errors: tuple[str, ...], folder: RunFolder) -> None:
    if errors:
        folder.forget()  # the fault may lie in a finished layer
        staged = folder.stage / CHECKPOINT
        raise CheckError("\n".join([f"The checkpoint failed its checks and is withheld, in {staged}:", *errors]))
