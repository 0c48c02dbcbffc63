"""Describes a safetensors checkpoint from its configs and headers, so that nothing large is downloaded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from quantize.errors import QuantizeError
from quantize.formats.description import Description, Storage, fault_at
from quantize.jsonfile import Json
from quantize.source.files import Files
from quantize.source.headers import read_headers
from quantize.source.tensors import Stored, dtype_name

_CODES = ("weight_packed", "qweight", "W_q")
_UNDECLARED = Storage("undeclared")

Declare = Callable[[Files, Json, Sequence[str]], Description]  # see `Format.declared`


def describe_safetensors(files: Files, config: Json, kind: str, declare: Declare) -> Description:
    """Set what the config declares beside what the headers show."""
    stored = read_headers(files)
    quantized, plain = _modules(stored)
    try:
        declared = declare(files, config, quantized)
    except (TypeError, AttributeError) as error:
        raise QuantizeError(f"The quantization config of {files.name} is malformed ({error}).") from error
    entries = {name: declared.entry_of(name) for name in quantized}
    modules = {name: declared.modules.get(entries[name] or "") or declared.default or _UNDECLARED for name in quantized}
    undeclared = (name for name, storage in modules.items() if storage is _UNDECLARED)
    covered = set(entries.values())
    unstored = (name for name in declared.modules if name not in covered)
    is_cast = declared.kv_cache in ("fp8", "nvfp4") and not any(name.endswith(".k_scale") for name in stored)
    return replace(
        declared,
        origin=files.name,
        kind=f"checkpoint ({kind})" if quantized or declared.export else "checkpoint (not quantized)",
        modules=modules,
        plain=plain,
        default=None,
        excluded=(),
        kv_cache=f"{declared.kv_cache}_cast" if is_cast else declared.kv_cache,
        counts=file_counts(files, stored),
        tensors={name: (tensor.shape, dtype_name(tensor.dtype)) for name, tensor in stored.items()},
        suspects=(
            *declared.suspects,
            *fault_at(undeclared, "stored quantized, but the config gives it no scheme"),
            *fault_at(unstored, "quantized according to the config, but not stored so"),
        ),
        config=config,
        stored=stored,
    )


def file_counts(files: Files, stored: Mapping[str, Stored]) -> dict[str, int]:
    shards = {tensor.file for tensor in stored.values()}
    return {"tensors": len(stored), "shards": len(shards), "bytes": sum(files.sizes[shard] for shard in shards)}


def _modules(stored: Mapping[str, Stored]) -> tuple[list[str], tuple[str, ...]]:
    """Return the names of the quantized modules, and of the other matrices. A stack of experts counts as one."""
    quantized, plain = list[str](), list[str]()
    for name, tensor in stored.items():
        module, _, leaf = name.rpartition(".")
        is_codes = tensor.dtype.itemsize == 1 or not tensor.dtype.is_floating_point
        if leaf in _CODES or (leaf == "weight" and is_codes):
            quantized.append(module)
        elif name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            (quantized if is_codes else plain).append(name)
        elif name.endswith("_proj_blocks"):
            quantized.append(name.removesuffix("_blocks"))
        elif leaf == "weight" and len(tensor.shape) > 1:
            plain.append(module)
    return quantized, tuple(plain)
