"""The plain FP8 format, `quant_method: fp8`, in which DeepSeek and Qwen release their models."""

import math
from collections.abc import Iterator, Mapping

from torch import Tensor

from calibrators import Quantized
from calibrators.formats import SCHEMES, Scheme
from quantize.engine.record import Record
from quantize.errors import QuantizeError, some
from quantize.formats.base import Checkpoint, Export, source_config
from quantize.formats.exclusions import filled_from, names_in_transformers, unquantized
from quantize.formats.modelopt import tensors
from quantize.formats.reading import Own, positive_scalar, read_packed, require
from quantize.formats.stock_transformers import loadings, refusal, refusal_warnings, unfilled
from quantize.jsonfile import Json
from quantize.module_names import condense
from quantize.planning.plan import Choice, Draft, Plan
from quantize.source.files import Files
from quantize.source.matrices import Matrix
from quantize.source.weights import Packed

METHOD = "fp8"
_TILE = [128, 128]
_LEAVES = ("weight_scale_inv", "weight_scale", "input_scale")
_LINEAR = ("attention", "linear_attention", "mlp", "routed_expert", "shared_expert")


class Fp8Export(Export):
    name = "fp8"
    schemes = ("fp8_block",)
    default_serve = ("vllm",)

    def problems(self, draft: Draft) -> Iterator[str]:
        if ends := [name for name in draft.choices if draft.source.matrices[name].role in ("embedding", "lm_head")]:
            yield f"its loaders quantize no embedding and no head, and a rule takes {some(ends)}. Narrow that rule."
        if draft.recipe.kv_cache != "none":
            yield "it has no KV cache settings; the engine's --kv-cache-dtype fp8 casts it. Set recipe.kv_cache=none."

    def weight_tensors(self, matrix: Matrix, choice: Choice, quantized: Quantized) -> Mapping[str, Tensor]:
        """The scales are multipliers, despite their name."""
        return {f"{matrix.name}.weight": quantized.codes, f"{matrix.name}.weight_scale_inv": quantized.scales}

    def configs(self, plan: Plan) -> Mapping[str, Json]:
        section: Json = {"quant_method": METHOD, "fmt": "e4m3", "activation_scheme": "dynamic"}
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
    def recognises(cls, files: Files, content: Json) -> bool:
        return (content.get("quantization_config") or {}).get("quant_method") == METHOD

    def read(self, files: Files, content: Json) -> Checkpoint:
        if (scheme := declared_scheme(content["quantization_config"])) is None:
            raise QuantizeError(
                f"{files.name} is FP8 of a kind that is not read here. Those that are: tiles of 128 x 128, and one "
                "scale a tensor with static activation scales."
            )

        def packed(module: str, own: Own) -> Packed:
            is_static = scheme.activations == "static"
            require(own, ["weight", *(("weight_scale", "input_scale") if is_static else _LEAVES[:1])], scheme.label)
            scheme.weights.check_shape(shape := own["weight"].shape)
            input_scale = positive_scalar(own["input_scale"]) if is_static else None
            return Packed(scheme, shape, lambda: tensors.load(scheme, shape, own), input_scale)

        return Checkpoint(self, *read_packed(self.container, files, content, _LEAVES, packed, None))

    def audit(self, checkpoint: Checkpoint) -> Iterator[str]:
        weights, section = checkpoint.weights, checkpoint.weights.config["quantization_config"]
        listed = set(map(str, section.get("ignored_layers") or section.get("modules_to_not_convert") or ()))
        linear = (m for m in weights.matrices.values() if m.role in _LINEAR and m.part == "text" and not m.keep)
        plain = (m for m in linear if m.name not in weights.packed and not (m.expert and m.expert.block in listed))
        if unlisted := [m.name for m in plain if not {m.name, m.group} & listed]:
            yield f"{some(condense(unlisted))}: not quantized, yet not in modules_to_not_convert. List it there"
        if wrong := listed & weights.packed.keys():
            yield f"{some(condense(sorted(wrong)))}: quantized, yet the config says to leave it as it is"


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


def declared_scheme(section: Json) -> Scheme | None:
    tile, inputs = section.get("weight_block_size"), section.get("activation_scheme", "dynamic")
    if (tile, inputs) == (_TILE, "dynamic"):
        return SCHEMES["fp8_block"]
    return SCHEMES["fp8"] if (tile, inputs) == (None, "static") else None
