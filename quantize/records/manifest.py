"""manifest.json: what a checkpoint was made from, how, and what became of each tensor.

The checkpoint holds the public part. The full manifest, with the user's paths and names, lies in the run's folder.
"""

import platform
from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from quantize.config.settings import Settings
from quantize.engine.record import Record
from quantize.errors import QuantizeError
from quantize.jsonfile import Json, file_sha256, read_json, write_json
from quantize.planning.plan import Plan
from quantize.progress import log
from quantize.records.coverage import coverage
from quantize.records.manifest_shape import require_shape
from quantize.records.public import PRIVATE
from quantize.source.files import Files
from quantize.source.tensors import dtype_name

FILE = "manifest.json"
PRIVATE_FILE = "private_manifest.json"
FORMAT_VERSION = 1
_PUBLIC_HASH = "public_manifest_sha256"
_PACKAGES = ("quantize-llm", "torch", "transformers", "tokenizers", "numba", "nvidia-modelopt", "safetensors")
# Other tools write a manifest.json too. One that has two of these keys is ours, however damaged.
_OUR_KEYS = {"recipe_name", "serve", "modules", "machine", "kv_amax", "resumed_layers"}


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
        "settings": _settings(settings),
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


def write_manifests(checkpoint: Path, full: Json, public: Json) -> None:
    """The full manifest goes beside the checkpoint, with a hash that ties it to the public one."""
    write_json(checkpoint / FILE, public)
    write_json(checkpoint.parent / PRIVATE_FILE, full | {_PUBLIC_HASH: file_sha256(checkpoint / FILE)})


def read_manifest(files: Files) -> Json | None:
    """The full manifest of a checkpoint that lies in its run, or else the one that it holds.

    None for a checkpoint that another tool made.
    """
    if FILE not in files.sizes:
        return None
    return _read(files.path(FILE), f"{FILE} in {files.name}")


def manifest_of(checkpoint: Path) -> Json:
    """Like `read_manifest`, for the checkpoint in a run's folder, which must have one."""
    if (manifest := _read(checkpoint / FILE, str(checkpoint / FILE))) is None:
        raise QuantizeError(f"{checkpoint / FILE} is not the manifest of a run. Restore the file from its origin.")
    return manifest


def names_its_source(manifest: Json) -> bool:
    """Whether the source can be opened from what the manifest says."""
    return PRIVATE not in (manifest["source"]["model"], manifest["settings"].get("base_model"))


def _read(path: Path, origin: str) -> Json | None:
    manifest, private = read_json(path), path.parent.parent / PRIVATE_FILE
    is_in_run = path.parent.name == "checkpoint" and private.is_file()
    if len(_OUR_KEYS & manifest.keys()) < 2 and not is_in_run:
        return None
    if isinstance(written := manifest.get("format_version"), int) and written != FORMAT_VERSION:
        raise QuantizeError(
            f"{origin} has format_version {written}, and this release reads {FORMAT_VERSION}. Upgrade quantize."
        )
    require_shape(manifest, origin)
    if not is_in_run:
        return manifest
    try:
        full = read_json(private)
        require_shape(full, str(private))
    except QuantizeError as error:  # the checkpoint is whole without it
        log.warning("%s Until then, the run's local model and data are not known.", error)
        return manifest
    return full if full.pop(_PUBLIC_HASH, None) == file_sha256(path) else manifest


@cache
def versions() -> Json:
    return {"python": platform.python_version()} | {name: _version(name) for name in _PACKAGES}


def _version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:
        return None


def _settings(settings: Settings) -> Json:
    """The data's paths are made absolute, so that the run can be reproduced from any folder."""
    content = settings.model_dump(mode="json", exclude={"recipe", "recipe_name", "out", "overwrite", "custom"})
    for task in content["data"]["tasks"].values():
        task["path"] = task["path"] and str(Path(task["path"]).expanduser().absolute())
    return content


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
