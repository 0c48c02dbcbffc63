"""Decides, by the content of the source and the data, whether a finished run is the one that is asked for."""

import re

from quantize import data
from quantize.config.data import TaskSettings
from quantize.engine.ranks import Communicator
from quantize.errors import QuantizeError
from quantize.jsonfile import Json
from quantize.runs.preparing.preparation import Job, draw_samples, run_folder
from quantize.runs.workspace.folder import SOURCE_FILES, TOKENS_DRAWN, RunFolder
from quantize.runs.workspace.shared_results import FOLDER, Shared
from quantize.source.identity import identity


def choose_folder(job: Job, in_sweep: bool, ranks: Communicator) -> RunFolder:
    """The source is read here only if the folder holds a finished run with the same settings.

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
    return contents


def _may_change(task: TaskSettings) -> bool:
    """Files may be too large to hash or may name others, and a branch on the hub moves."""
    return bool(task.path or (task.hub and not re.fullmatch(r"[0-9a-f]{40}", task.revision or "")))
