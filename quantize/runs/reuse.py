"""Decides whether a finished run is the one that is asked for, and adds what its folder still lacks."""

import re

from quantize import data
from quantize.config.data import TaskSettings
from quantize.config.settings import EvalSettings
from quantize.engine.ranks import Communicator
from quantize.errors import CheckError, QuantizeError
from quantize.formats.registry import open_checkpoint
from quantize.jsonfile import Json
from quantize.progress import log
from quantize.records.files import CHECKPOINT, MANIFEST, read_manifest, read_metrics, write_metrics
from quantize.records.integrity import changed_files, require_unchanged
from quantize.records.metrics import Scoring
from quantize.report.pages import REPORT
from quantize.runs.delivery import hardware_fit
from quantize.runs.preparing.destination import run_folder
from quantize.runs.preparing.inputs import draw_samples, draw_tuning_text
from quantize.runs.preparing.preparation import Job
from quantize.runs.scoring.evaluating import rescore
from quantize.runs.workspace.folder import SOURCE_FILES, TOKENS_DRAWN, TUNING_TOKENS, RunFolder
from quantize.runs.workspace.reporting import save_scores, write_reports
from quantize.runs.workspace.shared_results import FOLDER, Shared
from quantize.source.files import locate
from quantize.source.identity import identity


def choose_folder(job: Job, in_sweep: bool, ranks: Communicator) -> RunFolder:
    """Return the run's folder. The source is read only if that holds a finished run with the same settings.

    If that run was made from other content, and the user did not name the folder, the new run gets one of its own.
    """
    folder, is_named = run_folder(job, in_sweep), bool(job.settings.out) and not in_sweep
    if len(set(ranks.gather(folder.key))) > 1:
        raise QuantizeError("The ranks were given different settings, models or data. Give all the same command.")
    if not ranks.from_main(lambda: folder.has_same_settings):
        return folder
    folder.contents = _contents(job, Shared(folder.path.parent / FOLDER if in_sweep else None), ranks)
    if is_named or ranks.from_main(lambda: folder.is_finished):
        return folder
    return run_folder(job, in_sweep, folder.contents)


def _contents(job: Job, sweep: Shared, ranks: Communicator) -> Json:
    settings, source = job.settings, job.plan.source
    if not source.files.origins[-1].revision:  # a repository's commit names its shards
        job.check_shards(sweep, ranks)
    contents = {SOURCE_FILES: identity(source)}
    if job.plan.needs_data and any(map(_may_change, settings.data.tasks.values())):
        encoder = data.Encoder(source.files.folder(), trust_remote_code=settings.trust_remote_code)
        contents[TOKENS_DRAWN] = draw_samples(job, encoder, ranks).record["sha256"]
        if text := draw_tuning_text(job, encoder, ranks):
            contents[TUNING_TOKENS] = text.sha256
    return contents


def _may_change(task: TaskSettings) -> bool:
    """Files may be too large to hash or may name others, and a branch on the hub moves."""
    return bool(task.path or task.memory or (task.hub and not re.fullmatch(r"[0-9a-f]{40}", task.revision or "")))


def is_made(folder: RunFolder, overwrite: bool) -> bool:
    """Return whether the checkpoint is there, and intact. Even overwrite=true goes on with a run that was cut short."""
    if not folder.is_finished or (overwrite and not folder.was_cut_short):
        return False
    files = locate(str(folder.path / CHECKPOINT))
    manifest = read_manifest(files)
    if overwrite:
        return manifest is not None and not changed_files(files, manifest)
    remedy = "Set overwrite=true to make it again."
    if manifest is None:
        raise CheckError(f"{MANIFEST} in {files.name} is missing or has changed. {remedy}")
    require_unchanged(files, manifest, remedy=remedy)
    return True


def revisit(job: Job, folder: RunFolder, sweep: Shared, ranks: Communicator) -> None:
    """Add whatever the folder lacks: the scores that are asked for, their verdict, and the report."""
    settings, run = job.settings, folder.path
    if folder.was_cut_short:
        log.info("%s holds this run's checkpoint. Only its scores and report are left to do.", run)
    else:
        log.info("%s already holds this run. overwrite=true would redo it.", run)
    ranks.from_main(folder.tidy)
    saved = ranks.from_main(lambda: read_metrics(run))
    if settings.hardware:  # it has no say in the bytes, so a run can be asked about other hardware
        fit = ranks.from_main(lambda: hardware_fit(open_checkpoint(run / CHECKPOINT), settings))
        if fit != saved.hardware:
            ranks.from_main(lambda: write_metrics(run, saved.replace(hardware=fit)))
    rescored = rescore(str(run), settings, ranks, sweep) if _is_due(saved.eval, settings.eval) else None
    if not ranks.is_main:
        return
    if rescored:
        scoring, generation, source = rescored
        if source is None:
            raise CheckError(f"{scoring.warnings[-1]} Set overwrite=true to quantize it as it is now.")
        save_scores(run, scoring, generation)
    elif saved.eval and (scoring := saved.eval.judged(settings.eval.max_kl)).max_kl != saved.eval.max_kl:
        save_scores(run, scoring, {})
    if rescored or read_metrics(run) != saved or folder.was_cut_short or not (run / REPORT).exists():
        write_reports(run, job.plan.source.files)
    folder.close()


def _is_due(saved: Scoring | None, options: EvalSettings) -> bool:
    """Return whether a run must be scored again. A user's file may have changed under the same name."""
    is_other = saved is None or saved.settings.as_json() != options.model_dump(mode="json", exclude={"max_kl"})
    return options.enabled and (is_other or bool(options.data or options.prompts))
