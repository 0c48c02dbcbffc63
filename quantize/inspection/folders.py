"""A checkpoint, described from its configs and headers. No tensor is read, so nothing large is downloaded."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from quantize.errors import QuantizeError, some
from quantize.formats import fp8, sinq, state_dict
from quantize.formats.compressed_tensors import config as compressed
from quantize.formats.modelopt import config as modelopt
from quantize.formats.modelopt.state import SUMMARY
from quantize.formats.registry import EXPORTS
from quantize.inspection import records
from quantize.inspection.description import NONE, Description, Storage
from quantize.inspection.dump import read_dump
from quantize.inspection.text import read_published
from quantize.jsonfile import Json, read_json
from quantize.module_names import condense
from quantize.source.files import Files, HubFiles
from quantize.source.headers import read_headers
from quantize.source.tensors import Stored, dtype_name

_CODES = ("weight_packed", "qweight", "W_q")
_UNDECLARED = Storage("undeclared")

Declared = tuple[Description, Callable[[str], Storage | None]]


def read_folder(files: Files) -> Description:
    stored = read_headers(files)
    config = read_json(files.path("config.json")) if "config.json" in files.sizes else {}
    packed, plain = _modules(stored)
    try:
        said, storage_of = _declared(files, config, packed)
        modules = {name: storage_of(name) or _UNDECLARED for name in packed}
    except (TypeError, AttributeError) as error:
        raise QuantizeError(f"The quantization config of {files.name} is malformed ({error}).") from error
    covered = {said.entry_of(name) for name in packed}
    faults = {
        "stored quantized, but the config gives it no scheme": [n for n, s in modules.items() if s is _UNDECLARED],
        "quantized according to the config, but not stored so": [name for name in said.modules if name not in covered],
    }
    suspects = [f"{some(condense(names))}: {fault}" for fault, names in faults.items() if names]
    try:
        dump = _dump(files)
    except QuantizeError as error:
        dump, suspects = None, [*suspects, str(error)]
    is_cast = said.kv_cache in ("fp8", "nvfp4") and not any(name.endswith(".k_scale") for name in stored)
    shards = {tensor.file for tensor in stored.values()}
    return replace(
        said,
        origin=files.name,
        kind=f"checkpoint ({said.export})" if said.export else said.kind,
        modules=modules,
        plain=plain,
        default=None,
        excluded=(),
        kv_cache=f"{said.kv_cache}_cast" if is_cast else said.kv_cache,
        counts={"tensors": len(stored), "shards": len(shards), "bytes": sum(files.sizes[shard] for shard in shards)},
        tensors={name: (tensor.shape, dtype_name(tensor.dtype)) for name, tensor in stored.items()},
        ranges=dump.ranges if dump else {},
        suspects=(*said.suspects, *suspects, *(dump.suspects if dump else ())),
        untold=() if said.export == "modelopt" else said.untold,
        config=config,
        stored=stored,
        dump=dump,
    )


def _modules(stored: Mapping[str, Stored]) -> tuple[list[str], tuple[str, ...]]:
    packed, plain = [], []
    for name, tensor in stored.items():
        module, _, leaf = name.rpartition(".")
        is_codes = tensor.dtype.itemsize == 1 or not tensor.dtype.is_floating_point
        if leaf in _CODES or (leaf == "weight" and is_codes):
            packed.append(module)
        elif name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            plain.append(name)
        elif name.endswith("_proj_blocks"):
            packed.append(name.removesuffix("_blocks"))
        elif leaf == "weight" and len(tensor.shape) > 1:
            plain.append(module)
    return packed, tuple(plain)


def _declared(files: Files, config: Json, packed: list[str]) -> Declared:
    export = next((name for name, kind in EXPORTS.items() if kind.recognises(files, config)), None)
    if export == "mlx":
        return _mlx(files, config["quantization"])
    if export == "compressed_tensors":
        return _compressed(files, config["quantization_config"], packed)
    if export == "modelopt":
        said = records.read_modelopt(next(iter(modelopt.declarations(files, config).values())).content, files.name)
        is_flat = modelopt.FILE in files.sizes and "quant_algo" in read_json(files.path(modelopt.FILE))
        said = replace(said, export_options={"config_style": "flat"} if is_flat else {})
    elif export == "fp8" and (scheme := fp8.declared_scheme(config["quantization_config"])):
        is_even = config["quantization_config"].get("scale_fmt") == "ue8m0"
        said = Description(
            files.name, "", export, {}, default=Storage.of(scheme), recipe={"power_of_two_scales": is_even}
        )
    elif export == "sinq":
        said = records.read_sinq(read_json(files.path(sinq.META)), f"{sinq.META} in {files.name}")
    elif export == "state_dict":
        said = records.read_state_dict(read_json(files.path(state_dict.META)), f"{state_dict.META} in {files.name}")
    elif packed:
        method = (config.get("quantization_config") or {}).get("quant_method", "unknown")
        said = Description(files.name, f"checkpoint ({method})", None, {}, default=Storage(f"quant_method {method}"))
    else:
        said = Description(files.name, "checkpoint (not quantized)", None, {})
    return said, lambda name: said.modules.get(said.entry_of(name) or "", said.default)


def _mlx(files: Files, section: Json) -> Declared:
    def storage(entry: Json) -> Storage:
        found = records.weights_only(entry.get("mode", "affine"), entry.get("bits"), entry.get("group_size"))
        return Storage(f"{found.format} with global_scale") if entry.get("global_scale") else found

    overrides = {name: storage(entry) for name, entry in section.items() if isinstance(entry, dict)}
    return Description(files.name, "", "mlx", overrides), lambda name: overrides.get(name) or storage(section)


def _compressed(files: Files, section: Json, packed: list[str]) -> Declared:
    declared = compressed.read(section, files.name, packed)
    said = Description(files.name, "", "compressed_tensors", {}, kv_cache="fp8" if declared.kv_cache else NONE)
    return said, lambda name: Storage.of(scheme) if (scheme := declared.scheme_of(name)) else None


def _dump(files: Files) -> Description | None:
    for name in (SUMMARY, f".{SUMMARY}"):  # ModelOpt hides its own, and a folder's listing leaves that out
        if name in files.sizes or (not isinstance(files, HubFiles) and files.path(name).is_file()):
            return read_dump(read_published(files.path(name)), f"{name} in {files.name}")
    return None
