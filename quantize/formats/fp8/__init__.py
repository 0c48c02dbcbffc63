"""The plain FP8 format, `quant_method: fp8`, in which DeepSeek and Qwen release their models."""

import math
from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from calibrators import Quantized
from quantize.engine.record import Record
from quantize.errors import some
from quantize.formats.base import Checkpoint
from quantize.formats.config_keys import quant_method, quantization_section
from quantize.formats.description import Description, Storage, fault_at
from quantize.formats.exclusions import filled_from, names_in_transformers, unquantized
from quantize.formats.export import Export, source_config
from quantize.formats.fp8 import reader
from quantize.formats.shared_layouts import SharedLayoutFormat
from quantize.formats.stock_transformers import loadings, refusal, refusal_warnings, unfilled
from quantize.jsonfile import Json
from quantize.planning.plan import Choice, Draft, Plan
from quantize.source.files import Files
from quantize.source.matrices import Matrix

_TILE = [128, 128]
_LINEAR = ("attention", "linear_attention", "mlp", "routed_expert", "shared_expert")


class Fp8Export(SharedLayoutFormat, Export):
    name = "fp8"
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
        section |= {"weight_block_size": _TILE} | ({"scale_fmt": "ue8m0"} if plan.recipe.power_of_two_scales else {})
        plain, aliases = unquantized(plan), names_in_transformers(plan)
        plain += [other for name in plain for other in (*aliases.get(name, ()), *filled_from(plan, name))]
        # vLLM asks about an untouched block of experts by its name, and others by each expert's.
        plain += [matrix.name for block in plain for matrix in plan.source.expert_blocks.get(block, ())]
        section["modules_to_not_convert"] = list(dict.fromkeys(plain))
        return {"config.json": source_config(plan) | {"quantization_config": section} | refusal(_misreading(plan))}

    def write_extras(self, plan: Plan, record: Record, checkpoint: Checkpoint, trust_remote_code: bool) -> list[str]:
        return refusal_warnings(checkpoint.weights.config)

    @classmethod
    def recognises(cls, files: Files, config: Json) -> bool:
        return quant_method(config) == cls.name

    def read(self, files: Files, config: Json) -> Checkpoint:
        return reader.read(self, files, config)

    def declared(self, files: Files, config: Json, quantized: Sequence[str]) -> Description:
        section = quantization_section(config)
        scheme = reader.declared_scheme(section)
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
        yield from fault_at(
            sorted(listed & weights.packed.keys()), "quantized, yet the config says to leave it as it is"
        )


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
