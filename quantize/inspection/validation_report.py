"""Describes a model from a validation report: our validation.json, or the one that some MLX releases come with."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from calibrators.formats import SCHEMES
from calibrators.formats.ggml import Ggml
from quantize.config.base import validate
from quantize.formats.description import NONE, PACKED_SCALES, Description, FileSection, Storage, fault_at
from quantize.formats.layouts.packed import CSF_NAMES
from quantize.formats.mlx import configs
from quantize.jsonfile import Json

_WITH_ACTIVATIONS = ("modelopt", "compressed_tensors", "fp8")  # the exports whose schemes may round inputs


class _Module(FileSection):
    module: str
    mode: str
    bits: int
    group_size: int | None = None
    all_dequantized_values_finite: bool = True


class _Tensor(FileSection):
    name: str
    shape: tuple[int, ...]
    dtype: str
    all_stored_values_finite: bool = True


class _File(FileSection):
    bytes: int


class _Validation(FileSection):
    quantized_modules: tuple[_Module, ...]
    tensor_checks: tuple[_Tensor, ...] = ()
    files: tuple[_File, ...] = ()
    export: str = "mlx"  # only our own reports say
    kv_cache: str = "fp8"  # the format of any scales
    weight_bytes: int | None = None
    strict_stock_reload: bool | None = None
    functional_passed: int = 0
    functional_total: int = 0
    errors: tuple[str, ...] = ()


def describe_report(content: Json, origin: str) -> Description:
    report = validate(_Validation, content, origin)
    tensors = {entry.name: (entry.shape, entry.dtype.rpartition(".")[2]) for entry in report.tensor_checks}
    modules = {module.module: _storage(report, module, tensors) for module in report.quantized_modules}
    matrices = (name for name, (shape, _) in tensors.items() if name.endswith(".weight") and len(shape) > 1)
    has_kv_scales = any(name.endswith(".k_scale") for name in tensors)
    return Description(
        origin,
        f"validation report ({report.export})",
        report.export,
        modules,
        plain=tuple(module for name in matrices if (module := name.removesuffix(".weight")) not in modules),
        kv_cache=report.kv_cache if has_kv_scales else None if report.export in _WITH_ACTIVATIONS else NONE,
        counts={"tensors": len(tensors), "shards": len(report.files), "bytes": sum(f.bytes for f in report.files)},
        tensors=tensors,
        suspects=tuple(_failures(report)),
    )


def _storage(report: _Validation, module: _Module, tensors: Collection[str]) -> Storage:
    if report.export in _WITH_ACTIVATIONS and module.mode != "int":
        is_packed = f"{module.module}.{CSF_NAMES['codes']}" in tensors
        return Storage(module.mode, scale_encoding=PACKED_SCALES if is_packed else None)
    if module.mode in SCHEMES and isinstance(SCHEMES[module.mode].weights, Ggml):
        return Storage(module.mode)
    storage = configs.storage(module.model_dump())
    return replace(storage, symmetric=f"{module.module}.weight_zero_point" not in tensors)


def _failures(report: _Validation) -> Iterator[str]:
    yield from report.errors
    damaged = [entry.name for entry in report.tensor_checks if not entry.all_stored_values_finite]
    damaged += [entry.module for entry in report.quantized_modules if not entry.all_dequantized_values_finite]
    yield from fault_at(damaged, "NaN or infinite values")
    if report.export == "mlx" and report.tensor_checks:
        names = (entry.name for entry in report.tensor_checks)
        scaled = {name.removesuffix(".scales") for name in names if name.endswith(".scales")}
        unpaired = scaled ^ {entry.module for entry in report.quantized_modules}
        yield from fault_at(sorted(unpaired), "quantized_modules and tensor_checks disagree")
    if report.files and report.weight_bytes not in (None, sum(file.bytes for file in report.files)):
        yield "weight_bytes is not the sum of its files' sizes."
    if report.strict_stock_reload is False:
        yield "The strict reload failed."
    if report.functional_passed < report.functional_total:
        yield f"Only {report.functional_passed} of its {report.functional_total} test prompts passed."
