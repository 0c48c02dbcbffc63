"""Describes a model from ModelOpt's config alone, including algorithms that cannot be read."""

from dataclasses import replace

from quantize.config.base import validate
from quantize.formats.description import KV_CACHES, NONE, Description, FileSection, Storage, fault_at
from quantize.formats.modelopt.configs import MIXED, SCHEME_NAMES, kv_format
from quantize.jsonfile import Json

_BLOCKS = {"nvfp4": (1, 16), "nvfp4_w4a16": (1, 16), "mxfp8": (1, 32), "fp8_block": (128, 128)}


class _Algorithm(FileSection):
    quant_algo: str | None
    group_size: int | None = None
    weight_block_size: tuple[int, int] | None = None
    weight_scale_encoding: str | None = None

    @property
    def storage(self) -> Storage:
        scheme = SCHEME_NAMES.get(self.quant_algo or "")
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


def describe_config(section: Json, origin: str, is_flat: bool) -> Description:
    """Describe the section of a config that has `quant_algo`. In a flat file that is the whole content."""
    config = validate(_ModelOpt, section, origin)
    layers, excluded = config.quantized_layers or {}, config.ignore or config.exclude_modules or ()
    modules = {name: entry.storage for name, entry in layers.items() if entry.quant_algo}
    kv_scales = f"Whether the KV scales were calibrated. recipe.kv_cache={config.kv_cache}_cast leaves them at 1."
    description = Description(
        origin,
        "ModelOpt quantization config",
        "modelopt",
        modules,
        default=config.storage if config.quant_algo not in (MIXED, None) else None,
        excluded=excluded,
        kv_cache=config.kv_cache,
        counts={"exclusions": len(excluded)},
        unsupported=() if config.kv_cache in KV_CACHES else (f"a KV cache of {config.kv_cache}",),
        untold=(kv_scales,) if config.kv_cache in ("fp8", "nvfp4") else (),
        export_options={"config_style": "flat"} if is_flat else {},
    )
    packed = (name for name, storage in modules.items() if storage.scale_encoding)
    suspects = (
        *fault_at(filter(description.excludes, modules), "both quantized and excluded"),
        *fault_at(packed, "the block scales are packed, which vLLM reads, but SGLang and TensorRT-LLM do not"),
    )
    return replace(description, suspects=suspects)
