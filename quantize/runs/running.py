"""Drives a run, from its settings to a published checkpoint."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from calibrators.products import products_of
from quantize.config.settings import Settings
from quantize.engine.ranks import Communicator, join, unseen_ranks
from quantize.engine.record import Record
from quantize.errors import CheckError, QuantizeError, is_full_disk
from quantize.evaluation.stock_loading import in_transformers
from quantize.evaluation.verification import Values, read_values, verify_checkpoint
from quantize.formats.base import Checkpoint
from quantize.formats.registry import open_checkpoint
from quantize.formats.staging import StagingWriter
from quantize.jsonfile import Json, file_sha256, write_json
from quantize.progress import log, quiet
from quantize.records import public
from quantize.records.building import build_manifest
from quantize.records.files import CHECKPOINT, VALIDATION, Records, read_records, write_manifests, write_metrics
from quantize.records.metrics import Metrics
from quantize.records.notes import left_out_files, run_warnings
from quantize.records.section import FORMAT_VERSION
from quantize.report import notebook, rows
from quantize.runs.delivery import Clock, deliver, hardware_fit, help_to_score
from quantize.runs.passing import Passed, Ready, quantize
from quantize.runs.preparing.custom import Custom
from quantize.runs.preparing.fallback import gather_with_fallback
from quantize.runs.preparing.inputs import Inputs
from quantize.runs.preparing.preparation import Job, check_settings, prepare
from quantize.runs.quantizing import CheckedSource, choose_feed, keep_imatrix, keep_statistics, pin_inputs, spend_budget
from quantize.runs.reuse import choose_folder, is_made, revisit
from quantize.runs.tuning import tune
from quantize.runs.workspace.batches import save_tokens
from quantize.runs.workspace.folder import RunFolder
from quantize.runs.workspace.machine import check_disk, peak_gpu_memory, peak_memory, pick_device, reset_peak_memory
from quantize.runs.workspace.shared_results import FOLDER, Shared
from quantize.workers import ONE_PROCESS, Workers


@dataclass(frozen=True, repr=False)
class Run:
    """A finished run. `manifest` is the full one, with its private parts, and `metrics` is metrics.json."""

    checkpoint: Path
    records: Records

    @cached_property
    def manifest(self) -> Json:
        return self.records.manifest.as_json()

    @cached_property
    def metrics(self) -> Json:
        return self.records.metrics.as_json()

    @property
    def scores(self) -> list[Json]:
        """A row for each task that was scored."""
        return rows.of_scores(self.records.metrics)

    def __repr__(self) -> str:
        return notebook.in_a_line(self.checkpoint, self.records)

    def _repr_mimebundle_(self, **options: object) -> dict[str, str]:
        return notebook.in_a_cell(self.checkpoint, self.records)

    def require_within_limit(self) -> None:
        if scoring := self.records.metrics.eval:
            scoring.require_within_limit(self.checkpoint)


class _Written(NamedTuple):
    """What the ranks have made and measured together."""

    record: Record
    source_hashes: dict[str, str]
    shard_hashes: dict[str, str]
    values: Values
    memory_peaks: list[int]  # by rank
    gpu_peak: int  # of any rank
    warnings: list[str]


@products_of()
def execute(settings: Settings, custom: Custom | None = None, *, in_sweep: bool = False) -> Run:
    """Make the run, or reuse it. Under a launcher every rank calls this, and they work together."""
    ranks = join(pick_device(settings.device))
    if in_sweep:
        reset_peak_memory()
    with ranks.together(), quiet(not ranks.is_main):
        if ranks.size > 1 and (custom or settings.custom):
            raise QuantizeError("A custom model's own loops cannot be split among ranks. Run it as one process.")
        check_settings(settings)
        job = prepare(settings, custom)
        folder = choose_folder(job, in_sweep, ranks)
        sweep = Shared(folder.path.parent / FOLDER if in_sweep and not job.custom else None)
        with claimed(folder, settings.overwrite, ranks), ExitStack() as cleanup:
            if ranks.from_main(lambda: is_made(folder, settings.overwrite)):
                revisit(job, folder, sweep, ranks)
            else:
                ready = begin(job, folder, sweep, ranks)
                (passed,) = quantize([ready], ranks, cleanup)
                if isinstance(passed, Exception):
                    raise passed
                finish(ready, passed, ranks)
        return finished_run(folder, ranks)


def finished_run(folder: RunFolder, ranks: Communicator) -> Run:
    return Run(folder.path / CHECKPOINT, ranks.from_main(lambda: read_records(folder.path)))


@contextmanager
def claimed(folder: RunFolder, overwrite: bool, ranks: Communicator) -> Iterator[None]:
    with folder.claim(overwrite) if ranks.is_main else nullcontext(), _full_disk_explained(folder):
        yield


@contextmanager
def _full_disk_explained(folder: RunFolder) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not is_full_disk(error):
            raise
        raise QuantizeError(
            f"The disk is full ({error}). Saved layers are kept in {folder.path}: make room, and run the same "
            "command again."
        ) from error


def begin(job: Job, folder: RunFolder, sweep: Shared, ranks: Communicator) -> Ready:
    """Do all that comes before the pass over the layers."""
    clock = Clock(job.settings.eval.enabled and not job.custom, bool(job.plan.recipe.tune))
    log.info("Quantizing %s with %s into %s", job.plan.source.files.name, job.settings.recipe_name, folder.path)
    with clock("prepare"):
        if began := ranks.from_main(lambda: folder.data_of_saved_layers):  # perhaps in a sweep of other runs
            job = job.with_probe(began.get("probe"))
        job, inputs = gather_with_fallback(job, folder, ranks)
        for warning in (*job.plan.warnings, *inputs.warnings):
            log.info("Note: %s", warning)
        ranks.from_main(folder.start)
        if not folder.is_started:
            raise QuantizeError(f"{folder.path} is not the folder that rank 0 has there. Give an out that all share.")
        ranks.from_main(lambda: check_disk(job.footprint, folder.path, folder.work))
        source = CheckedSource.open(job, folder, sweep, ranks)
    scorer = inputs.scorer and replace(inputs.scorer, shared=sweep, scratch=folder.scratch)
    with clock("quantize"):
        job = spend_budget(job, inputs, folder, _shared(folder, sweep), ranks)
        pin_inputs(job, inputs, folder, ranks)
        feed = choose_feed(job, inputs, sweep, ranks)
    return Ready(job, inputs, feed, scorer, source, folder, sweep, clock)


def _shared(folder: RunFolder, sweep: Shared) -> Shared:
    """Return where to keep what later attempts, and any other runs of the sweep, would compute alike."""
    return sweep if sweep.folder else Shared(folder.kept)


def finish(run: Ready, passed: Passed, ranks: Communicator) -> None:
    """Take a run from its quantized layers to a whole folder."""
    job, inputs, source, folder, clock = run.job, run.inputs, run.source, run.folder, run.clock
    staging, record, scorer = passed
    if run.feed is inputs.feed:
        keep_statistics(job, inputs, record, run.sweep)
    if inputs.tuning:
        with clock("tune"):
            record = tune(job, inputs, staging, record, folder, _shared(folder, run.sweep), ranks)
    with clock("write"):
        write = partial(_write, job, source, staging, folder)
        # Each rank writes its own shards, unless the source has to be fetched again in order.
        hashes = ranks.from_main(lambda: write(ONE_PROCESS)) if source.rolling else write(ranks)
        ranks.from_main(lambda: keep_imatrix(job, inputs, staging, folder))
    with clock("verify"):
        values = read_values((checkpoint := _read_back(folder)).weights, ranks)
    with clock("extras"):
        record = ranks.share(record)  # only the main rank's is whole
        notes = job.export.write_together(job.plan, record, checkpoint, job.settings.trust_remote_code, ranks)
    gpu_peak = max(ranks.gather(peak_gpu_memory(job.settings.device)))
    written = _Written(record, *hashes, values, ranks.gather(peak_memory()), gpu_peak, notes)
    if not ranks.is_main:
        return help_to_score(scorer, ranks)
    with unseen_ranks():
        _verify_and_record(job, inputs, written, folder, clock)
    return deliver(job, scorer, folder, clock, ranks)


def _write(
    job: Job, source: CheckedSource, staging: StagingWriter, folder: RunFolder, workers: Workers
) -> tuple[dict[str, str], dict[str, str]]:
    """Write the checkpoint, and return the hashes of the source's files and of the new shards."""
    with source.read_in_order():
        read, tensors, staged = source.hashes(), staging.tensors(job.plan), folder.stage / CHECKPOINT
        return read, job.export.write(job.plan, tensors, staged, job.settings.shard_size, workers)


def _verify_and_record(job: Job, inputs: Inputs, written: _Written, folder: RunFolder, clock: Clock) -> None:
    """On rank 0, write the export's extras and the manifests, verify the checkpoint, and write the metrics."""
    record, source_hashes, shard_hashes, values, peaks, gpu_peak, notes = written
    settings, plan = job.settings, job.plan
    if inputs.seen:
        save_tokens(inputs.seen, folder.stage)
    with clock("extras"):
        names = public.public_task_names(inputs.calibration["tasks"] if inputs.calibration else ())
        renamed = replace(record, tasks=[names[task] for task in record.tasks])
        extras = job.export.write_extras(plan, renamed, _read_back(folder), settings.trust_remote_code)
    warnings, public_warnings = run_warnings(plan, record, notes + extras, inputs.warnings)
    with clock("verify"):
        checkpoint = _read_back(folder)
        files = checkpoint.weights.files
        hashes = {file: shard_hashes.get(file) or file_sha256(files.path(file)) for file in files.sizes}
        full = build_manifest(settings, plan, record, inputs.calibration, source_hashes, hashes, warnings, len(peaks))
        manifest = public.public_manifest(full, public_warnings)
        write_manifests(folder.stage, full, manifest)
        validation = verify_checkpoint(checkpoint, manifest, settings.trust_remote_code, values)
        notes = public.public_notes(validation.warnings, plan.source.files)
        notes += public.count_of_private(len(validation.warnings) - len(notes))
        write_json(folder.stage / CHECKPOINT / VALIDATION, validation.report | {"warnings": notes})
        _withhold_if(validation.errors, folder)
    metrics = Metrics(
        format_version=FORMAT_VERSION,
        source_bytes=plan.source_bytes,
        output_bytes=validation.report["weight_bytes"],
        bits_per_weight=8 * validation.report["weight_bytes"] / plan.parameters,
        seconds=clock.seconds,
        peak_memory_bytes=max(peak_memory(), *peaks),
        peak_gpu_memory_bytes=gpu_peak,
        spilled_bytes=record.spilled_bytes,
        serving=validation.report["serving"],
        hardware=hardware_fit(checkpoint, settings),
        transformers=in_transformers(plan, checkpoint) if validation.report["strict_stock_reload"] else None,
        warnings=[*warnings, *validation.warnings],
        left_out_files=left_out_files(plan.source),
        eval=None,
        earlier_evals=[],
    )
    write_metrics(folder.stage, metrics)


def _read_back(folder: RunFolder) -> Checkpoint:
    checkpoint = open_checkpoint(folder.stage / CHECKPOINT)
    _withhold_if(checkpoint.problems, folder)
    return checkpoint


def _withhold_if(errors: tuple[str, ...], folder: RunFolder) -> None:
    if errors:
        folder.forget()  # the fault may lie in a finished layer
        staged = folder.stage / CHECKPOINT
        raise CheckError("\n".join([f"The checkpoint failed its checks and is withheld, in {staged}:", *errors]))
