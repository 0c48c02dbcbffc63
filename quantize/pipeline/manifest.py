"""manifest.json: what a checkpoint was made from, how, and what became of each tensor."""

import platform
from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from importlib.metadata import PackageNotFoundError, version

import torch

from quantize.config.settings import Settings
from quantize.engine.record import Record
from quantize.errors import QuantizeError
from quantize.jsonfile import Json, read_json
from quantize.pipeline.coverage import coverage
from quantize.planning.plan import Plan
from quantize.source.files import Files
from quantize.source.tensors import dtype_name

FILE = "manifest.json"
FORMAT_VERSION = 1
_PACKAGES = ("quantize-llm", "torch", "transformers", "tokenizers", "numba", "nvidia-modelopt", "safetensors")
_REQUIRED = {"recipe_name": str, "serve": list, "source": dict, "files": dict, "modules": dict, "settings": dict}


def build_manifest(
    settings: Settings,
    plan: Plan,
    record: Record,
    calibration: Json | None,
    source_hashes: dict[str, str],
    file_hashes: dict[str, str],
    warnings: Sequence[str],
    ranks: int,
) -> Json:
    files, base = plan.source.files, plan.source.files.origins[-1]
    return {
        "format_version": FORMAT_VERSION,
        "recipe_name": settings.recipe_name,
        "export": plan.export,
        "serve": list(plan.serve),
        "recipe": settings.recipe.model_dump(mode="json"),
        "settings": settings.model_dump(mode="json", exclude={"recipe", "recipe_name", "out", "overwrite", "custom"}),
        "custom": settings.custom and settings.custom["_target_"],  # its arguments might hold credentials
        "source": {
            "model": files.name,
            "revision": files.revision,
            "files": source_hashes,
        }
        | ({} if base is files else {"base": {"model": base.name, "revision": base.revision}}),
        "calibration": coverage(plan, record, calibration) if calibration else None,
        "versions": versions(),
        "machine": {
            "device": settings.device,
            "threads": torch.get_num_threads(),
            "ranks": ranks,
            "platform": platform.machine(),
        },
        "resumed_layers": record.resumed_layers,
        "parameters": plan.parameters,
        "warnings": list(warnings),
        "files": file_hashes,
        "kv_amax": {block: {"keys": keys, "values": values} for block, (keys, values) in record.kv_amax.items()},
        "tensors": _tensors(plan, record),
        "modules": {name: _module(plan, record, name) for name in plan.choices},
    }


def read_manifest(files: Files) -> Json | None:
    """None for a checkpoint that another tool made."""
    manifest = read_json(files.path(FILE)) if FILE in files.sizes else {}
    if "format_version" not in manifest or "recipe_name" not in manifest:
        return None
    if manifest["format_version"] != FORMAT_VERSION:
        raise QuantizeError(
            f"{FILE} in {files.name} has format_version {manifest['format_version']}, and this release reads "
            f"{FORMAT_VERSION}. Upgrade quantize."
        )
    for key, kind in _REQUIRED.items():
        if not isinstance(manifest.get(key), kind):
            raise QuantizeError(f"{FILE} in {files.name} has no valid {key!r}. Restore the file from its origin.")
    return manifest


@cache
def versions() -> Json:
    return {"python": platform.python_version()} | {name: _version(name) for name in _PACKAGES}


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _tensors(plan: Plan, record: Record) -> Json:
    tensors = {}
    for name, stored in {**plan.source.tensors, **plan.source.originals}.items():
        fate = plan.fates[name]
        entry = {"fate": fate.kind, "shape": list(stored.shape), "dtype": dtype_name(stored.dtype)}
        tensors[name] = entry | ({"reason": fate.reason} if fate.reason else {})
    rescaler = "smooth" if any(choice.chain.rescaler == "smooth" for choice in set(plan.choices.values())) else "AWQ"
    for name in record.rescaled:
        tensors[name] |= {"fate": "rescaled", "reason": f"{rescaler}'s factors are folded into it"}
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
