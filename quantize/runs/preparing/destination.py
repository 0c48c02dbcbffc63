"""Chooses a run's folder, and the key that identifies the run there."""

import re
import uuid
from contextlib import suppress
from pathlib import Path

from quantize import data
from quantize.config.settings import Settings
from quantize.config.text import user_path
from quantize.data.readers.local import listing
from quantize.data.sampling.mixing import scoring_settings
from quantize.errors import QuantizeError
from quantize.jsonfile import Json, digest
from quantize.runs.preparing.preparation import Job
from quantize.runs.workspace.folder import RunFolder
from quantize.source.files import Files
from quantize.source.identity import outline


def run_folder(job: Job, in_sweep: bool, contents: Json | None = None) -> RunFolder:
    """Return the run's folder, which in a sweep lies under `out`. A name that we choose depends on `contents` too."""
    settings, plan, files = job.settings, job.plan, job.plan.source.files
    deciding = [
        uuid.uuid4().hex if job.custom else outline(plan.source),  # nothing tells if a user's code is what it was
        settings.recipe.model_dump(mode="json", exclude={"description", "demo_model", "export"}, exclude_defaults=True),
        settings.export.model_dump(exclude={"name"}, exclude_defaults=True),
        [plan.export, settings.shard_size],
    ]
    if plan.importance:
        deciding.append(plan.importance.sha256)
    if plan.needs_data:
        calib = settings.calib.model_dump(exclude_defaults=True)
        deciding.append([data.fingerprint(settings.data), calib, settings.seed, settings.device.partition(":")[0]])
        if settings.data.may_fall_back:  # whether it did is no part of the key, so the network cannot move a run
            deciding.append("auto")
        if settings.compute_dtype != "float32":
            deciding.append(settings.compute_dtype)
    key = digest(deciding)
    mark = digest([key, [origin.name for origin in files.origins], contents])
    name = re.sub(r"[^\w.-]+", "_", f"{Path(files.name).name}-{settings.recipe_name}-{mark[:8]}")
    out = user_path(settings.out or "outputs")
    path = out / name if in_sweep or not settings.out else out
    for ours, source in ((path.resolve(), Path(origin.name)) for origin in files.origins):
        if source.is_absolute() and (ours.is_relative_to(source) or source.is_relative_to(ours)):
            raise QuantizeError(f"The run's folder {path} and the source {source} overlap. Choose an out elsewhere.")
    return RunFolder(path, key, settings.recipe.has_budget, _input_files(settings, files), contents or {})


def _input_files(settings: Settings, source: Files) -> set[Path]:
    """Return the user's files that the run reads and so must never remove, resolved through any link."""
    paths = [Path(file) for file in (*settings.recipe_files, settings.calib.imatrix) if file]
    paths += [Path(origin.name, file) for origin in source.origins if not origin.revision for file in origin.sizes]
    scored = [name for name in (settings.eval.data, settings.eval.prompts) if name]
    tasks = list(settings.data.tasks.values())
    for name in scored:
        with suppress(QuantizeError):  # what is wrong with an input is reported when it is read
            tasks += scoring_settings(name).tasks.values()
    for name in (*scored, *(task.path for task in tasks if task.path)):
        paths.append(user_path(name))
        with suppress(QuantizeError):
            files = listing(name)
            paths += [*files.files, *files.attached]
    return {path.resolve() for path in paths}
