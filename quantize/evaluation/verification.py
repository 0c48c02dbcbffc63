"""Structural checks of a quantized checkpoint: every byte hashed, every module decoded, every parameter placed."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from quantize.engine.model.architecture import UnknownArchitectureError
from quantize.engine.model.meta_model import MetaModel
from quantize.errors import QuantizeError, some
from quantize.evaluation.requantizing import requantizing_warnings
from quantize.formats.base import Checkpoint
from quantize.jsonfile import Json
from quantize.module_names import condense
from quantize.records.manifest import Manifest
from quantize.records.section import FORMAT_VERSION
from quantize.serving import Assignment, verdicts
from quantize.source.listed import differing_files
from quantize.source.scan import Scan, scan
from quantize.source.tensors import dtype_name, peak
from quantize.source.weights import Packed, Weights
from quantize.workers import ONE_PROCESS, Advance, Workers

_READER = "quantize's reader, into the stock transformers architecture"


@dataclass(frozen=True)
class Validation:
    """The outcome of `quantize.verify`. `report` is what validation.json holds."""

    errors: tuple[str, ...]
    warnings: tuple[str, ...]
    report: Json

    @property
    def ok(self) -> bool:
        return not self.errors


@dataclass(frozen=True)
class Values:
    stored: Scan
    faults: dict[str, str | None]  # by quantized module


def read_values(weights: Weights, workers: Workers = ONE_PROCESS) -> Values:
    """Hash every file and decode every module. This is the part of verification that ranks share."""
    stored, modules = scan(weights, "Reading the files back", workers), list(weights.packed.values())
    faults = workers.map("Decoding every matrix", _fault, modules, lambda module: math.prod(module.shape))
    return Values(stored, dict(zip(weights.packed, faults, strict=True)))


def _fault(module: Packed, advance: Advance) -> str | None:
    advance(math.prod(module.shape))
    try:
        quantized = module.load()
        if quantized.tensor_scale is not None and not quantized.tensor_scale > 0:
            return "its tensor scale is not positive"
        return None if math.isfinite(peak(quantized.dequantize())) else "it decodes to NaN or infinite values"
    except ValueError as error:
        return f"it cannot be decoded: {error.__cause__ or error}"


def verify_checkpoint(
    checkpoint: Checkpoint, manifest: Manifest | None, trust_remote_code: bool = False, values: Values | None = None
) -> Validation:
    """Check a checkpoint. With a manifest, it must hold the listed files, and suit the engines under `serve`."""
    weights, format = checkpoint.weights, checkpoint.format
    errors, warnings = [*checkpoint.problems], []
    values = values or read_values(weights)
    scanned = values.stored
    if damaged := scanned.damaged:
        errors.append(f"{some(condense(damaged))}: holds NaN or infinite values")
    modules, undecodable = _modules(checkpoint, values)
    errors += [*undecodable, *_stray_files(weights)]
    side_files = {file: weights.files.sha256(file) for file in weights.files.side_files()}
    if manifest:
        errors += _against_manifest(checkpoint, scanned, manifest)

    reloaded = None
    serving = {}
    backend = f"{_READER}; no serving engine was run"
    if not checkpoint.problems:  # modules that could not be read would only be reported again, as missing
        errors += format.audit(checkpoint)
        try:
            MetaModel(weights, trust_remote_code=trust_remote_code)
            reloaded = True
        except UnknownArchitectureError as error:
            warnings.append(f"The strict reload was skipped. {error}")
        except QuantizeError as error:
            reloaded = False
            errors.append(str(error))
        if native := format.native(weights):
            faults = list(native.reload())
            errors += faults
            reloaded = reloaded is not False and not faults
            backend = f"{native.name}: {native.checks}. Every row: {_READER}"
        elif format.native_package:
            backend = f"{_READER}; {format.native_package} is not installed, so it was not run"
        serving = verdicts(assignment_in(checkpoint), manifest.settings.tp if manifest else None)
        warnings += requantizing_warnings(weights, manifest)
        for engine in manifest.serve if manifest else format.default_serve:
            if engine not in serving:
                errors.append(f"The manifest names {engine!r}, which does not serve the {format.name} export")
            elif serving[engine].status == "no":
                errors += [f"{engine} cannot serve this: {reason}" for reason in serving[engine].reasons]

    kinds = {(module["mode"], module["bits"], module["group_size"]) for module in modules}
    common_kind = kinds.pop() if len(kinds) == 1 else ("mixed", None, None)
    mode, bits, group_size = format.declared_mode(weights) or common_kind
    report = {
        "format_version": FORMAT_VERSION,
        "key": manifest.recipe_name if manifest else mode,
        "export": format.name,
        "mode": mode,
        "bits": bits,
        "group_size": group_size,
        **({"kv_cache": weights.kv_format} if weights.kv_scales else {}),
        "scope": "Every stored tensor and decoded module is checked. The test prompts are no benchmark.",
        "backend": backend,
        "ok": not errors,
        "errors": errors,
        "warnings": warnings,
        "serving": {engine: verdict.as_json() for engine, verdict in serving.items()},
        "files": [
            {"file": file, "bytes": weights.files.sizes[file], "sha256": sha} for file, sha in scanned.hashes.items()
        ],
        "weight_bytes": sum(weights.files.sizes[file] for file in scanned.hashes),
        "all_stored_floating_values_finite": all(map(math.isfinite, scanned.peaks.values())),
        "all_dequantized_values_finite": all(module["all_dequantized_values_finite"] for module in modules),
        "strict_stock_reload": reloaded,
        "tokenizer_source_files": side_files,
        "tensor_checks": [_tensor_check(weights, scanned, name) for name in weights.stored],
        "quantized_modules": modules,
    }
    return Validation(tuple(errors), tuple(warnings), report)


def assignment_in(checkpoint: Checkpoint) -> Assignment:
    weights = checkpoint.weights
    schemes = {name: module.scheme for name, module in weights.packed.items()}
    encoded = frozenset(name for name, module in weights.packed.items() if module.scale_encoding)
    is_scaled = any(scales != (1.0, 1.0) for scales in weights.kv_scales.values())
    return Assignment(
        checkpoint.format.name, weights, schemes, encoded, bool(weights.kv_scales), is_scaled, weights.kv_format
    )


def _tensor_check(weights: Weights, scanned: Scan, name: str) -> Json:
    tensor = weights.stored[name]
    check: Json = {"name": name, "shape": list(tensor.shape), "dtype": dtype_name(tensor.dtype)}
    return check | ({"all_stored_values_finite": math.isfinite(scanned.peaks[name])} if name in scanned.peaks else {})


def _modules(checkpoint: Checkpoint, values: Values) -> tuple[list[Json], list[str]]:
    """Return an entry for each module as it is stored (a stack of experts is one), and the errors among them."""
    weights, format = checkpoint.weights, checkpoint.format
    modules: dict[str, Json] = {}
    faults = defaultdict(list)
    for name, module in weights.packed.items():
        if fault := values.faults[name]:
            faults[fault].append(name)
        scheme, stored = module.scheme, format.stored_module(weights, name)
        unchecked = {
            "module": stored,
            "mode": format.mode(scheme),
            "bits": scheme.bits,
            "group_size": scheme.block if scheme.block > 1 else None,
            "rows_checked": 0,
            "columns": module.shape[1],
            "all_dequantized_values_finite": True,
        }
        entry = modules.setdefault(stored, unchecked)
        entry["rows_checked"] += module.shape[0]
        entry["all_dequantized_values_finite"] &= not fault
    if not modules:
        return [], ["It holds no quantized module that can be read."]
    return list(modules.values()), [f"{some(condense(names))}: {fault}" for fault, names in faults.items()]


def _stray_files(weights: Weights) -> Iterator[str]:
    shards = set(weights.shards)
    top = (file for file in weights.files.sizes if file.startswith("model") and file.endswith(".safetensors"))
    if stray := [file for file in top if file not in shards]:
        yield f"{some(stray)}: not in the index, yet some loaders read every shard in the folder"


def _against_manifest(checkpoint: Checkpoint, scanned: Scan, manifest: Manifest) -> Iterator[str]:
    weights, files = checkpoint.weights, checkpoint.weights.files
    listed = manifest.files
    for file in differing_files(files, listed, None, lambda file: scanned.hashes.get(file) or files.sha256(file)):
        if file not in files.sizes:
            yield f"{file} is in the manifest but not in the folder"
        elif file in listed or file in scanned.hashes:
            yield f"{file} has changed since it was written: its SHA-256 is not the manifest's"
        else:
            yield f"{file} is not in the manifest, yet loaders would read it"
    held = partial(checkpoint.format.stored_module, weights)
    planned = Counter((held(name), module.scheme) for name, module in manifest.modules.items())
    stored = Counter((held(name), module.scheme.label) for name, module in weights.packed.items())
    unplanned = (entry for entry in stored - planned if entry[1] != "f16")  # a copy in float16 reads as that scheme
    if differing := sorted({name for name, _ in (*(planned - stored), *unplanned)}):
        yield f"{some(condense(differing))}: not stored in the scheme that the manifest gives"
