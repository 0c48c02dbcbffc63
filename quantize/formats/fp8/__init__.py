"""The plain FP8 format, `quant_method: fp8`. Some makers keep their experts in MXFP4 or NVFP4 under that name."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from torch import Tensor

from calibrators import Quantized
from calibrators.formats import SCHEMES, Scheme
from quantize.errors import QuantizeError, some
from quantize.formats.base import Checkpoint
from quantize.formats.compressed_tensors import other_schemes, spelling
from quantize.formats.description import Description, Storage, fault_at, quant_method, quantization_section
from quantize.formats.exclusions import filled_from, names_in_transformers, unquantized
from quantize.formats.export import Export, source_config
from quantize.formats.layouts.decoding import as_tile
from quantize.formats.layouts.foreign import ForeignWeights
from quantize.formats.reading import (
    ModuleTensors,
    input_scale,
    module_weight,
    packed_in,
    read_modules,
    require,
    with_stacks_split,
)
from quantize.formats.stock_transformers import loadings, refusal, unfilled
from quantize.jsonfile import Json
from quantize.planning.plan import Choice, Draft, Plan
from quantize.source.files import Files
from quantize.source.matrices import Matrix
from quantize.source.weights import Packed

_TILE = [128, 128]
_LINEAR = ("attention", "linear_attention", "mlp", "routed_expert", "shared_expert")
_LEAVES = ("weight_scale_inv", "weight_scale", "weight_scale_2", "input_scale")


class Fp8Export(Export):
    name = "fp8"
    has_shared_layouts = True
    schemes = ("fp8_block",)
    default_serve = ("vllm",)

    def problems(self, draft: Draft) -> Iterator[str]:
        if ends := [name for name in draft.choices if draft.source.matrices[name].role in ("embedding", "lm_head")]:
            yield f"its loaders quantize no embedding and no head, and a rule takes {some(ends)}. Narrow that rule."
        if draft.recipe.kv_cache != "none":
            yield "it has no KV cache settings; the engine's --kv-cache-dtype fp8 casts it. Set recipe.kv_cache=none."

    def weight_tensors(self, matrix: Matrix, choice: Choice, quantized: Quantized) -> Mapping[str, Tensor]:
        # The scales are multipliers, despite their name.
        return {f"{matrix.name}.weight": quantized.codes, f"{matrix.name}.weight_scale_inv": quantized.scales}

    def configs(self, plan: Plan) -> Mapping[str, Json]:
        section: Json = {"quant_method": self.name, "fmt": "e4m3", "activation_scheme": "dynamic"}
        has_powers = plan.recipe.scheme_options()["power_of_two_scales"]
        section |= {"weight_block_size": _TILE} | ({"scale_fmt": "ue8m0"} if has_powers else {})
        plain, aliases = unquantized(plan), names_in_transformers(plan)
        plain += [other for name in plain for other in (*aliases.get(name, ()), *filled_from(plan, name))]
        # vLLM asks about an untouched block of experts by its name, and others by each expert's.
        plain += [matrix.name for block in plain for matrix in plan.source.expert_blocks.get(block, ())]
        section["modules_to_not_convert"] = list(dict.fromkeys(plain))
        return {"config.json": source_config(plan) | {"quantization_config": section} | refusal(_misreading(plan))}

    @classmethod
    def recognises(cls, files: Files, config: Json) -> bool:
        return quant_method(config) == cls.name

    def read(self, files: Files, config: Json) -> Checkpoint:
        section = quantization_section(config)
        if (scheme := _declared_scheme(section)) is None:
            raise QuantizeError(
                f"{files.name} is FP8 of a kind that is not read here. Those that are have dynamic activation scales, "
                "or static ones with one scale for each weight tensor."
            )
        checkpoint = read_modules(self, files, config, _LEAVES, partial(_read_module, section, scheme))
        tile = section.get("weight_block_size")
        return with_stacks_split(checkpoint, lambda stack: scheme if stack.bits == 8 else SCHEMES["mxfp4"], tile)

    def declared(self, files: Files, config: Json, quantized: Sequence[str]) -> Description:
        section = quantization_section(config)
        scheme = _declared_scheme(section)
        storage = Storage.of(scheme) if scheme else Storage(f"quant_method {self.name}")
        recipe = {"power_of_two_scales": section.get("scale_fmt") == "ue8m0"}
        return Description(files.name, "", self.name, {}, default=storage, recipe=recipe)

    def audit(self, checkpoint: Checkpoint) -> Iterator[str]:
        weights, section = checkpoint.weights, quantization_section(checkpoint.weights.config)
        listed = set(map(str, section.get("ignored_layers") or section.get("modules_to_not_convert") or ()))
        linear = (m for m in weights.matrices.values() if m.role in _LINEAR and m.part == "text" and not m.keep)
        plain = (m for m in linear if m.name not in weights.packed and not (m.expert and m.expert.block in listed))
        unlisted = (m.name for m in plain if not {m.name, m.group} & listed)
        yield from fault_at(unlisted, "not quantized, yet not in modules_to_not_convert. List it there")
        contradicted = sorted(listed & weights.packed.keys())
        yield from fault_at(contradicted, "quantized, yet the config says to leave it as it is")


def _misreading(plan: Plan) -> str | None:
    """Return what stock transformers would get wrong, if anything."""
    for loading in loadings(plan):
        if (loading.scheme or loading.matrix.expert) and not (loading.is_linear or loading.is_converted):
            return unfilled(loading)
        # Without a recent GPU it takes a tile's height from the count of scales, and raises if that leaves a rest.
        rows = loading.matrix.shape[0]
        if loading.scheme and rows > _TILE[0] and rows % _TILE[0] and rows % math.ceil(rows / _TILE[0]) == 0:
            return f"misplace the scales of {loading.matrix.name} on a CPU or an older GPU"
    return None


def _declared_scheme(section: Json) -> Scheme | None:
    """Return the scheme that the config gives its FP8 modules, or None if that cannot be read."""
    tile, inputs = section.get("weight_block_size"), section.get("activation_scheme", "dynamic")
    if inputs == "static":
        return SCHEMES["fp8"] if tile is None else None
    if inputs != "dynamic" or (tile is not None and not as_tile(tile)):
        return None
    if tile == [128, 128]:
        return SCHEMES["fp8_block"]
    span = {"strategy": "group", "group_size": tile[1]} if tile else {"strategy": "token"}
    return other_schemes.scheme_of(_weight_settings(section), spelling.essence(spelling.FP8 | span | {"dynamic": True}))


def _weight_settings(section: Json) -> Json:
    """Say in compressed-tensors' words how the weights are stored."""
    tile = section.get("weight_block_size")
    return spelling.essence(spelling.FP8 | ({"strategy": "block", "block_structure": tile} if tile else {})) or {}


def _read_module(section: Json, scheme: Scheme, name: str, module: ModuleTensors) -> Packed:
    require(module, ["weight"], scheme.label)
    if not module["weight"].dtype.is_floating_point:
        is_nvfp4 = module_weight(module, "MXFP4 or NVFP4", (), None).origin == "NVFP4"
        scheme = SCHEMES[("nvfp4" if "input_scale" in module else "nvfp4_w4a16") if is_nvfp4 else "mxfp4"]
    elif "scale" not in module:
        require(module, ["weight_scale_inv" if section.get("weight_block_size") else "weight_scale"], scheme.label)
    if isinstance(scheme.weights, ForeignWeights):
        return other_schemes.read_module(scheme, _weight_settings(section), module)
    return packed_in(scheme, module, input_scale(scheme, module))
