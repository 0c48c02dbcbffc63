"""The JSON files that come with checkpoints: ModelOpt's config, SINQ's and the state dict's meta files, and reports."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Annotated, Any

from pydantic import ConfigDict, Field, PositiveInt

from quantize.config.base import Schema, validate
from quantize.errors import some
from quantize.formats.modelopt.config import ALGORITHMS, MIXED, kv_format
from quantize.inspection.description import KV_CACHES, NONE, Description, Storage
from quantize.jsonfile import Json
from quantize.module_names import condense

_SCHEMES = {algorithm: scheme for scheme, algorithm in ALGORITHMS.items()}
_BLOCKS = {"nvfp4": (1, 16), "nvfp4_w4a16": (1, 16), "mxfp8": (1, 32), "fp8_block": (128, 128)}
_MatrixShape = tuple[PositiveInt, PositiveInt]


class _Record(Schema):
    model_config = ConfigDict(extra="ignore")


def read_record(content: Any, origin: str) -> Description | None:
    """None if it is of no known kind."""
    if not isinstance(content, dict):
        return None
    for section in (content.get("quantization_config"), content.get("quantization"), content):
        if isinstance(section, dict) and "quant_algo" in section:
            is_flat = section is content
            return replace(read_modelopt(section, origin), export_options={"config_style": "flat"} if is_flat else {})
    if "per_weight" in content:
        return read_state_dict(content, origin)
    if "quantized_modules" in content:
        return _read_validation(content, origin)
    if any(isinstance(entry, dict) and "meta" in entry for entry in content.values()):
        return read_sinq(content, origin)
    return None


def _listed(names: Iterable[str], what: str) -> Iterator[str]:
    if found := condense(names):
        yield f"{some(found)}: {what}"


# ModelOpt


class _Algorithm(_Record):
    quant_algo: str | None
    group_size: int | None = None
    weight_block_size: tuple[int, int] | None = None
    weight_scale_encoding: str | None = None

    @property
    def storage(self) -> Storage:
        scheme = _SCHEMES.get(self.quant_algo or "")
        block = _BLOCKS.get(scheme or "")
        if block and (self.group_size not in (None, block[1]) or self.weight_block_size not in (None, block)):
            return Storage(f"{self.quant_algo} in blocks of {self.weight_block_size or self.group_size}")
        return Storage(scheme or f"ModelOpt's {self.quant_algo}", scale_encoding=self.weight_scale_encoding)


class _ModelOpt(_Algorithm):
    quantized_layers: dict[str, _Algorithm] | None = None
    exclude_modules: tuple[str, ...] | None = None
    ignore: tuple[str, ...] | None = None
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: Json | str | None = None

    @property
    def kv_cache(self) -> str:
        return kv_format(self.model_dump(include={"kv_cache_quant_algo", "kv_cache_scheme"})) or NONE


def read_modelopt(section: Json, origin: str) -> Description:
    config = validate(_ModelOpt, section, origin)
    layers, excluded = config.quantized_layers or {}, config.ignore or config.exclude_modules or ()
    modules = {name: entry.storage for name, entry in layers.items() if entry.quant_algo}
    found = Description(
        *(origin, "ModelOpt quantization config", "modelopt", modules),
        default=config.storage if config.quant_algo not in (MIXED, None) else None,
        excluded=excluded,
        kv_cache=config.kv_cache,
        counts={"exclusions": len(excluded)},
        unsupported=() if config.kv_cache in KV_CACHES else (f"a KV cache of {config.kv_cache}",),
        untold=(f"Whether the KV scales were calibrated. recipe.kv_cache={config.kv_cache}_cast leaves them at 1.",)
        * (config.kv_cache in ("fp8", "nvfp4")),
    )
    packed = (name for name, storage in modules.items() if storage.scale_encoding)
    suspects = (
        *_listed(filter(found.excludes, modules), "both quantized and excluded"),
        *_listed(packed, "the block scales are packed, which vLLM reads, but SGLang and TensorRT-LLM do not"),
    )
    return replace(found, suspects=suspects)


# The state-dict layout


class _Weight(_Record):
    shape: _MatrixShape
    block_size: PositiveInt
    scheme: str

    @property
    def storage(self) -> Storage:
        calibrator = {"nvfp4_awq": ("awq", "max"), "nvfp4_minmax": ("max",)}.get(self.scheme)
        if calibrator and self.block_size == 16:
            return Storage("nvfp4_w4a16", calibrator=calibrator)
        return Storage(f"{self.scheme} in blocks of {self.block_size}")


class _StateDict(_Record):
    per_weight: dict[str, _Weight]
    awq_linears: int | None = None
    plain_linears: int | None = None
    tasks_calibrated: tuple[str, ...] = ()


def read_state_dict(content: Json, origin: str) -> Description:
    meta = validate(_StateDict, content, origin)
    entries = {name.removesuffix(".weight"): entry for name, entry in meta.per_weight.items()}
    rescaled = sum(entry.scheme.endswith("awq") for entry in entries.values())
    counts = {"awq_linears": rescaled, "plain_linears": len(entries) - rescaled}
    suspects = [
        f"{key} says {getattr(meta, key):,}, and per_weight lists {count:,}."
        for key, count in counts.items()
        if getattr(meta, key) not in (None, count)
    ]
    ragged = (name for name, entry in entries.items() if entry.shape[1] % entry.block_size)
    tasks = f"The inputs of its tasks, {some(meta.tasks_calibrated)}."
    return Description(
        *(origin, "NVFP4 state-dict meta file", "state_dict", {name: one.storage for name, one in entries.items()}),
        counts={"with AWQ": rescaled, "tasks": len(meta.tasks_calibrated)},
        shapes={name: entry.shape for name, entry in entries.items()},
        suspects=(*suspects, *_listed(ragged, "the input width is no multiple of the block")),
        untold=(tasks,) if meta.tasks_calibrated else (),
    )


# SINQ


class _SinqMeta(_Record):
    nbits: PositiveInt
    group_size: PositiveInt
    shape: _MatrixShape
    method: str
    axis: int = 1
    tiling_mode: str = "1D"
    scale_shape: Annotated[tuple[int, ...] | None, Field(alias="scale.shape")] = None

    @property
    def storage(self) -> Storage:
        method = self.method.lower()
        if "sinq" not in method or self.axis != 1 or any(grid in method for grid in ("nf3", "nf4", "noz")):
            return Storage(f"SINQ's {self.method} of {self.nbits} bits on axis {self.axis}")
        return Storage("int", self.nbits, self.group_size, calibrator=("awq", "sinq") if "awq" in method else ("sinq",))

    @property
    def options(self) -> tuple[str, bool]:
        return "2D" if len(self.scale_shape or ()) == 3 else self.tiling_mode, "quantaux" in self.method.lower()

    @property
    def fits(self) -> bool:
        return self.scale_shape is None or math.prod(self.scale_shape) * self.group_size == math.prod(self.shape)


class _SinqEntry(_Record):
    meta: _SinqMeta


def read_sinq(content: Json, origin: str) -> Description:
    entries = {name: validate(_SinqEntry, entry, f"{origin}, {name}").meta for name, entry in content.items()}
    options = {entry.options for entry in entries.values()}
    return Description(
        *(origin, "SINQ meta file", "sinq", {name: entry.storage for name, entry in entries.items()}),
        counts={"quantized weights": sum(math.prod(entry.shape) for entry in entries.values())},
        shapes={name: entry.shape for name, entry in entries.items()},
        recipe={"sinq": dict(zip(("tiling", "aux"), min(options, default=()), strict=False))},
        suspects=(*_listed((n for n, one in entries.items() if not one.fits), "scale.shape does not fit its groups"),),
        unsupported=("several tilings, or quantAux in only some modules",) * (len(options) > 1),
    )


# Validation reports


class _Module(_Record):
    module: str
    mode: str
    bits: int
    group_size: int | None = None
    all_dequantized_values_finite: bool = True


class _Tensor(_Record):
    name: str
    shape: tuple[int, ...]
    dtype: str
    all_stored_values_finite: bool = True


class _File(_Record):
    bytes: int


class _Validation(_Record):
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


def weights_only(mode: str, bits: int | None, group_size: int | None) -> Storage:
    """One of MLX's modes."""
    if mode in ("affine", "int"):
        return Storage("int", bits, group_size)
    if {"nvfp4": (4, 16), "mxfp4": (4, 32), "mxfp8": (8, 32)}.get(mode) == (bits, group_size):
        return Storage("nvfp4_w4a16" if mode == "nvfp4" else mode)
    return Storage(f"{mode} of {bits} bits in groups of {group_size}")


def _read_validation(content: Json, origin: str) -> Description:
    report = validate(_Validation, content, origin)
    tensors = {one.name: (one.shape, one.dtype.rpartition(".")[2]) for one in report.tensor_checks}
    has_inputs = report.export in ("modelopt", "compressed_tensors", "fp8")

    def storage(one: _Module) -> Storage:
        if report.export == "gguf":
            return Storage("nvfp4_w4a16" if one.mode == "nvfp4" else one.mode)
        if not has_inputs or one.mode == "int":
            found = weights_only(one.mode, one.bits, one.group_size)
            return replace(found, symmetric=f"{one.module}.weight_zero_point" not in tensors)
        is_packed = f"{one.module}.weight_scale.csf32_codes" in tensors
        return Storage(one.mode, scale_encoding="csf_32x2_v1" if is_packed else None)

    modules = {one.module: storage(one) for one in report.quantized_modules}
    matrices = (name for name, (shape, _) in tensors.items() if name.endswith(".weight") and len(shape) > 1)
    has_kv_scales = any(name.endswith(".k_scale") for name in tensors)
    return Description(
        *(origin, f"validation report ({report.export})", report.export, modules),
        plain=tuple(module for name in matrices if (module := name.removesuffix(".weight")) not in modules),
        kv_cache=report.kv_cache if has_kv_scales else None if has_inputs else NONE,
        counts={"tensors": len(tensors), "shards": len(report.files), "bytes": sum(f.bytes for f in report.files)},
        tensors=tensors,
        suspects=tuple(_failures(report)),
    )


def _failures(report: _Validation) -> Iterator[str]:
    yield from report.errors
    damaged = [one.name for one in report.tensor_checks if not one.all_stored_values_finite]
    damaged += [one.module for one in report.quantized_modules if not one.all_dequantized_values_finite]
    yield from _listed(damaged, "NaN or infinite values")
    if report.export == "mlx" and report.tensor_checks:
        scaled = {one.name.removesuffix(".scales") for one in report.tensor_checks if one.name.endswith(".scales")}
        unpaired = scaled ^ {one.module for one in report.quantized_modules}
        yield from _listed(sorted(unpaired), "quantized_modules and tensor_checks disagree")
    if report.files and report.weight_bytes not in (None, sum(file.bytes for file in report.files)):
        yield "weight_bytes is not the sum of its files' sizes."
    if report.strict_stock_reload is False:
        yield "The strict reload failed."
    if report.functional_passed < report.functional_total:
        yield f"Only {report.functional_passed} of its {report.functional_total} fixtures passed."
