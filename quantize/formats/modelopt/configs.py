"""The two places that describe the quantization: config.json (flat) and hf_quant_config.json (nested, or flat)."""

from collections import defaultdict
from dataclasses import replace
from importlib.metadata import version

from quantize.config.base import validate
from quantize.errors import QuantizeError
from quantize.formats.description import (
    KV_CACHES,
    NONE,
    Description,
    FileSection,
    Storage,
    fault_at,
    quantization_section,
)
from quantize.formats.exclusions import exclusions
from quantize.formats.export import source_config
from quantize.formats.stock_transformers import refusal
from quantize.jsonfile import Json, read_json
from quantize.planning.plan import Choice, Plan
from quantize.serving import Assignment
from quantize.source.files import Files

FILE = "hf_quant_config.json"
MIXED = "MIXED_PRECISION"
ALGORITHMS = {"nvfp4": "NVFP4", "nvfp4_w4a16": "W4A16_NVFP4", "fp8": "FP8", "fp8_block": "FP8_PB_WO", "mxfp8": "MXFP8"}
SCHEME_NAMES = {algorithm: scheme for scheme, algorithm in ALGORITHMS.items()}
_BLOCKS = {"nvfp4": (1, 16), "nvfp4_w4a16": (1, 16), "mxfp8": (1, 32), "fp8_block": (128, 128)}
_FLOAT8 = {"dynamic": False, "num_bits": 8, "type": "float"}


class Entry(FileSection):
    """How one module is stored, or all of them."""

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


class Declared(Entry):
    """What one of the two places says."""

    quant_algo: str | None = None
    quantized_layers: dict[str, Entry] | None = None
    exclude_modules: tuple[str, ...] | None = None
    ignore: tuple[str, ...] | None = None
    kv_cache_quant_algo: str | None = None
    kv_cache_scheme: Json | str | None = None

    @property
    def layers(self) -> dict[str, Entry]:
        return self.quantized_layers or {}

    @property
    def excluded(self) -> tuple[str, ...]:
        return self.ignore or self.exclude_modules or ()

    @property
    def kv_cache(self) -> str:
        """The KV cache's format: none, fp8, nvfp4 or the file's words for another."""
        said = self.kv_cache_quant_algo or self.kv_cache_scheme or NONE
        kind = f"{said.get('type')}{said.get('num_bits')}" if isinstance(said, dict) else said.lower()
        return {"float8": "fp8", "float4": "nvfp4"}.get(kind, kind)

    def entry_of(self, module: str) -> Entry:
        """Return a module's settings, whether it is excluded or not. In a mix, an entry covers all modules below it."""
        if self.quant_algo != MIXED:
            return self
        while module and module not in self.layers:
            module = module.rpartition(".")[0]
        return self.layers.get(module) or Entry(quant_algo=None)

    def describe(self, origin: str, is_flat: bool) -> Description:
        """Describe the model from this section alone, even if its algorithms cannot be read."""
        modules = {name: entry.storage for name, entry in self.layers.items() if entry.quant_algo}
        kv_scales = f"Whether the KV scales were calibrated. recipe.kv_cache={self.kv_cache}_cast leaves them at 1."
        description = Description(
            origin,
            "ModelOpt quantization config",
            "modelopt",
            modules,
            default=self.storage if self.quant_algo not in (MIXED, None) else None,
            excluded=self.excluded,
            kv_cache=self.kv_cache,
            counts={"exclusions": len(self.excluded)},
            unsupported=() if self.kv_cache in KV_CACHES else (f"a KV cache of {self.kv_cache}",),
            untold=(kv_scales,) if self.kv_cache in ("fp8", "nvfp4") else (),
            export_options={"config_style": "flat"} if is_flat else {},
        )
        packed = (name for name, storage in modules.items() if storage.scale_encoding)
        suspects = (
            *fault_at(filter(description.excludes, modules), "both quantized and excluded"),
            *fault_at(packed, "the block scales are packed, which vLLM reads, but SGLang and TensorRT-LLM do not"),
        )
        return replace(description, suspects=suspects)


def declarations(files: Files, config: Json) -> dict[str, Declared]:
    """Return what each of the two files says, by its name. The one that engines read comes first."""
    side = read_json(files.path(FILE)) if FILE in files.sizes else {}
    sections = {"config.json": quantization_section(config), FILE: side.get("quantization", side)}
    declared = {file: validate(Declared, part, f"{file} in {files.name}") for file, part in sections.items() if part}
    if not declared:
        raise QuantizeError(f"{FILE} in {files.name} describes no quantization.")
    first = next(iter(declared.values()))
    return dict(reversed(declared.items())) if first.quant_algo == MIXED and not first.layers else declared


def is_flat(files: Files) -> bool:
    """Tell whether hf_quant_config.json has its settings at the top level."""
    return FILE in files.sizes and "quant_algo" in read_json(files.path(FILE))


def write(plan: Plan, flat: bool) -> dict[str, Json]:
    """Return the content of both files, by name."""
    first = next(iter(plan.choices.values()))
    schemes = {name: choice.scheme for name, choice in plan.choices.items()}
    encoded = frozenset(name for name, choice in plan.choices.items() if choice.scale_encoding)
    has_kv, kv_algorithm = plan.recipe.kv_cache != "none", plan.recipe.kv_format.upper()
    is_mixed = Assignment(plan.export, plan.source, schemes, encoded, has_kv).is_mixed
    entries = _entries(plan)
    common: Json = {"quant_algo": MIXED} if is_mixed else _entry(first, flat=False)
    if is_mixed:
        common["quantized_layers"] = {name: _entry(choice, flat) for name, choice in entries.items()}
    excluded = exclusions(plan)
    kv_scheme = {"kv_cache_scheme": _FLOAT8 if kv_algorithm == "FP8" else kv_algorithm} if has_kv else {}
    # Engines and ModelOpt's own loader go by this name.
    producer = {"name": "modelopt", "version": version("nvidia-modelopt")}

    inline = {"quant_method": "modelopt", **common, "ignore": excluded, **kv_scheme}
    inline |= {"config_groups": _groups(entries, is_mixed), "producer": producer}
    if flat:
        side = {"quant_method": "modelopt", **common, "exclude_modules": excluded, **kv_scheme}
    else:
        nested = {**common, "kv_cache_quant_algo": kv_algorithm if has_kv else None, "exclude_modules": excluded}
        side = {"producer": producer, "quantization": nested}
    return {"config.json": source_config(plan) | {"quantization_config": inline} | _refusal(plan), FILE: side}


def _refusal(plan: Plan) -> Json:
    """Stop stock transformers, which lacks this format, and raises by itself only if a layer's codes are packed."""
    matrices = plan.source.matrices
    halved = (matrices[name] for name, choice in plan.choices.items() if choice.scheme.bits == 4)
    raises = any(matrix.part == "text" and not matrix.expert for matrix in halved)
    return refusal(None if raises else "take the codes for weights, without their scales")


def _entries(plan: Plan) -> dict[str, Choice]:
    """Return the entries of `quantized_layers`. A block's experts get one, if they are all stored alike."""
    whole = set()
    for block, members in plan.source.expert_blocks.items():
        kinds = {(c.scheme, c.scale_encoding) if (c := plan.choices.get(m.name)) else None for m in members}
        if len(kinds) == 1:
            whole.add(block)
    entries = {}
    for name, choice in plan.choices.items():
        expert = plan.source.matrices[name].expert
        entries[expert.block if expert and expert.block in whole else name] = choice
    return entries


def _entry(choice: Choice, flat: bool) -> Json:
    scheme = choice.scheme
    entry: Json = {"quant_algo": ALGORITHMS[scheme.name]}
    if flat and scheme.name in ("mxfp8", "fp8_block"):
        entry["weight_block_size"] = [scheme.weights.tile_rows, scheme.block]
    elif scheme.block > 1:
        entry["group_size"] = scheme.block
    return entry | ({"weight_scale_encoding": choice.scale_encoding} if choice.scale_encoding else {})


def _groups(entries: dict[str, Choice], is_mixed: bool) -> Json:
    targets = defaultdict(list)
    for name, choice in entries.items():
        targets[choice.scheme].append(name)
    groups = {}
    for index, (scheme, names) in enumerate(targets.items()):
        weights: Json = {"dynamic": False, "num_bits": scheme.bits, "type": "float"}
        if scheme.name == "fp8_block":
            weights |= {"strategy": "block", "block_structure": [scheme.weights.tile_rows, scheme.block]}
        elif scheme.block > 1:
            weights |= {"group_size": scheme.block} | ({"strategy": "group"} if scheme.name == "mxfp8" else {})
        group: Json = {"weights": weights, "targets": sorted(names) if is_mixed else ["Linear"]}
        if scheme.activations != "none" and scheme.name != "fp8_block":
            group["input_activations"] = weights | {"dynamic": scheme.activations == "dynamic"}
        groups[f"group_{index}"] = group
    return groups
