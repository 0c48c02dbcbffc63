"""NVIDIA ModelOpt's Hugging Face format."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

from calibrators import Quantized
from calibrators.formats import KV_CACHE, KV_CACHES
from quantize.engine.record import Record
from quantize.errors import QuantizeError, some
from quantize.formats.base import Checkpoint
from quantize.formats.description import NONE, Description, quant_method
from quantize.formats.export import Export
from quantize.formats.modelopt import audit, configs, state, tensors
from quantize.formats.reading import read_modules
from quantize.jsonfile import Json
from quantize.module_names import condense
from quantize.planning.plan import Choice, Draft, Plan
from quantize.source.files import Files
from quantize.source.matrices import Matrix
from quantize.workers import Workers


class ModelOptExport(Export):
    name = "modelopt"
    has_shared_layouts = True
    schemes = tuple(configs.ALGORITHMS)
    default_serve = ("vllm",)
    stores_packed_scales = True
    options = ("config_style", "state", "summary")

    def problems(self, draft: Draft) -> Iterator[str]:
        chosen = [draft.source.matrices[name] for name in draft.choices]
        if tables := [matrix.name for matrix in chosen if matrix.role == "embedding"]:
            yield f"it has no quantized embeddings, and a rule takes {some(tables)}. Narrow that rule with roles."
        if ragged := [m.name for m in chosen if draft.choices[m.name].scale_encoding and m.shape[0] % tensors.CSF_ROWS]:
            yield (
                f"scale_encoding needs a multiple of {tensors.CSF_ROWS} rows, which {some(condense(ragged))} lack. "
                "Leave it off there."
            )

    def nbytes(self, matrix: Matrix, choice: Choice) -> int:
        return super().nbytes(matrix, choice) - (tensors.csf_saving(matrix.shape) if choice.scale_encoding else 0)

    def weight_tensors(self, matrix: Matrix, choice: Choice, quantized: Quantized) -> Mapping[str, Tensor]:
        return tensors.store(matrix, quantized, choice.scale_encoding)

    def input_tensors(self, matrix: Matrix, choice: Choice, amax: float) -> Mapping[str, Tensor]:
        return {f"{matrix.name}.input_scale": choice.scheme.input_scale(amax)}

    def kv_tensors(self, block: str, keys: float, values: float) -> Mapping[str, Tensor]:
        scales = map(KV_CACHE.scale, (keys, values))
        return dict(zip(tensors.kv_names(block), scales, strict=True))

    def configs(self, plan: Plan) -> Mapping[str, Json]:
        return configs.write(plan, flat=self.settings.config_style == "flat")

    def write_together(
        self, plan: Plan, record: Record, checkpoint: Checkpoint, trust_remote_code: bool, workers: Workers
    ) -> list[str]:
        return state.write(plan, record, checkpoint.weights, self.settings, trust_remote_code, workers)

    @classmethod
    def recognises(cls, files: Files, config: Json) -> bool:
        method = quant_method(config)
        return method.startswith(cls.name) or (not method and configs.FILE in files.sizes)

    def read(self, files: Files, config: Json) -> Checkpoint:
        declared, known = next(iter(configs.declarations(files, config).values())), configs.SCHEME_NAMES
        algorithms = {entry.quant_algo for entry in (declared, *declared.layers.values())}
        if foreign := sorted(map(str, algorithms - {*known, configs.MIXED, None})):
            raise QuantizeError(f"{files.name} uses {some(foreign)}. Only {', '.join(known)} can be read.")
        read = partial(read_modules, self, files, config, tensors.SCALE_NAMES, partial(tensors.read_module, declared))
        if declared.kv_cache == NONE:
            return read()
        if declared.kv_cache not in KV_CACHES:
            raise QuantizeError(f"{files.name} has a KV cache of {declared.kv_cache}. Only FP8 and NVFP4 can be read.")
        checkpoint = read(tensors.kv_names)
        return replace(checkpoint, weights=replace(checkpoint.weights, kv_format=declared.kv_cache))

    def declared(self, files: Files, config: Json, quantized: Sequence[str]) -> Description:
        declared = next(iter(configs.declarations(files, config).values()))
        return replace(declared.describe(files.name, configs.is_flat(files)), untold=())  # tensors show the KV scales

    def audit(self, checkpoint: Checkpoint) -> Iterable[str]:
        return audit.mistakes(checkpoint.weights)
