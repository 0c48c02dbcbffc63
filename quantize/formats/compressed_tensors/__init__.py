"""The compressed-tensors format, which stock transformers and vLLM load."""

from collections.abc import Iterator, Mapping

from torch import Tensor

from calibrators import Quantized
from calibrators.formats import KV_CACHE, Scheme
from quantize.config.recipe import Recipe, Rule
from quantize.engine.record import Record
from quantize.errors import some
from quantize.formats.base import Checkpoint, Export, source_config
from quantize.formats.compressed_tensors import config, in_transformers, other_schemes, spelling, tensors
from quantize.formats.reading import Own, describe_stored, unequal_tensor_scales
from quantize.formats.stock_transformers import refusal, refusal_warnings
from quantize.jsonfile import Json
from quantize.module_names import condense
from quantize.planning.plan import Choice, Draft, Plan
from quantize.source.files import Files
from quantize.source.matrices import Matrix
from quantize.source.weights import Packed

_PROJECTIONS = ("attention", "linear_attention", "indexer", "mlp", "routed_expert", "shared_expert", "projector")


class CompressedTensorsExport(Export):
    name = "compressed_tensors"
    default_serve = ("vllm",)
    stores_zero_points = True

    @property
    def schemes(self) -> tuple[str, ...]:
        return tuple(scheme.name for scheme in spelling.schemes())

    def scheme(self, rule: Rule, recipe: Recipe) -> Scheme:
        scheme = super().scheme(rule, recipe)
        if scheme.bits not in (4, 8):
            raise ValueError(f"the {self.name} export stores integers of 4 or 8 bits, not {scheme.bits}")
        if rule.scale_encoding:
            raise ValueError(f"the {self.name} export cannot store packed scales; leave out scale_encoding")
        return scheme

    def problems(self, draft: Draft) -> Iterator[str]:
        if tables := [name for name in draft.choices if draft.source.matrices[name].role == "embedding"]:
            yield f"embeddings are not quantized in it, and a rule takes {some(tables)}. Narrow that rule with roles."
        if draft.recipe.kv_format == "nvfp4":
            yield "vLLM rejects a 4-bit KV cache in it. Use export=modelopt, or set recipe.kv_cache to fp8 or none."
        if draft.recipe.kv_cache == "fp8_cast":
            yield "its loaders expect KV scales, which fp8_cast has none of. Set recipe.kv_cache to fp8 or none."

    def nbytes(self, matrix: Matrix, choice: Choice) -> int:
        return super().nbytes(matrix, choice) + tensors.extra_bytes(choice.scheme, matrix.shape)

    def weight_tensors(self, matrix: Matrix, choice: Choice, quantized: Quantized) -> Mapping[str, Tensor]:
        return {f"{matrix.name}.{leaf}": tensor for leaf, tensor in tensors.store(quantized).items()}

    def input_tensors(self, matrix: Matrix, choice: Choice, amax: float) -> Mapping[str, Tensor]:
        return {f"{matrix.name}.{leaf}": tensor for leaf, tensor in tensors.store_input(choice.scheme, amax).items()}

    def kv_tensors(self, block: str, keys: float, values: float) -> Mapping[str, Tensor]:
        scales = (KV_CACHE.scale(amax).reshape(1) for amax in (keys, values))
        return dict(zip(tensors.kv_names(block), scales, strict=True))

    def configs(self, plan: Plan) -> Mapping[str, Json]:
        added = {"quantization_config": config.write(plan)} | refusal(in_transformers.misreading(plan))
        return {"config.json": source_config(plan) | added}

    def write_extras(self, plan: Plan, record: Record, checkpoint: Checkpoint, trust_remote_code: bool) -> list[str]:
        return refusal_warnings(checkpoint.weights.config)

    @classmethod
    def recognises(cls, files: Files, content: Json) -> bool:
        return (content.get("quantization_config") or {}).get("quant_method") == config.METHOD

    def read(self, files: Files, content: Json) -> Checkpoint:
        stored = self.container.open(files)
        declared = config.read(content["quantization_config"], files.name, {name.rpartition(".")[0] for name in stored})

        def packed(module: str, own: Own) -> Packed:
            if (group := declared.group_of(module)) is None:
                raise ValueError("it has quantized tensors, but the config ignores it or gives it no scheme")
            tensors.refuse_extras(own, group.weights["symmetric"])
            if group.is_ours and not tensors.has_other_layout(group.scheme, own):
                return tensors.describe(group.scheme, own)
            return other_schemes.describe(group.scheme, group.weights, own)

        kv_names = tensors.kv_names if declared.kv_cache else None
        return Checkpoint(self, *describe_stored(stored, files, content, tensors.LEAVES, packed, kv_names))

    def audit(self, checkpoint: Checkpoint) -> Iterator[str]:
        weights = checkpoint.weights
        yield from unequal_tensor_scales(weights, "weight_global_scale")
        declared = config.read(weights.config["quantization_config"], weights.files.name, weights.matrices)
        linear = (n for n, m in weights.matrices.items() if m.role in (*_PROJECTIONS, "lm_head") and m.part == "text")
        if unlisted := [name for name in linear if name not in weights.packed and declared.scheme_of(name)]:
            yield f"{some(condense(unlisted))}: not quantized, yet the config targets it. List it under ignore"
