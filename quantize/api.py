"""The Python interface. A mistake in the input raises QuantizeError, and a failed check raises CheckError."""

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from quantize.config.compose import run_settings
from quantize.config.settings import Settings
from quantize.engine.model.resident import keep_decoded, load_into, load_resident
from quantize.errors import QuantizeError
from quantize.evaluation.verification import Validation, verify_checkpoint
from quantize.formats.registry import open_checkpoint
from quantize.inspection.modelopt_recipes import translate
from quantize.planning.plan import Plan
from quantize.records.files import read_manifest
from quantize.records.integrity import open_intact
from quantize.runs.preparing.custom import Custom
from quantize.runs.preparing.preparation import prepare, rehearse
from quantize.runs.running import Run, execute
from quantize.runs.workspace.machine import has_room_to_decode

__all__ = ["Plan", "Run", "Validation", "load", "plan", "run", "verify"]

PathLike = str | os.PathLike[str]


def run(
    recipe: PathLike,
    model: PathLike | torch.nn.Module | None = None,
    *,
    data: PathLike | None = None,
    tasks: Mapping[str, Callable[[Any], object]] | None = None,
    out: PathLike | None = None,
    overrides: Iterable[str] = (),
) -> Run:
    """Calibrate, quantize, write, verify and score. `overrides` are command-line strings, such as "eval=none".

    `model` may be a torch module, with `tasks` mapping each task's name to a function that runs the module on its data.
    """
    if isinstance(model, torch.nn.Module):
        return execute(_settings(overrides, recipe=recipe, data=data, out=out), Custom(model, tasks or {}))
    if tasks is not None:
        raise QuantizeError("tasks goes with a torch module as the model. For a checkpoint, give data.")
    finished = execute(_settings(overrides, recipe=recipe, model=model, data=data, out=out))
    finished.require_within_limit()
    return finished


def plan(recipe: PathLike, model: PathLike | torch.nn.Module | None = None, *, overrides: Iterable[str] = ()) -> Plan:
    """Return what `run` would write. Of a checkpoint's shards, only the headers are read."""
    if isinstance(model, torch.nn.Module):
        return prepare(_settings(overrides, recipe=recipe), Custom(model, {})).plan
    return rehearse(_settings(overrides, recipe=recipe, model=model)).plan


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


def _settings(overrides: Iterable[str], **named: PathLike | None) -> Settings:
    if isinstance(overrides, str):
        raise QuantizeError(f"overrides is a list of strings: write [{overrides!r}].")
    given = [f"{key}='{os.fspath(value)}'" for key, value in named.items() if value is not None]
    return run_settings([*given, *overrides], translate if "model" in named else None)
