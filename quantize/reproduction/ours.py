"""Reproduces a checkpoint of ours: runs its manifest again, compares the shards, and says why they differ."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from quantize.config.compose import settings_over
from quantize.config.settings import Settings
from quantize.errors import QuantizeError, some
from quantize.formats.description import NONE
from quantize.formats.registry import locate_model
from quantize.inspection.contents import contents
from quantize.inspection.differences import tally, tensors
from quantize.inspection.reading import describe, find
from quantize.jsonfile import Json, file_sha256
from quantize.records.files import MANIFEST
from quantize.records.manifest import Manifest
from quantize.records.public import PRIVATE, private_keys
from quantize.reproduction.workspace import Workspace
from quantize.runs.preparing.preparation import prepare
from quantize.runs.running import execute
from quantize.source.files import Files, HubFiles

# Only the user sets these. Two of them run code, and two say where to write.
_USERS_ALONE = {"trust_remote_code", "custom", "out", "overwrite"}
_DECIDING = {"calib", "seed", "compute_dtype", "export", "shard_size"}  # the other settings that bear on the bytes
_ABSENT = "absent"


def reproduce(files: Files, manifest: Manifest, overrides: Sequence[str], dry_run: bool) -> Json:
    origin = f"{MANIFEST} in {files.name}"
    settings = _settings(manifest, overrides, origin)
    if settings.model == manifest.source.model:
        try:
            locate_model(settings.source_name, settings.revision)
        except QuantizeError as error:
            raise QuantizeError(f"{error} That is the source in the manifest; if it has moved, add model=.") from error
    job = prepare(settings)
    workspace = Workspace(files.name, job)
    recorded = {name: module.scheme for name, module in manifest.modules.items()}
    planned = {name: choice.scheme.label for name, choice in job.plan.choices.items()}
    assignment = tally((name, recorded.get(name, NONE), planned.get(name, NONE)) for name in recorded | planned)
    report: Json = {"kind": "checkpoint with a manifest", "model": job.plan.source.files.name, "assignment": assignment}
    if dry_run:
        return workspace.finish(report | {"ok": not assignment["differences"], "checkpoint": None})

    with _threads(manifest.machine.threads):
        run = execute(workspace.settings)
    listed, made = manifest.shard_hashes, run.records.manifest.shard_hashes
    # The manifest could be right about shards that have since been changed. On the hub it has to be believed.
    local = [] if isinstance(files, HubFiles) else [file for file in listed if file in files.sizes]
    actual = listed | {file: file_sha256(files.path(file)) for file in local}
    shards = tally((file, actual.get(file, _ABSENT), made.get(file, _ABSENT)) for file in actual | made)
    report |= {"ok": not shards["differences"], "checkpoint": str(run.checkpoint), "shards": shards}
    if shards["differences"]:
        changed = [file for file in listed if actual[file] != listed[file]]
        causes = [f"files: {some(changed)} changed after the manifest was written"] if changed else []
        report["causes"] = [*causes, *_causes(manifest, run.records.manifest)]
        if listed.keys() <= files.sizes.keys():
            first, second = describe(files), describe(find(str(run.checkpoint)))
            report |= {"tensors": tensors(first, second), "contents": contents(first, second)}
    return workspace.finish(report)


def _settings(manifest: Manifest, overrides: Sequence[str], origin: str) -> Settings:
    given = {word.partition("=")[0].lstrip("+").partition(".")[0] for word in overrides}
    if manifest.is_custom or manifest.custom:
        if "custom" not in given:
            maker = manifest.custom if manifest.custom not in (None, PRIVATE) else "a Python program"
            raise QuantizeError(
                f"{origin} was made from a torch module, by {maker}. A manifest never runs code: "
                "if you trust that code, name its factory yourself with custom._target_=, and its arguments."
            )
        given.add("model")
    base = manifest.settings.model_dump(exclude=_USERS_ALONE)
    base |= {"recipe": manifest.recipe.as_json(), "recipe_name": manifest.recipe_name, "eval": {"enabled": False}}
    base |= {"model": manifest.source.model, "revision": manifest.source.revision}
    base["device"] = "cpu" if manifest.machine.device == "cpu" else "auto"
    if "model" in given:
        base |= dict.fromkeys(("model", "revision", "base_model"))
    tasks = base["data"]["tasks"]
    for name, task in manifest.calibration.tasks.items() if manifest.calibration else ():
        if name in tasks and isinstance(task.source, dict) and task.source.get("hub") and task.source.get("revision"):
            tasks[name]["revision"] = task.source["revision"]  # the commit that was read, for a branch moves
    if manifest.calibration is None and "data" not in given and private_keys(base["data"], "data"):
        del base["data"]  # it was not used
    settings = settings_over(base, overrides, origin)
    _require_nothing_withheld(settings, origin)
    return settings


def _require_nothing_withheld(settings: Settings, origin: str) -> None:
    """Raise if a local path is missing, as it is from a checkpoint that has left its run's folder."""
    keys = [key for key in ("model", "base_model") if getattr(settings, key) == PRIVATE]
    keys += private_keys(settings.calib.imatrix, "calib.imatrix")
    tasks = settings.data.model_dump(mode="json")["tasks"]
    for name, task in tasks.items():
        keys += private_keys(task, "data" if len(tasks) == 1 else f"data.tasks.{name}")
    if keys:
        raise QuantizeError(
            f"{origin} leaves out what is private, which only its run's folder records. "
            f"Give that folder, or add {some((f'{key}=' for key in keys), 8)}."
        )


@contextmanager
def _threads(count: int) -> Iterator[None]:
    """Run on the original's number of threads. Sums are split by thread, so that decides their last bits."""
    saved = torch.get_num_threads()
    torch.set_num_threads(min(count, max(saved, os.cpu_count() or 1)))
    try:
        yield
    finally:
        torch.set_num_threads(saved)


def _causes(old: Manifest, new: Manifest) -> Iterator[str]:
    """Yield everything that decides the bytes and is not what it was."""
    hashes = set(new.source.files.values())
    if files := [file for file, sha256 in old.source.files.items() if sha256 not in hashes]:
        yield f"source: {some(files)} in {new.source.model} is not what was recorded"
    if (old.calibration and old.calibration.sha256) != (new.calibration and new.calibration.sha256):
        tasks = some(name for name, _, _ in _changes(_task_hashes(old), _task_hashes(new)))
        yield "data: the calibration tokens differ" + (f", in {tasks}" if tasks else "")
    if old.imatrix_sha256 != new.imatrix_sha256:
        yield "data: the importance matrix is not the one that was recorded"
    sections = {
        "recipe": (old.recipe.as_json(), new.recipe.as_json()),
        "settings": (old.settings.model_dump(include=_DECIDING), new.settings.model_dump(include=_DECIDING)),
        "versions": (old.versions, new.versions),
        "device": (old.machine.as_json(), new.machine.as_json()),
    }
    for title, (before, after) in sections.items():
        if changes := [f"{key} was {was} and is {now}" for key, was, now in _changes(before, after)]:
            yield f"{title}: {some(changes)}"
    if old.upgraded_from:
        yield "release: an earlier one made the original, and calibrators and exports have changed; see CHANGELOG.md"


def _task_hashes(manifest: Manifest) -> Json:
    return {name: task.sha256 for name, task in manifest.calibration.tasks.items()} if manifest.calibration else {}


def _changes(old: Json, new: Json, prefix: str = "") -> Iterator[tuple[str, object, object]]:
    """Yield each dotted key of `old` that has another value in `new`, with both values."""
    for key, was in old.items():
        now = new.get(key, _ABSENT)
        if isinstance(was, dict) and isinstance(now, dict):
            yield from _changes(was, now, f"{prefix}{key}.")
        elif was != now:
            yield f"{prefix}{key}", was, now
