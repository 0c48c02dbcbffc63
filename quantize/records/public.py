"""Decides what checkpoint/ may say of a run. All else is the user's, and stays in the run's folder.

Numbers and switches are public. Text is public only under the keys that this file lists, so a setting that is added
later is withheld until it is listed here.
"""

import re
from collections.abc import Collection, Iterable
from functools import cache
from pathlib import PurePath
from typing import Any

import yaml

from quantize.config.data import SOLE_TASK
from quantize.config.files import YAML_SUFFIXES
from quantize.config.locations import CONF, RECIPES, shipped
from quantize.config.recipe import Recipe
from quantize.jsonfile import Json
from quantize.records.manifest import (
    Calibration,
    CalibrationTask,
    Manifest,
    Module,
    Origin,
    RecordedEval,
    RecordedRecipe,
    RecordedSettings,
    Source,
)
from quantize.records.metrics import Metrics, Scoring
from quantize.source.files import Files

PRIVATE = "(private)"

# The sections of a manifest that describe only the checkpoint and the software.
_PUBLIC_SECTIONS = {"format_version", "upgraded_from", "export", "serve", "versions", "machine", "resumed_layers"}
_PUBLIC_SECTIONS |= {"run_options", "imatrix_sha256"}
_PUBLIC_SECTIONS |= {"parameters", "files", "kv_amax", "tensors", "tuning"}
_PUBLIC_SETTINGS = {"device", "compute_dtype", "hardware", "revision"}
_PUBLIC_SETTINGS |= {
    "tokens",
    "name",
    "config_style",
    "pre_tokenizer",
    "projector",
    "long_answers",
}  # under eval and export
_PUBLIC_OF_RECIPE = {"export", "calibrator", "ladder", "kv_cache", "serve", "misfit", "roleless", "folds", "tiling"}
_PUBLIC_OF_RECIPE |= {"roles", "names", "layers", "part", "scheme", "mix", "scale_encoding"}  # in a rule
_PUBLIC_OF_TASK = ("builtin", "written_by", "encoding", "hub", "revision", "subset", "split", "files")
_PUBLIC_OF_DRAWN_TASK = (*_PUBLIC_OF_TASK, "prompts", "read", "sha256")
_KEYS_OF_DRAWN_TASK = ("tokens", "source", "share", "sha256", "samples", "images", "rows", "roles")
_USUAL_SOURCE_FILE = re.compile(r"(adapter_)?(config\.json|model(-\d+-of-\d+)?\.safetensors)")
_CHANGED_RECIPE = re.compile(r"(\w+), with ([\w, ]+) changed")
# How those notes of a scoring begin that hold only figures and the names of modules.
_PUBLIC_SCORE_NOTES = re.compile(
    r"\d+% of the scoring text|The scores are not finite|The (test prompts|fixtures|long answers) were skipped"
    r"|The parts of |The block-FP8 scales"
)
_PATH_IN_TEXT = re.compile(r"""(^|[\s'"`(\[=])(~?/|[A-Za-z]:\\)[^\s/]""")


def public_manifest(manifest: Manifest, warnings: Iterable[str] = ()) -> Manifest:
    """Return the manifest for checkpoint/. `warnings` replace the full one's, and must come from `public_notes`."""
    full = manifest.as_json()
    names = public_task_names(manifest.calibration.tasks if manifest.calibration else ())
    sections = {key: value for key, value in full.items() if key in _PUBLIC_SECTIONS} | {
        "recipe_name": manifest.recipe_name if manifest.recipe_name in shipped(RECIPES) else "custom",
        "recipe": _recipe(manifest.recipe),
        "settings": _settings(manifest.settings, manifest.source),
        "custom": manifest.custom and PRIVATE,
        "source": _source(manifest.source),
        "calibration": manifest.calibration and _calibration(manifest.calibration, names),
        "warnings": list(warnings),
        "modules": {name: _module(module, names) for name, module in manifest.modules.items()},
    }
    return Manifest.model_validate(sections)


def public_metrics(metrics: Metrics) -> Metrics:
    """Return the metrics for the model card, whose template picks among the rest of them."""
    earlier = list(map(_scoring, metrics.earlier_evals))
    return metrics.replace(warnings=[], eval=metrics.eval and _scoring(metrics.eval), earlier_evals=earlier)


def public_notes(notes: Iterable[str], source: Files) -> list[str]:
    """Return those notes about the model and the recipe that quote no path. An error's text may hold one."""
    folders = [origin.name for origin in source.origins if not origin.revision]
    return [note for note in notes if not _PATH_IN_TEXT.search(note) and not any(name in note for name in folders)]


def count_of_private(count: int) -> list[str]:
    """Return a note that stands in for those that are withheld, if any are."""
    return [f"Further notes ({count:,}) stay in the run's metrics.json, since they may be private."] if count else []


def public_task_names(names: Collection[str]) -> dict[str, str]:
    """Map each task to its public name: a shipped name, or its number in the order by which samples are dealt."""
    if all(name in _shipped_data_words() for name in names):
        return {name: name for name in names}
    return {name: f"task_{rank:0{len(str(len(names)))}}" for rank, name in enumerate(sorted(names), 1)}


def private_keys(content: Any, key: str) -> list[str]:
    """Return the dotted keys under `key` whose values were withheld."""
    if isinstance(content, dict):
        return [inner for name, value in content.items() for inner in private_keys(value, f"{key}.{name}")]
    return [key] if content == PRIVATE or (isinstance(content, list) and PRIVATE in content) else []


def _withheld(content: Any, public_keys: Collection[str], key: str = "") -> Any:
    """Return `content` with PRIVATE in place of all text, but for what lies under one of `public_keys`."""
    if isinstance(content, dict):
        return {name: _withheld(value, public_keys, name) for name, value in content.items()}
    if isinstance(content, list):
        return [_withheld(item, public_keys, key) for item in content]
    return PRIVATE if isinstance(content, str) and key not in public_keys else content


def _model_name(origin: Origin) -> str:
    return origin.model if origin.revision else PRIVATE


def _source(source: Source) -> Source:
    is_on_hub = bool((source.base or source).revision)
    files = {
        file if is_on_hub or _USUAL_SOURCE_FILE.fullmatch(file) else f"{PRIVATE} {number}": sha256
        for number, (file, sha256) in enumerate(source.files.items(), 1)
    }
    base = Origin(model=_model_name(source.base), revision=source.base.revision) if source.base else None
    return Source(model=_model_name(source), revision=source.revision, files=files, base=base)


def _settings(settings: RecordedSettings, source: Source) -> Json:
    public: Json = _withheld(settings.as_json(), _PUBLIC_SETTINGS)
    public["model"] = settings.model and _model_name(source)
    public["base_model"] = settings.base_model and _model_name(source.base or source)
    public["eval"]["tasks"] = [PRIVATE if _is_task_file(task) else task for task in settings.eval.tasks]
    names = public_task_names(settings.data.tasks)
    public["data"] = {"tasks": {}}
    for name, task in settings.data.tasks.items():
        # The columns of the shipped hub sets are public, since anyone needs them to draw the same samples.
        known = [key for key, value in task if task.hub and str(value) in _shipped_data_words()]
        public["data"]["tasks"][names[name]] = _withheld(task.as_json(), (*_PUBLIC_OF_TASK, *known))
    return public


def _is_task_file(name: str) -> bool:
    """lm-eval takes a user's file, or else the name of a task that it ships."""
    return PurePath(name).suffix.lower() in YAML_SUFFIXES


def _recipe(recipe: RecordedRecipe) -> Json:
    public: Json = _withheld(recipe.as_json(), _PUBLIC_OF_RECIPE)
    changed, shipped_words = _CHANGED_RECIPE.fullmatch(recipe.description), _shipped_recipe_words()
    is_derived = changed and changed[1] in shipped(RECIPES) and Recipe.model_fields.keys() >= {*changed[2].split(", ")}
    public["description"] = recipe.description if is_derived or recipe.description in shipped_words else ""
    default_demo = Recipe.model_fields["demo_model"].default
    public["demo_model"] = recipe.demo_model if recipe.demo_model in shipped_words else default_demo
    return public


def _calibration(calibration: Calibration, names: dict[str, str]) -> Json:
    return _withheld(calibration.as_json(), ("sha256",)) | {
        "tasks": {names[name]: _calibration_task(task) for name, task in calibration.tasks.items()},
        "matrices_reached": {names[name]: count for name, count in calibration.matrices_reached.items()},
    }


def _calibration_task(task: CalibrationTask) -> Json:
    kept = {key: value for key, value in task.as_json().items() if key in _KEYS_OF_DRAWN_TASK}
    public: Json = _withheld(kept, _PUBLIC_OF_DRAWN_TASK)
    if task.unused:  # columns are counted, and not named
        cells, by_template = sum(task.unused.get("columns", {}).values()), task.unused.get("by_template", {})
        public["unused"] = {"columns": {PRIVATE: cells} if cells else {}, "by_template": by_template}
    return public


def _module(module: Module, names: dict[str, str]) -> Module:
    tokens = module.tokens and {names.get(task, PRIVATE): count for task, count in module.tokens.items()}
    return module.replace(tokens=tokens)


def _scoring(scoring: Scoring) -> Scoring:
    names = public_task_names(scoring.scores.tasks)
    notes = [note for note in scoring.warnings if _PUBLIC_SCORE_NOTES.match(note)]
    public = scoring.replace(
        settings=RecordedEval(data=scoring.settings.data and "private text", tasks=[]),
        scores=scoring.scores.replace(tasks={names[name]: scores for name, scores in scoring.scores.tasks.items()}),
        warnings=notes + count_of_private(len(scoring.warnings) - len(notes)),
    )
    if agreement := scoring.agreement:
        names = public_task_names(agreement.tasks)
        tasks = {names[name]: scores for name, scores in agreement.tasks.items()}
        public = public.replace(agreement=agreement.replace(tasks=tasks))
    if scoring.task_scores and any(map(_is_task_file, scoring.settings.tasks)):  # its file names the task's metrics
        note = "The scores of private lm-eval tasks stay in the run's metrics.json."
        return public.replace(task_scores=None).noting(note)
    return public


@cache
def _shipped_data_words() -> frozenset[str]:
    mixes = [yaml.safe_load(path.read_bytes()).get("tasks", {}) for path in shipped(CONF / "data").values()]
    columns = {value for tasks in mixes for task in tasks.values() for key, value in task.items() if "column" in key}
    return frozenset({SOLE_TASK, *columns, *(name for tasks in mixes for name in tasks)})


@cache
def _shipped_recipe_words() -> frozenset[str]:
    recipes = [yaml.safe_load(path.read_bytes()) for path in shipped(RECIPES).values()]
    return frozenset(recipe[key] for recipe in recipes for key in ("description", "demo_model") if key in recipe)
