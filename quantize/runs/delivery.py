"""From a verified checkpoint to a whole run folder, at the first attempt or at a later visit."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from calibrators.kernels import gpu
from quantize.config.settings import Settings
from quantize.engine.ranks import Communicator
from quantize.errors import CheckError
from quantize.evaluation.kl_limit import failure, judged
from quantize.evaluation.verification import assignment_in
from quantize.formats.base import Checkpoint
from quantize.formats.registry import open_checkpoint
from quantize.jsonfile import Json, read_json, write_json
from quantize.progress import log
from quantize.records import manifest
from quantize.records.integrity import changed_files, require_unchanged
from quantize.report.pages import REPORT
from quantize.runs.preparing.preparation import Job
from quantize.runs.scoring.evaluating import Evaluation, is_due, log_scores, rescore
from quantize.runs.workspace.folder import CHECKPOINT, METRICS, RunFolder
from quantize.runs.workspace.machine import peak_memory
from quantize.runs.workspace.reporting import SCORING_FAILED, refresh_card, save_scores, write_reports
from quantize.serving.deployment import fit
from quantize.source.files import locate


class Clock:
    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.seconds[stage] = round(self.seconds.get(stage, 0) + time.monotonic() - started, 2)


def deliver(job: Job, evaluation: Evaluation | None, folder: RunFolder, clock: Clock, ranks: Communicator) -> None:
    """On rank 0. A verified checkpoint is published before it is scored, unless it has eval.max_kl to pass."""
    options, source = job.settings.eval, job.plan.source.files
    is_gated = options.max_kl is not None
    if is_gated and not _passes(result := _score(evaluation, folder.stage, clock, ranks)):
        write_reports(folder.stage, source)
        where = f"The checkpoint is withheld, in {folder.stage / CHECKPOINT}. Its records are in {folder.withhold()}."
        unscored = f"KL could not be measured, so it is not within eval.max_kl={options.max_kl}."
        raise CheckError(f"{failure(result) or unscored} {where}")
    refresh_card(folder.stage, source)
    folder.publish()
    if not is_gated:
        _score(evaluation, folder.path, clock, ranks)
    write_reports(folder.path, source)
    folder.close()


def fit_of(checkpoint: Checkpoint, settings: Settings) -> Json | None:
    """For metrics.json."""
    weights = checkpoint.weights
    found = fit(assignment_in(checkpoint), sum(weights.files.sizes[shard] for shard in weights.shards), settings)
    return found.as_json() if found else None


def help_to_score(evaluation: Evaluation | None, ranks: Communicator) -> None:
    """The other ranks' part in `deliver`."""
    run: Path = ranks.from_main(Path)
    with suppress(Exception):  # rank 0 has been told, and reports it
        _scores(evaluation, run, ranks)


def _scores(evaluation: Evaluation | None, run: Path, ranks: Communicator) -> tuple[Json | None, Json]:
    with ranks.together():
        return evaluation.run(open_checkpoint(run / CHECKPOINT).weights, ranks) if evaluation else (None, {})


def _passes(result: Json | None) -> bool:
    return bool(result and result["max_kl"]["passed"])


def _score(evaluation: Evaluation | None, run: Path, clock: Clock, ranks: Communicator) -> Json | None:
    """Score the checkpoint in `run`, a run's folder or its stage, and bring its metrics up to date."""
    result, notes = None, []
    ranks.from_main(lambda: run)
    with clock("eval"):
        try:
            result, generation = _scores(evaluation, run, ranks)
        except Exception as error:  # only eval.max_kl withholds a checkpoint
            limit = evaluation and evaluation.settings.max_kl
            outcome = (
                f"So eval.max_kl={limit} is not met." if limit else "The same command, or `quantize eval`, tries again."
            )
            notes.append(f"{SCORING_FAILED} ({type(error).__name__}: {error}). {outcome}")
            log.warning("%s", notes[0])
    if result:
        save_scores(run, result, generation)
        log_scores(result)
    metrics = read_json(run / METRICS)
    metrics["warnings"] += [note for note in (*notes, *gpu.fallbacks()) if note not in metrics["warnings"]]
    metrics |= {"seconds": clock.seconds, "peak_memory_bytes": max(peak_memory(), metrics["peak_memory_bytes"])}
    write_json(run / METRICS, metrics)
    return result


def is_made(folder: RunFolder, overwrite: bool) -> bool:
    """Whether the checkpoint is there, and intact. Even overwrite=true only goes on with a run that was cut short."""
    if not folder.is_finished or (overwrite and not folder.was_cut_short):
        return False
    files = locate(str(folder.path / CHECKPOINT))
    recorded = manifest.read_manifest(files)
    if overwrite:
        return recorded is not None and not changed_files(files, recorded)
    remedy = "Set overwrite=true to make it again."
    if recorded is None:
        raise CheckError(f"{manifest.FILE} in {files.name} is missing or has changed. {remedy}")
    require_unchanged(files, recorded, remedy=remedy)
    return True


def _record_hardware(job: Job, folder: RunFolder) -> bool:
    """Whether it differs from what is recorded. The hardware has no say in the bytes, so a run can be asked again."""
    metrics, found = read_json(folder.path / METRICS), fit_of(open_checkpoint(folder.path / CHECKPOINT), job.settings)
    if is_new := metrics.get("hardware") != found:
        write_json(folder.path / METRICS, metrics | {"hardware": found})
    return is_new


def revisit(job: Job, folder: RunFolder, ranks: Communicator) -> None:
    """Add whatever the folder lacks: the scores that are asked for, their verdict, and the report."""
    settings = job.settings
    if folder.was_cut_short:
        log.info("%s holds this run's checkpoint. Only its scores and report are left to do.", folder.path)
    else:
        log.info("%s already holds this run. overwrite=true would redo it.", folder.path)
    ranks.from_main(folder.tidy)
    is_moved = settings.hardware and ranks.from_main(lambda: _record_hardware(job, folder))
    saved = result = ranks.from_main(lambda: read_json(folder.path / METRICS)["eval"])
    found = rescore(str(folder.path), settings, ranks) if is_due(saved, settings.eval) else None
    if not ranks.is_main:
        return
    if found:
        result, generation, source = found
        if source is None:
            raise CheckError(f"{result['warnings'][-1]} Set overwrite=true to quantize it as it is now.")
        save_scores(folder.path, result, generation)
        log_scores(result)
    elif saved and (result := judged(saved, settings.eval.max_kl)) != saved:
        save_scores(folder.path, result, {})
        log_scores(result)
    if result is not saved or is_moved or folder.was_cut_short or not (folder.path / REPORT).exists():
        write_reports(folder.path, job.plan.source.files)
    folder.close()
