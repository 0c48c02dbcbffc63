"""The Python interface. A mistake in the input raises QuantizeError, and a failed check raises CheckError."""

import os
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from quantize.config.compose import advice_settings, run_settings, scoring_settings
from quantize.config.text import user_path
from quantize.engine.model.resident import keep_decoded, load_into, load_resident
from quantize.errors import QuantizeError
from quantize.evaluation.verification import Validation, verify_checkpoint
from quantize.formats.registry import open_checkpoint
from quantize.inspection.translation import translate
from quantize.jsonfile import Json
from quantize.planning.plan import Plan
from quantize.records.files import read_manifest
from quantize.records.integrity import open_intact
from quantize.report import rows
from quantize.report.comparison import grouped
from quantize.report.comparison_files import records
from quantize.runs.preparing import advising
from quantize.runs.preparing.calls import Data, Model, Overrides, PathLike, Recipe, calling
from quantize.runs.preparing.preparation import prepare, rehearse
from quantize.runs.running import Run, execute
from quantize.runs.scoring.comparing import score_together
from quantize.runs.scoring.finished import finished_runs, read_entry
from quantize.runs.workspace.machine import has_room_to_decode

__all__ = ["Plan", "Run", "Validation", "advise", "compare", "load", "plan", "run", "verify"]

Tasks = Mapping[str, Callable[[Any], object]]


def run(
    recipe: Recipe,
    model: Model | None = None,
    *,
    tokenizer: Any = None,
    data: Data | None = None,
    eval_data: Data | None = None,
    tasks: Tasks | None = None,
    out: PathLike | None = None,
    overrides: Overrides = (),
) -> Run:
    """Calibrate, quantize, write, verify and score.

    `recipe` is a name, a path, or a mapping with the content of a recipe's file.
    `model` is a path, a hub id, or a transformers or PEFT model with its `tokenizer`, which is left as it was.
    `data` calibrates and `eval_data` scores. Each is a path, a list of rows, a Dataset or an IterableDataset.
    `overrides` are the command line's keys, as {"eval": "none"} or as ["eval=none"].
    Any torch module is a custom model if `tasks` maps each task's name to a function that runs the module on its data.
    """
    with calling(overrides, model, tokenizer, tasks, recipe=recipe, data=data, eval_data=eval_data, out=out) as call:
        finished = execute(run_settings(call.arguments, None if call.custom else translate), call.custom)
    finished.require_within_limit()
    return finished


def plan(
    recipe: Recipe,
    model: Model | None = None,
    *,
    tokenizer: Any = None,
    data: Data | None = None,
    tasks: Tasks | None = None,
    overrides: Overrides = (),
) -> Plan:
    """Return what `run` would write. Of a checkpoint's shards, only the headers are read."""
    with calling(overrides, model, tokenizer, tasks, recipe=recipe, data=data) as call:
        settings = run_settings(call.arguments, None if call.custom else translate)
        return (prepare(settings, call.custom) if call.custom else rehearse(settings)).plan


def advise(model: Model, hardware: str, *, tokenizer: Any = None, overrides: Overrides = ()) -> list[Json]:
    """Return a row for each recipe that is worth running for this model on that hardware, as `quantize advise` does."""
    with calling(overrides, model, tokenizer, hardware=hardware) as call:
        call.refuse_custom("advise")
        found = advising.advise(advice_settings(call.arguments))["recipes"]
    # No command line can name a model in memory.
    return [row | {"command": None} for row in found] if isinstance(model, torch.nn.Module) else found


def compare(
    *runs: Run | PathLike,
    model: Model | None = None,
    tokenizer: Any = None,
    eval_data: Data | None = None,
    overrides: Overrides = (),
) -> list[Json]:
    """Return a row for each run, from its records. Nothing is written.

    With any keyword, `runs` may be anyone's checkpoints, which are scored afresh on the same tokens against `model`.
    """
    paths = [run.checkpoint if isinstance(run, Run) else run for run in runs]
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise QuantizeError(
            "compare takes runs or their folders, one by one: compare(first, second), or compare(*runs)."
        )
    with calling(overrides, model, tokenizer, eval_data=eval_data) as call:
        call.refuse_custom("compare")
        if call.arguments:
            result = score_together([os.fspath(path) for path in paths], scoring_settings(call.arguments))
            found, notes = rows.of_checkpoints(result), result["warnings"]
        else:
            folders, notes = finished_runs([user_path(os.fspath(path)) for path in paths])
            found = records(grouped(list(map(read_entry, folders))))
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return found


def verify(checkpoint: PathLike, *, trust_remote_code: bool = False) -> Validation:
    """Check a quantized checkpoint, or a run's folder, from its files alone. Nothing is written."""
    opened = open_checkpoint(os.fspath(checkpoint))
    return verify_checkpoint(opened, read_manifest(opened.weights.files), trust_remote_code)


def load(
    checkpoint: PathLike,
    *,
    into: torch.nn.Module | None = None,
    device: str | torch.device = "cpu",
    trust_remote_code: bool = False,
) -> torch.nn.Module:
    """Load a model that keeps its weights packed, and rounds activations and KV as they will be served.

    It is a transformers model, or else `into`: a module of your own, with the names of the one that was quantized.
    Weights and configs that differ from the checkpoint's manifest raise CheckError.
    """
    opened, _ = open_intact(os.fspath(checkpoint))
    weights, device = opened.weights, torch.device(device)
    model = load_resident(weights, device, trust_remote_code) if into is None else load_into(weights, into).to(device)
    if has_room_to_decode(weights, device):
        keep_decoded(model, device)
    return model
