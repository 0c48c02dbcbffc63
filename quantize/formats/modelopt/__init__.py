"""NVIDIA ModelOpt's Hugging Face format."""

from collections.abc import Iterable, Iterator, Mapping

from torch import Tensor

from calibrators import Quantized
from calibrators.formats import KV_CACHE
from quantize.engine.record import Record
from quantize.errors import some
from quantize.formats.base import Checkpoint, Export
from quantize.formats.modelopt import audit, config, reader, state, tensors
from quantize.jsonfile import Json
from quantize.module_names import condense
from quantize.planning.plan import Choice, Draft, Plan
from quantize.source.files import Files
from quantize.source.matrices import Matrix


class ModelOptExport(Export):
    name = "modelopt"
    schemes = tuple(config.ALGORITHMS)
    default_serve = ("vllm",)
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
        return config.write(plan, flat=self.settings.config_style == "flat")

    def write_extras(self, plan: Plan, record: Record, checkpoint: Checkpoint, trust_remote_code: bool) -> list[str]:
        return state.write(plan, record, checkpoint.weights, self.settings, trust_remote_code)

    @classmethod
    def recognises(cls, files: Files, content: Json) -> bool:
        method = (content.get("quantization_config") or {}).get("quant_method") or ""
        return method.startswith("modelopt") or (not method and config.FILE in files.sizes)

    def read(self, files: Files, content: Json) -> Checkpoint:
        return Checkpoint(self, *reader.read(self.container, files, content))

    def audit(self, checkpoint: Checkpoint) -> Iterable[str]:
        return audit.mistakes(checkpoint.weights)
