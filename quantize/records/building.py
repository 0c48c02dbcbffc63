"""Builds a run's manifest from its plan and from what the engine measured."""

import platform
from contextlib import suppress
from dataclasses import asdict
from functools import cache
from importlib.metadata import PackageNotFoundError, version

import torch

from quantize.config.settings import Settings
from quantize.config.text import user_path
from quantize.engine.record import Record
from quantize.jsonfile import Json
from quantize.planning.plan import Plan
from quantize.records.manifest import Manifest
from quantize.records.notes import FEW_TOKENS, expert_tokens
from quantize.records.section import FORMAT_VERSION
from quantize.source.adapter_files import base_name
from quantize.source.tensors import dtype_name

_PACKAGES = ("quantize-llm", "torch", "transformers", "tokenizers", "numba", "nvidia-modelopt", "safetensors")


def build_manifest(
    settings: Settings,
    plan: Plan,
    record: Record,
    calibration: Json | None,
    source_hashes: dict[str, str],
    file_hashes: dict[str, str],
    warnings: list[str],
    ranks: int,
) -> Manifest:
    files, base = plan.source.files, plan.source.files.origins[-1]
    source: Json = {"model": files.name, "revision": files.revision, "files": source_hashes}
    if len(files.origins) > 1:
        source["base"] = {"model": base_name(files), "revision": base.revision}
    threads = torch.get_num_threads()
    content = {
        "format_version": FORMAT_VERSION,
        "recipe_name": settings.recipe_name,
        "export": plan.export,
        "serve": list(plan.serve),
        "run_options": list(plan.invocation.options),
        "recipe": settings.recipe.model_dump(mode="json"),
        "settings": _settings(settings),
        "custom": settings.custom["_target_"] if settings.custom else None,  # its arguments might hold credentials
        "source": source,
        "calibration": _calibration(plan, record, calibration) if calibration else None,
        "imatrix_sha256": plan.importance and plan.importance.sha256,
        "tuning": record.tuning and {key: value for key, value in asdict(record.tuning).items() if key != "tensors"},
        "versions": versions(),
        "machine": {"device": settings.device, "threads": threads, "ranks": ranks, "platform": platform.machine()},
        "resumed_layers": record.resumed_layers,
        "parameters": plan.parameters,
        "warnings": warnings,
        "files": file_hashes,
        "kv_amax": {block: {"keys": keys, "values": values} for block, (keys, values) in record.kv_amax.items()},
        "tensors": _tensors(plan, record),
        "modules": {name: _module(plan, record, name) for name in plan.choices},
    }
    return Manifest.model_validate(content)


@cache
def versions() -> Json:
    installed = {"python": platform.python_version()} | dict.fromkeys(_PACKAGES)
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            installed[package] = version(package)
    return installed


def _settings(settings: Settings) -> Json:
    content = settings.model_dump(mode="json", exclude={"recipe", "recipe_name", "out", "overwrite", "custom"})
    for task in content["data"]["tasks"].values():  # absolute, so that the run can be reproduced from any folder
        task["path"] = task["path"] and str(user_path(task["path"]).absolute())
    return content


def _calibration(plan: Plan, record: Record, data: Json) -> Json:
    """Add to the record of the calibration data how many matrices and experts it reached."""
    seen = [module.tokens for module in record.modules.values() if module.tokens]
    counts = {name: [tokens[name] for tokens in seen if name in tokens] for name in data["tasks"]}
    # Only the matrices can tell how many tokens a user's own loop has fed.
    tasks = {name: {"tokens": {"used": max(counts[name], default=0)}} | task for name, task in data["tasks"].items()}
    experts = expert_tokens(plan, record)
    return data | {
        "tasks": tasks,
        "matrices": len(record.modules),
        "matrices_reached": {name: len(counts[name]) for name in tasks},
        "experts": len(experts),
        "experts_with_few_tokens": {name: count for name, count in experts.items() if count < FEW_TOKENS},
    }


def _tensors(plan: Plan, record: Record) -> Json:
    tensors = {}
    for name, stored in {**plan.source.tensors, **plan.source.originals}.items():
        fate = plan.fates[name]
        entry = {"fate": fate.kind, "shape": list(stored.shape), "dtype": dtype_name(stored.dtype)}
        tensors[name] = entry | ({"reason": fate.reason} if fate.reason else {})
    rescaler = "smooth" if any(choice.chain.rescaler == "smooth" for choice in plan.distinct_choices) else "AWQ"
    for name in record.rescaled:
        tensors[name] |= {"fate": "rescaled", "reason": f"{rescaler}'s factors are folded into it"}
    for name in record.tuning.tensors if record.tuning else ():
        tensors[name] |= {"fate": "tuned", "reason": "recipe.tune has trained it"}
    for name, choice in plan.choices.items():
        entry = tensors[plan.source.matrices[name].tensor]
        for key, value in (("scheme", choice.scheme.label), ("calibrator", record.modules[name].calibrator)):
            if entry["fate"] == "quantized":  # the matrices of one stack may differ
                entry[key] = value if entry.get(key, value) == value else "mixed"
    return tensors


def _module(plan: Plan, record: Record, name: str) -> Json:
    matrix, choice = plan.source.matrices[name], plan.choices[name]
    entry = {
        "tensor": matrix.tensor,
        "shape": list(matrix.shape),
        "role": matrix.role,
        "part": matrix.part,
        "layer": matrix.layer,
        "rule": choice.rule,
        "scheme": choice.scheme.label,
        "scale_encoding": choice.scale_encoding,
    }
    return {key: value for key, value in (entry | asdict(record.modules[name])).items() if value is not None}
