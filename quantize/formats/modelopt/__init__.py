"""NVIDIA ModelOpt's Hugging Face format."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from calibrators import Quantized
from calibrators.formats import KV_CACHE
from quantize.engine.record import Record
from quantize.errors import some
from quantize.formats.base import Checkpoint
from quantize.formats.config_keys import quant_method
from quantize.formats.description import Description
from quantize.formats.export import Export
from quantize.formats.modelopt import audit, configs, reader, state, tensors
from quantize.formats.modelopt.describing import describe_config
from quantize.formats.shared_layouts import SharedLayoutFormat
from quantize.jsonfile import Json, read_json
from quantize.module_names import condense
from quantize.planning.plan import Choice, Draft, Plan
from quantize.source.files import Files
from quantize.source.matrices import Matrix


class ModelOptExport(SharedLayoutFormat, Export):
    name = "modelopt"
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

    def write_extras(self, plan: Plan, record: Record, checkpoint: Checkpoint, trust_remote_code: bool) -> list[str]:
        return state.write(plan, record, checkpoint.weights, self.settings, trust_remote_code)

    @classmethod
    def recognises(cls, files: Files, config: Json) -> bool:
        method = quant_method(config)
        return method.startswith(cls.name) or (not method and configs.FILE in files.sizes)

    def read(self, files: Files, config: Json) -> Checkpoint:
        return reader.read(self, files, config)

    def declared(self, files: Files, config: Json, quantized: Sequence[str]) -> Description:
        section = next(iter(configs.declarations(files, config).values())).content
        is_flat = configs.FILE in files.sizes and "quant_algo" in read_json(files.path(configs.FILE))
        return replace(describe_config(section, files.name, is_flat), untold=())  # the tensors show the KV scales

    def audit(self, checkpoint: Checkpoint) -> Iterable[str]:
        return audit.mistakes(checkpoint.weights)
