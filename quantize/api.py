"""The Python interface. A mistake in the input raises QuantizeError, and a failed check raises CheckError."""

import os
from collections.abc import Iterable

import torch

from quantize.check.verification import Validation, verify_checkpoint
from quantize.config.compose import run_settings
from quantize.config.settings import Settings
from quantize.engine.resident import load_resident
from quantize.errors import CheckError, QuantizeError
from quantize.export.registry import open_checkpoint
from quantize.pipeline.manifest import read_manifest
from quantize.pipeline.running import Run, execute, prepare
from quantize.planning.plan import Plan

__all__ = ["Plan", "Run", "Validation", "load", "plan", "run", "verify"]

PathLike = str | os.PathLike[str]


def run(
    recipe: PathLike,
    model: PathLike | None = None,
    *,
    data: PathLike | None = None,
    out: PathLike | None = None,
    overrides: Iterable[str] = (),
) -> Run:
    """Calibrate, quantize, write, verify and score. `overrides` are command-line strings, such as "eval=none"."""
    return execute(_settings(overrides, recipe=recipe, model=model, data=data, out=out))


def plan(recipe: PathLike, model: PathLike | None = None, *, overrides: Iterable[str] = ()) -> Plan:
    """What `run` would write. Only config.json and the safetensors headers are read."""
    return prepare(_settings(overrides, recipe=recipe, model=model))[0]


def verify(checkpoint: PathLike, *, trust_remote_code: bool = False) -> Validation:
    """Check a quantized checkpoint, or a run's folder, from its files alone. Nothing is written."""
    opened = open_checkpoint(os.fspath(checkpoint))
    return verify_checkpoint(opened, read_manifest(opened.weights.files), trust_remote_code)


def load(
    checkpoint: PathLike, *, device: str | torch.device = "cpu", trust_remote_code: bool = False
) -> torch.nn.Module:
    """A transformers model that keeps its weights packed, and rounds activations and KV as they will be served."""
    opened = open_checkpoint(os.fspath(checkpoint))
    if opened.problems:
        raise CheckError("\n".join(opened.problems))
    return load_resident(opened.weights, torch.device(device), trust_remote_code)


def _settings(overrides: Iterable[str], **named: PathLike | None) -> Settings:
    if isinstance(overrides, str):
        raise QuantizeError(f"overrides is a list of strings: write [{overrides!r}].")
    given = [f"{key}='{os.fspath(value)}'" for key, value in named.items() if value is not None]
    return run_settings([*given, *overrides])
