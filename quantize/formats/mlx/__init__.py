"""The MLX format, which stock mlx-lm loads. Neither writing nor reading needs MLX."""

from collections.abc import Iterator, Mapping, Sequence

from torch import Tensor

from calibrators import Quantized
from calibrators.formats import Scheme
from quantize.config.hardware import Hardware
from quantize.config.recipe import Recipe, Rule
from quantize.engine.record import Record
from quantize.errors import QuantizeError, some
from quantize.formats.base import Checkpoint, Native
from quantize.formats.containers import Safetensors
from quantize.formats.description import Description, fault_at
from quantize.formats.export import Export, mixed_stacks, source_config, underflow_warnings
from quantize.formats.layouts.decoding import WAY_OUT
from quantize.formats.mlx import configs
from quantize.formats.mlx.families import FAMILIES, MlxFamily, family_of
from quantize.formats.mlx.tensors import arrange, read, store
from quantize.jsonfile import Json
from quantize.module_names import condense
from quantize.planning.plan import Choice, Draft, Fate, Plan
from quantize.source.files import Files
from quantize.source.matrices import Matrix
from quantize.source.tensors import Lazy
from quantize.source.weights import Weights

_DROPPED = {
    "vision": (("model.visual.", "visual.", "vision_tower."), "mlx-lm runs text only, and has no vision tower"),
    "mtp": (("mtp.", "model.mtp.", "model.language_model.mtp."), "mlx-lm has no MTP layer"),
}
_REMEDY = "Give them a rule with scheme int (bits: 4, group_size: 32) or mxfp4, whose scales reach much lower."


class MlxExport(Export):
    name = "mlx"
    container = Safetensors(file_format="mlx")
    schemes = ("nvfp4", "nvfp4_w4a16", "mxfp4", "mxfp8", "int")
    quantizes_tied_head = False
    command = "mlx_lm.generate --model {} --prompt Hello"
    native_package = "mlx-lm"

    @classmethod
    def is_meant_for(cls, hardware: Hardware) -> bool:
        return hardware.family == "mac"

    def scheme_options(self, rule: Rule, recipe: Recipe) -> Json:
        return {"variant": "mlx"}

    def problems(self, draft: Draft) -> Iterator[str]:
        source = draft.source
        if draft.recipe.kv_cache != "none":
            yield "it has no KV scales; mlx-lm's --kv-bits quantizes the cache as it runs. Set recipe.kv_cache=none."
        if draft.recipe.serve:
            yield f"{some(draft.recipe.serve)} cannot read MLX checkpoints. Set recipe.serve=[]."
        family = family_of(source.config)
        if family is None:
            yield (
                f"model_type {source.config.get('model_type')} has no tested mapping to mlx-lm. "
                f"These have: {', '.join(FAMILIES)}. Choose another export."
            )
            return
        yield from configs.problems(family, source)
        if lost := [name for name in draft.choices if _why_dropped(name)]:
            yield f"mlx-lm runs the text decoder only, and a rule takes {some(condense(lost))}. Remove that rule."
        if strangers := _strangers(family, source):
            yield (
                f"mlx-lm's {family.model_type} has no place for {some(condense(strangers))}, and would reject the "
                "checkpoint. Choose another export, or remove them from the source if the model does not use them."
            )
        yield from mixed_stacks(draft, lambda matrix: family.to_mlx(matrix.name))

    def warnings(self, draft: Draft) -> Iterator[str]:
        for part, (_, reason) in _DROPPED.items():
            if count := sum(_why_dropped(name) == reason for name in draft.source.tensors):
                yield f"The {count:,} tensors of the {part} part are left out: {reason}."

    def fates(self, draft: Draft) -> Mapping[str, Fate]:
        family, fates = _family(draft.source), {}
        for name in draft.source.tensors:
            if reason := _why_dropped(name):
                fates[name] = Fate("dropped", reason)
            elif family.wrapped and family.is_shifted(family.to_mlx(name)):
                fates[name] = Fate("copied", "plus 1, as mlx-lm stores this norm")
            elif family.is_convolution(name):
                fates[name] = Fate("copied", "with its last two axes swapped, as mlx-lm stores it")
        return fates

    def weight_tensors(self, matrix: Matrix, choice: Choice, quantized: Quantized) -> Mapping[str, Tensor]:
        return {f"{matrix.name}.{leaf}": tensor for leaf, tensor in store(quantized).items()}

    def configs(self, plan: Plan) -> Mapping[str, Json]:
        family, tied = _family(plan.source), any(matrix.tied for matrix in plan.source.matrices.values())
        section = configs.write({family.to_mlx(name): choice.scheme for name, choice in plan.choices.items()})
        config = configs.translate(family, source_config(plan), tied=tied)
        return {"config.json": config | {"quantization": section, "quantization_config": section}}

    def arrange(self, plan: Plan, tensors: Mapping[str, Lazy]) -> Mapping[str, Lazy]:
        return arrange(_family(plan.source), plan, tensors)

    def write_extras(self, plan: Plan, record: Record, checkpoint: Checkpoint, trust_remote_code: bool) -> list[str]:
        family, packed = _family(plan.source), checkpoint.weights.packed
        return underflow_warnings(plan, record, lambda name: packed[family.to_hub(name)].load(), _REMEDY)

    @classmethod
    def recognises(cls, files: Files, config: Json) -> bool:
        section = config.get("quantization")
        return isinstance(section, dict) and "bits" in section and "group_size" in section

    def read(self, files: Files, config: Json) -> Checkpoint:
        family = family_of(config)
        if family is None:
            raise QuantizeError(
                f"{files.name} is an MLX checkpoint of model_type {config.get('model_type')}. "
                f"Only these can be read: {', '.join(FAMILIES)}."
            )
        return read(self, family, files, config)

    def read_source(self, files: Files, config: Json) -> Weights:
        if (family := family_of(config)) and family.wrapped:
            raise QuantizeError(
                f"{files.name} is an MLX checkpoint whose config has a vision tower, which mlx-lm leaves out. {WAY_OUT}"
            )
        return super().read_source(files, config)

    def declared(self, files: Files, config: Json, quantized: Sequence[str]) -> Description:
        section = config["quantization"]
        overrides = {name: configs.storage(entry) for name, entry in configs.overrides(section).items()}
        return Description(files.name, "", self.name, overrides, default=configs.storage(section))

    def audit(self, checkpoint: Checkpoint) -> Iterator[str]:
        weights, family = checkpoint.weights, _family(checkpoint.weights)
        yield from configs.misreadings(family, weights.config)
        overrides = configs.overrides(weights.config["quantization"])
        idle = (name for name in overrides if f"{name}.scales" not in weights.stored)
        yield from fault_at(idle, "config.json has an override for it, but it is no quantized module")
        floats = (name for name in weights.stored if not name.endswith((".scales", ".biases")))
        strangers = (name for name in floats if not family.has_place_for(name) and not _why_dropped(name))
        yield from fault_at(strangers, f"mlx-lm's {family.model_type} has no place for it")

    def stored_module(self, weights: Weights, name: str) -> str:
        return _family(weights).to_mlx(name)

    def mode(self, scheme: Scheme) -> str:
        return configs.mode_of(scheme)

    def declared_mode(self, weights: Weights) -> tuple[str, int, int]:
        section = weights.config["quantization"]
        return section.get("mode", configs.AFFINE), section["bits"], section["group_size"]

    @classmethod
    def native(cls, weights: Weights) -> Native | None:
        try:
            from quantize.formats.mlx.stock import Stock
        except ImportError:
            return None
        return Stock(_family(weights), weights)


def _family(weights: Weights) -> MlxFamily:
    return FAMILIES[weights.config["model_type"]]


def _why_dropped(name: str) -> str | None:
    if name.endswith(".rotary_emb.inv_freq"):
        return "mlx-lm computes it from config.json"
    return next((reason for prefixes, reason in _DROPPED.values() if name.startswith(prefixes)), None)


def _strangers(family: MlxFamily, source: Weights) -> list[str]:
    """Return the source's tensors that mlx-lm's model has no place for."""
    stacked = {matrix.tensor: f"{matrix.name}.weight" for matrix in source.matrices.values() if matrix.stacked}
    kept = (name for name in source.tensors if name not in source.dropped and not _why_dropped(name))
    return [name for name in kept if not family.has_place_for(family.to_mlx(stacked.get(name, name)))]
