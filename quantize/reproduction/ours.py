"""A checkpoint of ours: run its manifest again, compare the shards, and say why they differ."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import torch

from quantize.config.compose import settings_over
from quantize.config.recipe import UNCORRECTED, is_corrected
from quantize.config.settings import Settings
from quantize.engine.record import NO_DRIFT
from quantize.errors import QuantizeError, some
from quantize.formats.description import NONE
from quantize.inspection.contents import contents
from quantize.inspection.differences import tally, tensors
from quantize.inspection.reading import describe, find
from quantize.jsonfile import Json, file_sha256
from quantize.records.manifest import FILE
from quantize.records.public import PRIVATE, private_keys
from quantize.reproduction.workspace import Workspace
from quantize.runs.preparing.preparation import prepare
from quantize.runs.running import execute
from quantize.source.files import Files, HubFiles, locate

# Only the user sets these. Two of them run code, and two say where to write.
_USERS_ALONE = ("trust_remote_code", "custom", "out", "overwrite")
_ABSENT = "absent"


def reproduce(files: Files, manifest: Json, overrides: Sequence[str], dry_run: bool) -> Json:
    origin = f"{FILE} in {files.name}"
    settings = _settings(manifest, overrides, origin)
    if settings.model == manifest["source"]["model"]:
        _require_source(settings.source_name, settings.revision)
    job = prepare(settings)
    workspace = Workspace(files.name, job)
    recorded = {name: module["scheme"] for name, module in manifest["modules"].items()}
    planned = {name: choice.scheme.label for name, choice in job.plan.choices.items()}
    assignment = tally((name, recorded.get(name, NONE), planned.get(name, NONE)) for name in recorded | planned)
    report: Json = {"kind": "checkpoint with a manifest", "model": job.plan.source.files.name, "assignment": assignment}
    if dry_run:
        return workspace.finish(report | {"ok": not assignment["differences"], "checkpoint": None})

    with _threads(manifest["machine"]["threads"]):
        run = execute(workspace.settings)
    listed, made = _shards(manifest), _shards(run.manifest)
    # The manifest could be right about shards that have since been changed. On the hub it has to be believed.
    local = [] if isinstance(files, HubFiles) else [file for file in listed if file in files.sizes]
    found = listed | {file: file_sha256(files.path(file)) for file in local}
    shards = tally((file, found.get(file, _ABSENT), made.get(file, _ABSENT)) for file in found | made)
    report |= {"ok": not shards["differences"], "checkpoint": str(run.checkpoint), "shards": shards}
    if shards["differences"]:
        changed = [file for file in listed if found[file] != listed[file]]
        causes = [f"files: {some(changed)} changed after the manifest was written"] if changed else []
        report["causes"] = [*causes, *_causes(manifest, run.manifest)]
        if listed.keys() <= files.sizes.keys():
            first, second = describe(files), describe(find(str(run.checkpoint)))
            report |= {"tensors": tensors(first, second), "contents": contents(first, second)}
    return workspace.finish(report)


def _settings(manifest: Json, overrides: Sequence[str], origin: str) -> Settings:
    given = {word.partition("=")[0].lstrip("+").partition(".")[0] for word in overrides}
    base = {key: value for key, value in copy.deepcopy(manifest["settings"]).items() if key not in _USERS_ALONE}
    base |= {"recipe": _as_made(manifest["recipe"]), "recipe_name": manifest["recipe_name"], "eval": {"enabled": False}}
    base["device"] = "cpu" if manifest["machine"]["device"] == "cpu" else "auto"
    is_custom = manifest["custom"] or not manifest["source"]["files"]
    base.setdefault("compute_dtype", "auto" if is_custom else "float32")  # earlier releases had no other
    if is_custom and "custom" not in given:
        maker = manifest["custom"] if manifest["custom"] not in (None, PRIVATE) else "a Python program"
        raise QuantizeError(
            f"{origin} was made from a torch module, by {maker}. A manifest never "
            "runs code: if you trust that code, name its factory yourself with custom._target_=, and its arguments."
        )
    is_recorded = not is_custom and "model" not in given
    base |= {key: manifest["source"][key] if is_recorded else None for key in ("model", "revision")}
    base |= {} if is_recorded else {"base_model": None}
    _pin_data(base, manifest)
    if manifest["calibration"] is None and "data" not in given and private_keys(base["data"], "data"):
        del base["data"]  # it was not used
    settings = settings_over(base, overrides, origin)
    _require_nothing_withheld(settings, origin)
    return settings


def _require_nothing_withheld(settings: Settings, origin: str) -> None:
    """A checkpoint that has left its run's folder does not say where a local model or local data lay."""
    keys = [key for key in ("model", "base_model") if getattr(settings, key) == PRIVATE]
    tasks = settings.data.model_dump(mode="json")["tasks"]
    for name, task in tasks.items():
        keys += private_keys(task, "data" if len(tasks) == 1 else f"data.tasks.{name}")
    if keys:
        raise QuantizeError(
            f"{origin} leaves out what is private, which only its run's folder records. "
            f"Give that folder, or add {some((f'{key}=' for key in keys), 8)}."
        )


def _as_made(recipe: Json) -> Json:
    """A recipe from before the corrections gets its own weights again, even where today's rules would refuse them."""
    return UNCORRECTED | recipe | ({} if is_corrected(recipe) else {"serve": []})


def _require_source(model: str, revision: str | None) -> None:
    try:
        locate(model, revision)
    except QuantizeError as error:
        raise QuantizeError(f"{error} That is the source in the manifest; if it has moved, add model=.") from error


def _pin_data(base: Json, manifest: Json) -> None:
    """To the commits that were read, where the settings name a branch or nothing."""
    for name, task in manifest["calibration"]["tasks"].items() if manifest["calibration"] else ():
        source = task.get("source")
        if isinstance(source, dict) and source.get("hub") and source.get("revision"):
            with suppress(KeyError, TypeError):  # damaged settings are reported when they are validated
                base["data"]["tasks"][name]["revision"] = source["revision"]


@contextmanager
def _threads(count: int) -> Iterator[None]:
    """Sums are split by thread, so the count decides their last bits."""
    saved = torch.get_num_threads()
    torch.set_num_threads(min(count, max(saved, os.cpu_count() or 1)))
    try:
        yield
    finally:
        torch.set_num_threads(saved)


def _shards(manifest: Json) -> dict[str, str]:
    return {file: sha for file, sha in manifest["files"].items() if file.endswith((".safetensors", ".gguf"))}


def _causes(old: Json, new: Json) -> Iterator[str]:
    """Everything that decides the bytes and is not what it was."""
    hashes = set(new["source"]["files"].values())
    if files := [file for file, sha256 in old["source"]["files"].items() if sha256 not in hashes]:
        yield f"source: {some(files)} in {new['source']['model']} is not what was recorded"
    before, after = ((manifest["calibration"] or {}) for manifest in (old, new))
    if before.get("sha256") != after.get("sha256"):
        was, now = (
            {name: task.get("sha256") for name, task in one.get("tasks", {}).items()} for one in (before, after)
        )
        tasks = some(key for key, _, _ in _changes(was, now))
        yield "data: the calibration tokens differ" + (f", in {tasks}" if tasks else "")
    if not is_corrected(old["recipe"]) and _holds_out_samples(old, new):
        yield "correction: in a custom model, or where all batches are short, whole samples are now held out of the fit"
    if not is_corrected(old["recipe"]):
        yield from _gptq_corrections(new)
    deciding = ("calib", "seed", "compute_dtype", "export", "shard_size")
    sections = {
        "recipe": (_as_made(old["recipe"]), new["recipe"]),
        "settings": tuple(
            {key: one["settings"][key] for key in deciding if key in one["settings"]} for one in (old, new)
        ),
        "versions": (old["versions"], new["versions"]),
        "device": (old["machine"], new["machine"]),
    }
    for title, (first, second) in sections.items():
        if changes := [f"{key} was {a} and is {b}" for key, a, b in _changes(first, second)]:
            yield f"{title}: {some(changes)}"


def _gptq_corrections(new: Json) -> Iterator[str]:
    fitted = {name: entry for name, entry in new["modules"].items() if str(entry.get("calibrator")).endswith("gptq")}
    if any(".experts." in name and entry.get("input_amax") for name, entry in fitted.items()):
        yield "correction: gptq now fits an expert's down_proj under the input scale that it is served with"
    if any(NO_DRIFT in (entry.get("fallback") or "") for entry in fitted.values()):
        yield "correction: gptq no longer pairs the rows behind a model's own router with the source's"


def _holds_out_samples(old: Json, new: Json) -> bool:
    """Whether the new run fitted matrices in a custom model, or in one where the old run could fit none."""

    def is_fitted(manifest: Json) -> bool:
        return any(
            str(one.get("calibrator")).endswith(("hessian", "gptq", "sinq")) for one in manifest["modules"].values()
        )

    return bool(new["calibration"]) and is_fitted(new) and not (old["source"]["files"] and is_fitted(old))


def _changes(old: Json, new: Json, prefix: str = "") -> Iterator[tuple[str, object, object]]:
    """A key that an earlier release did not record is no change."""
    for key, was in old.items():
        now = new.get(key, _ABSENT)
        if isinstance(was, dict) and isinstance(now, dict):
            yield from _changes(was, now, f"{prefix}{key}.")
        elif was != now:
            yield f"{prefix}{key}", was, now
