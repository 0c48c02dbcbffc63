"""What checkpoint/ may say of a run. All else is the user's, and stays in the run's folder.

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
from quantize.source.files import Files

PRIVATE = "(private)"

# The sections of a manifest that describe only the checkpoint and the software.
_PUBLIC_SECTIONS = (
    *("format_version", "export", "serve", "versions", "machine"),
    *("resumed_layers", "parameters", "files", "kv_amax", "tensors"),
)
_PUBLIC_SETTINGS = (
    "device",
    "compute_dtype",
    "hardware",
    "revision",
    "tokens",
    "name",
    "config_style",
    "pre_tokenizer",
)
_PUBLIC_OF_TASK = ("builtin", "written_by", "encoding", "hub", "revision", "subset", "split", "files")
_PUBLIC_OF_DRAWING = (*_PUBLIC_OF_TASK, "prompts", "read", "sha256")
_DRAWING_KEYS = ("tokens", "source", "share", "sha256", "samples", "images", "rows", "roles")
_PUBLIC_OF_RECIPE = (
    *("export", "calibrator", "ladder", "kv_cache", "serve", "misfit", "roleless", "folds", "tiling"),
    *("roles", "names", "layers", "part", "scheme", "scale_encoding"),
)
_USUAL_SOURCE_FILE = re.compile(r"(adapter_)?(config\.json|model(-\d+-of-\d+)?\.safetensors)")
_CHANGED_RECIPE = re.compile(r"(\w+), with ([\w, ]+) changed")
# How those notes of a scoring begin that hold only figures and the names of modules.
_PUBLIC_SCORE_NOTES = re.compile(
    r"\d+% of the scoring text|The scores are not finite|The fixtures were skipped|The parts of |The block-FP8 scales"
)
_PATH_IN_TEXT = re.compile(r"""(^|[\s'"`(\[=])(~?/|[A-Za-z]:\\)[^\s/]""")


def public_manifest(manifest: Json, warnings: Iterable[str] = ()) -> Json:
    """The manifest for checkpoint/. `warnings` replace the full manifest's, and must come from `public_notes`."""
    source, settings = manifest["source"], manifest["settings"]
    calibration = manifest["calibration"]
    names = public_task_names(calibration["tasks"] if calibration else ())
    sections = {key: manifest[key] for key in _PUBLIC_SECTIONS if key in manifest} | {
        "recipe_name": manifest["recipe_name"] if manifest["recipe_name"] in shipped(RECIPES) else "custom",
        "recipe": _recipe(manifest["recipe"]),
        "settings": _settings(settings, source),
        "custom": manifest["custom"] and PRIVATE,
        "source": _source(source),
        "calibration": calibration and _calibration(calibration, names),
        "warnings": list(warnings),
        "modules": {name: _module(module, names) for name, module in manifest["modules"].items()},
    }
    return {key: sections[key] for key in manifest if key in sections}


def public_metrics(metrics: Json) -> Json:
    """The metrics for the model card, whose template picks among the rest of them."""
    return metrics | {
        "warnings": [],
        "eval": metrics["eval"] and _scoring(metrics["eval"]),
        "earlier_evals": [_scoring(result) for result in metrics.get("earlier_evals", ())],
    }


def public_notes(notes: Iterable[str], source: Files) -> list[str]:
    """Of notes about the model and the recipe, those that quote no path. An error's text may hold one."""
    folders = [origin.name for origin in source.origins if not origin.revision]
    return [note for note in notes if not _PATH_IN_TEXT.search(note) and not any(name in note for name in folders)]


def count_of_private(count: int) -> list[str]:
    """A note that stands in for those that are withheld, if any are."""
    return [f"Further notes ({count:,}) stay in the run's metrics.json, since they may be private."] if count else []


def public_task_names(names: Collection[str]) -> dict[str, str]:
    """Shipped names stay. Others are numbered in their alphabetical order, by which samples are dealt."""
    if all(name in _shipped_data_words() for name in names):
        return {name: name for name in names}
    return {name: f"task_{rank:0{len(str(len(names)))}}" for rank, name in enumerate(sorted(names), 1)}


def private_keys(content: Any, key: str) -> list[str]:
    """The dotted keys under `key` whose values were withheld."""
    if isinstance(content, dict):
        return [inner for name, value in content.items() for inner in private_keys(value, f"{key}.{name}")]
    return [key] if content == PRIVATE or (isinstance(content, list) and PRIVATE in content) else []


def _withheld(content: Any, public_keys: Collection[str], key: str = "") -> Any:
    """`content` with PRIVATE in place of all text, but for what lies under one of `public_keys`."""
    if isinstance(content, dict):
        return {name: _withheld(value, public_keys, name) for name, value in content.items()}
    if isinstance(content, list):
        return [_withheld(item, public_keys, key) for item in content]
    return PRIVATE if isinstance(content, str) and key not in public_keys else content


def _model_name(origin: Json) -> str:
    """Only a repository on the hub has a revision."""
    return str(origin["model"]) if origin["revision"] else PRIVATE


def _source(source: Json) -> Json:
    base = source.get("base")
    is_on_hub = bool((base or source)["revision"])
    files = {
        file if is_on_hub or _USUAL_SOURCE_FILE.fullmatch(file) else f"{PRIVATE} {number}": sha256
        for number, (file, sha256) in enumerate(source["files"].items(), 1)
    }
    public = {"model": _model_name(source), "revision": source["revision"], "files": files}
    return public | ({"base": {"model": _model_name(base), "revision": base["revision"]}} if base else {})


def _settings(settings: Json, source: Json) -> Json:
    public: Json = _withheld(settings, _PUBLIC_SETTINGS)
    for key, origin in (("model", source), ("base_model", source.get("base") or source)):
        if settings.get(key):
            public[key] = _model_name(origin)
    if tasks := settings["eval"].get("tasks"):
        public["eval"]["tasks"] = [PRIVATE if _is_own_task(task) else task for task in tasks]
    names = public_task_names(settings["data"]["tasks"])
    public["data"] = {"tasks": {names[name]: _task_settings(task) for name, task in settings["data"]["tasks"].items()}}
    return public


def _is_own_task(name: str) -> bool:
    """lm-eval takes a file, or else the name of a task that it ships."""
    return PurePath(name).suffix.lower() in YAML_SUFFIXES


def _task_settings(task: Json) -> Json:
    """The columns of the shipped hub sets are public, since anyone needs them to draw the same samples."""
    known = [key for key, value in task.items() if task["hub"] and str(value) in _shipped_data_words()]
    public: Json = _withheld(task, (*_PUBLIC_OF_TASK, *known))
    return public


def _recipe(recipe: Json) -> Json:
    public: Json = _withheld(recipe, _PUBLIC_OF_RECIPE)
    description = str(recipe.get("description", ""))
    changed = _CHANGED_RECIPE.fullmatch(description)
    is_derived = changed and changed[1] in shipped(RECIPES) and Recipe.model_fields.keys() >= {*changed[2].split(", ")}
    public["description"] = description if is_derived or description in _shipped_recipe_words() else ""
    is_shipped_demo = str(recipe.get("demo_model")) in _shipped_recipe_words()
    public["demo_model"] = recipe["demo_model"] if is_shipped_demo else Recipe.model_fields["demo_model"].default
    return public


def _calibration(calibration: Json, names: dict[str, str]) -> Json:
    public: Json = _withheld(calibration, ("sha256",))
    return public | {
        "tasks": {names[name]: _drawing(task) for name, task in calibration["tasks"].items()},
        "matrices_reached": {names[name]: count for name, count in calibration["matrices_reached"].items()},
    }


def _drawing(task: Json) -> Json:
    """What was drawn from one task. Unused columns are counted, and not named."""
    public: Json = _withheld({key: task[key] for key in _DRAWING_KEYS if key in task}, _PUBLIC_OF_DRAWING)
    if unused := task.get("unused"):
        cells = sum(unused.get("columns", {}).values())
        public["unused"] = {"columns": {PRIVATE: cells} if cells else {}, "by_template": unused.get("by_template", {})}
    return public


def _module(module: Json, names: dict[str, str]) -> Json:
    tokens = module.get("tokens")
    return (
        module | {"tokens": {names.get(task, PRIVATE): count for task, count in tokens.items()}} if tokens else module
    )


def _scoring(result: Json) -> Json:
    by_task = result["scores"]["tasks"]
    names = public_task_names(by_task)
    notes = [note for note in result["warnings"] if _PUBLIC_SCORE_NOTES.match(note)]
    public: Json = result | {
        "settings": {"data": result["settings"]["data"] and "private text"},
        "scores": result["scores"] | {"tasks": {names[name]: scores for name, scores in by_task.items()}},
        "warnings": notes + count_of_private(len(result["warnings"]) - len(notes)),
    }
    if "task_scores" in result and any(map(_is_own_task, result["settings"].get("tasks", ()))):
        del public["task_scores"]  # a task's file names the task, its metrics and its filters
        public["warnings"].append("The scores of private lm-eval tasks stay in the run's metrics.json.")
    return public


@cache
def _shipped_data_words() -> frozenset[str]:
    mixes = [yaml.safe_load(path.read_bytes())["tasks"] for path in shipped(CONF / "data").values()]
    columns = {value for tasks in mixes for task in tasks.values() for key, value in task.items() if "column" in key}
    return frozenset({SOLE_TASK, *columns, *(name for tasks in mixes for name in tasks)})


@cache
def _shipped_recipe_words() -> frozenset[str]:
    recipes = [yaml.safe_load(path.read_bytes()) for path in shipped(RECIPES).values()]
    return frozenset(recipe[key] for recipe in recipes for key in ("description", "demo_model") if key in recipe)
