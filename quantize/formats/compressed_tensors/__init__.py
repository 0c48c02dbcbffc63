"""The compressed-tensors format, which stock transformers and vLLM load."""

from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from calibrators import Quantized
from calibrators.formats import KV_CACHE, Scheme
from quantize.config.recipe import Recipe, Rule
from quantize.errors import QuantizeError, some
from quantize.formats.base import Checkpoint
from quantize.formats.compressed_tensors import in_transformers, other_schemes, section, spelling, tensors
from quantize.formats.description import NONE, Description, Storage, fault_at, quant_method
from quantize.formats.export import Export, source_config
from quantize.formats.layouts.decoding import WAY_OUT, decoded_source
from quantize.formats.reading import ModuleTensors, read_modules, unequal_tensor_scales
from quantize.formats.stock_transformers import refusal
from quantize.jsonfile import Json
from quantize.planning.plan import Choice, Draft, Plan
from quantize.source.files import Files
from quantize.source.headers import read_headers
from quantize.source.matrices import Matrix
from quantize.source.weights import Packed, Weights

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
        added = {"quantization_config": section.write(plan)} | refusal(in_transformers.misreading(plan))
        return {"config.json": source_config(plan) | added}

    @classmethod
    def recognises(cls, files: Files, config: Json) -> bool:
        return quant_method(config) == section.METHOD

    def read(self, files: Files, config: Json) -> Checkpoint:
        stored = read_headers(files)
        declared = section.read(config, files.name, {name.rpartition(".")[0] for name in stored})

        def read_module(name: str, module: ModuleTensors) -> Packed:
            if (group := declared.group_of(name)) is None:
                raise ValueError("it has quantized tensors, but the config ignores it or gives it no scheme")
            tensors.refuse_extras(module, group.weights["symmetric"])
            if group.is_ours and not tensors.has_other_layout(group.scheme, module):
                return tensors.read_module(group.scheme, module)
            return other_schemes.read_module(group.scheme, group.weights, module)

        kv_names = tensors.kv_names if declared.kv_cache else None
        return read_modules(self, files, config, tensors.LEAVES, read_module, kv_names, stored)

    def read_source(self, files: Files, config: Json) -> Weights:
        formats = section.weight_settings(config, files.name)
        int_bits = {weights["num_bits"] for weights in formats if weights["type"] == "int"}
        tiles = [weights["block_structure"] or [1, weights["group_size"]] for weights in formats]
        source = decoded_source(files, config, int_bits, tiles)
        has_zero_points = any(name.endswith("_zero_point") and "weight" in name for name in source.stored)
        if source.dropped and not has_zero_points and not all(weights["symmetric"] for weights in formats):
            raise QuantizeError(
                f"config.json in {files.name} says that its weights have zero points, and none is stored. {WAY_OUT}"
            )
        return source

    def declared(self, files: Files, config: Json, quantized: Sequence[str]) -> Description:
        declared = section.read(config, files.name, quantized)
        modules = {name: Storage.of(group.scheme) for name in quantized if (group := declared.group_of(name))}
        return Description(files.name, "", self.name, modules, kv_cache="fp8" if declared.kv_cache else NONE)

    def audit(self, checkpoint: Checkpoint) -> Iterator[str]:
        weights = checkpoint.weights
        yield from unequal_tensor_scales(weights, "weight_global_scale")
        declared = section.read(weights.config, weights.files.name, weights.matrices)
        linear = (n for n, m in weights.matrices.items() if m.role in (*_PROJECTIONS, "lm_head") and m.part == "text")
        unlisted = (name for name in linear if name not in weights.packed and declared.group_of(name))
        yield from fault_at(unlisted, "not quantized, yet the config targets it. List it under ignore")
