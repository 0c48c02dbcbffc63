"""GGUF, which llama.cpp, Ollama and LM Studio load."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import ClassVar

from torch import Tensor

from calibrators import Quantized
from calibrators.formats import Scheme
from calibrators.formats.ggml import FORMATS
from quantize.config.hardware import Hardware
from quantize.config.recipe import Recipe, Role, Rule
from quantize.config.settings import ExportSettings
from quantize.engine.model.architecture import decoder_settings
from quantize.engine.record import Record
from quantize.errors import QuantizeError, some
from quantize.formats.base import Checkpoint, EmbeddedTokenizer
from quantize.formats.description import Description
from quantize.formats.export import Export, mixed_stacks, underflow_warnings
from quantize.formats.gguf import blocks, drafter, followers, ngrams, reader, settings, writer
from quantize.formats.gguf.container import Gguf, models_in, read_model
from quantize.formats.gguf.families import FAMILIES, GgufFamily, family_of
from quantize.formats.gguf.files import as_folder
from quantize.formats.gguf.left_out import NO_MTP, left_out
from quantize.formats.gguf.mixes import Mixer, mix_of
from quantize.formats.gguf.pooling import Pooling, pooling_of
from quantize.formats.gguf.projector import reader as projectors
from quantize.formats.gguf.projector.writer import FILE, Projector, beside_decoder, projector_of
from quantize.formats.gguf.stored_vocabulary import embedded_tokenizer
from quantize.formats.gguf.tensor_types import OTHER_TYPE, choice_for, mixer_of, type_warnings
from quantize.formats.gguf.transforms import Transforms
from quantize.formats.gguf.vocabulary import Vocabulary
from quantize.jsonfile import Json
from quantize.module_names import condense
from quantize.planning.plan import Choice, Draft, Fate, Invocation, Plan
from quantize.source.files import Files
from quantize.source.matrices import Matrix
from quantize.source.tensors import Lazy
from quantize.source.weights import Weights
from quantize.workers import ONE_PROCESS, Workers

_TOWER_TYPE = "export.projector gives a vision tower its type"
_OTHER_EXPORT = "Choose another export."
_BESIDE = {FILE: "--mmproj", drafter.FILE: drafter.OPTION}  # the options that name these files to llama-server
_GEMMA_4_DRAFTERS = ("gemma4_assistant", "gemma4_unified_assistant")


@dataclass
class _Model:
    """What is worked out once for a source, since every matrix and every check asks for it."""

    source: Weights
    options: ExportSettings
    _of_experts: dict[object, tuple[Recipe, Choice, Choice | str]] = field(default_factory=dict)  # the latest answers

    def fitted(self, recipe: Recipe, matrix: Matrix, asked: Choice) -> Choice | str:
        """The experts of a stack all get one answer, which is worked out once."""
        encoded = self.source.encoded(matrix)
        stack = matrix.expert and (matrix.expert.block, matrix.leaf, matrix.shape, encoded and encoded.origin)
        if (known := self._of_experts.get(stack)) and known[0] is recipe and known[1] is asked:
            return known[2]
        fit = partial(choice_for, self.transforms, self.mixer, self.source, recipe, matrix)
        answer = self.pooling.fitted(recipe, matrix, followers.fitted(self.family, recipe, matrix, asked, fit))
        if stack:
            self._of_experts[stack] = recipe, asked, answer
        return answer

    @cached_property
    def is_known(self) -> bool:
        return family_of(self.source.config) is not None

    @cached_property
    def family(self) -> GgufFamily:
        """It has an MTP layer only if the file will."""
        family = _family(self.source)
        has_mtp = self.options.mtp and family.graph.mtp and family.drafts_with(self.source.tensors)
        return family if has_mtp else family.without_mtp()

    @cached_property
    def dropped(self) -> dict[str, str]:
        """The tensors that the model's own file leaves out, each with the reason."""
        return left_out(self.family, self.source, self.options.mtp) | dict.fromkeys(self.beside, _TOWER_TYPE)

    @cached_property
    def transforms(self) -> Transforms:
        return Transforms(self.family, decoder_settings(self.source.config))

    @cached_property
    def mixer(self) -> Mixer:
        return mixer_of(self.transforms, self.source)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        rows, is_pooled = self.transforms.config.vocab_size, self.pooling.kind is not None
        return Vocabulary(self.source.files, self.options.pre_tokenizer, rows, is_pooled)

    @cached_property
    def pooling(self) -> Pooling:
        return pooling_of(self.source, self.transforms.family)

    @cached_property
    def beside(self) -> set[str]:
        """The source's tensors that do not go into the model's file as they are."""
        return {*beside_decoder(self.source), *self.pooling.fates}

    @cached_property
    def projector(self) -> Projector:
        return projector_of(self.source, self.options.projector, self.vocabulary.token_id)


class GgufExport(Export):
    name = "gguf"
    container = Gguf()
    schemes = (*FORMATS, "mxfp4", "nvfp4", "nvfp4_w4a16")
    stores_mixes = True
    options = ("pre_tokenizer", "projector", "mtp")
    shard_size = 48 * 10**9  # the hub takes files of up to 50 GB, and Ollama no model in parts
    _last_model: ClassVar[_Model | None] = None  # shared, since `advise` plans one source with many exports
    _last_preview: tuple[Draft, writer.Preview] | None = None

    @classmethod
    def is_meant_for(cls, hardware: Hardware) -> bool:
        return hardware.is_personal

    @classmethod
    def run_command(cls, where: str, files: Iterable[str], context: int | None) -> str:
        names = {file for file in files if file.endswith(".gguf")}
        first = min(names - _BESIDE.keys(), default="model.gguf")
        others = "".join(f" {option} {where}/{file}" for file, option in _BESIDE.items() if file in names)
        return f"llama-server -m {where}/{first}{others}" + (f" -c {context}" if context else "")

    def scheme(self, rule: Rule, recipe: Recipe) -> Scheme:
        mix_of(rule)
        scheme = super().scheme(rule, recipe)
        return blocks.NVFP4 if rule.scheme.startswith("nvfp4") else scheme

    def followers(self, source: Weights) -> Mapping[str, Role]:
        return followers.roles(self._model(source).family, source) if self._model(source).is_known else {}

    def fitted(self, source: Weights, recipe: Recipe, matrix: Matrix, choice: Choice) -> Choice | str:
        if not (model := self._model(source)).is_known:
            raise QuantizeError(f"The gguf export cannot store this: {_unknown(source.config.get('model_type'))}")
        return model.fitted(recipe, matrix, choice)

    def unit_of(self, source: Weights, matrix: Matrix) -> str | None:
        return self._model(source).family.to_gguf(f"{matrix.name}.weight")

    def times_stored(self, source: Weights, matrix: Matrix) -> int:
        return 2 if self._model(source).family.has_drafter and self.unit_of(source, matrix) in drafter.COPIED else 1

    def problems(self, draft: Draft) -> Iterator[str]:
        """Say why the draft cannot be stored. The file's header is worked out only if nothing else is wrong."""
        if problems := [*self._refusals(draft)]:
            yield from problems
        else:
            faults = self._preview(draft).faults
            yield from (f"llama.cpp would not load it: {fault}. {self._way_out(draft)}" for fault in faults)

    def _way_out(self, draft: Draft) -> str:
        has_mtp = self._model(draft.source).family.graph.mtp
        return "If that is in the MTP layer, set export.mtp=false." if has_mtp else _OTHER_EXPORT

    def _model(self, source: Weights) -> _Model:
        model = GgufExport._last_model
        if model is None or model.source is not source or model.options != self.settings:
            model = GgufExport._last_model = _Model(source, self.settings)
        return model

    def _preview(self, draft: Draft) -> writer.Preview:
        if self._last_preview is None or self._last_preview[0] is not draft:
            model = self._model(draft.source)
            preview = writer.preview(model.transforms, draft, model.dropped, model.vocabulary, model.pooling)
            self._last_preview = draft, preview
        return self._last_preview[1]

    def _refusals(self, draft: Draft) -> Iterator[str]:
        source, model = draft.source, self._model(draft.source)
        if refusal := model.pooling.refusal:
            yield f"{refusal}. {_OTHER_EXPORT}"
        if draft.recipe.kv_cache != "none":
            yield "it has no KV scales; llama.cpp's --cache-type-k quantizes the cache. Set recipe.kv_cache=none."
        if lost := [name for name in draft.choices if source.matrices[name].tensor in model.dropped]:
            reason = model.dropped[source.matrices[lost[0]].tensor]
            yield f"a rule takes {some(condense(lost))}, but {reason}. Remove that rule."
        family, config = model.family, model.transforms.config
        yield from (f"{fault}. {_OTHER_EXPORT}" for fault in writer.setting_faults(family, config))
        stacked = {matrix.tensor for matrix in source.matrices.values() if matrix.stacked}
        wanted = source.tensors.keys() - stacked - model.dropped.keys() - source.dropped.keys()
        if strangers := sorted(name for name in wanted if not (family.to_gguf(name) or ngrams.key_of(name))):
            names = some(condense(strangers))
            yield f"llama.cpp's {family.architecture} has no place for {names}. {self._way_out(draft)}"
        yield from mixed_stacks(draft, lambda matrix: self.unit_of(source, matrix))
        yield from ngrams.problems(draft)
        try:
            yield from self._model(source).vocabulary.problems()
            if self.settings.projector and (refusal := self._model(source).projector.refusal):
                yield f"its vision tower cannot be written: {refusal}. Set export.projector=none."
        except ValueError as error:
            yield f"{source.files.name} cannot be tokenized by llama.cpp: {error}."

    def warnings(self, draft: Draft) -> Iterator[str]:
        source, model = draft.source, self._model(draft.source)
        if count := Counter(model.dropped.values())[NO_MTP]:
            yield f"{count:,} tensors of MTP layers are left out: {NO_MTP}."
        if model.family.graph.is_after_9222:
            yield f"Build 9222 of llama.cpp does not run {model.family.model_type} rightly. It needs a later one."
        yield from model.projector.notes
        yield from settings.warnings(model.family, model.transforms.config)
        yield from self._model(source).vocabulary.warnings()
        yield from self._model(source).pooling.warnings(self._model(source).vocabulary)
        yield from type_warnings(draft)
        yield from followers.notes(model.family, draft)

    def fates(self, draft: Draft) -> Mapping[str, Fate]:
        model = self._model(draft.source)
        dropped = {name: Fate("dropped", reason) for name, reason in model.dropped.items()}
        return {**dropped, **model.projector.fates, **model.pooling.fates}

    def invocation(self, draft: Draft) -> Invocation:
        model = self._model(draft.source)
        files = (FILE,) * bool(model.projector.tensors) + (drafter.FILE,) * model.family.has_drafter
        return Invocation(files, model.pooling.run_options)

    def overhead_bytes(self, draft: Draft) -> int:
        return self._preview(draft).overhead_bytes + self._model(draft.source).projector.overhead_bytes

    def plain_bytes(self, source: Weights, name: str) -> int:
        if name in (model := self._model(source)).beside:
            return model.projector.sizes.get(name, 0)
        tensor, theirs = source.tensors[name], model.family.to_gguf(name) or "experts.weight"
        return 0 if ngrams.key_of(name) else math.prod(tensor.shape) * writer.stored_dtype(theirs, tensor).itemsize

    def weight_tensors(self, matrix: Matrix, choice: Choice, quantized: Quantized) -> Mapping[str, Tensor]:
        tensors = {f"{matrix.name}.weight": blocks.to_rows(quantized)}
        if quantized.tensor_scale is not None:
            tensors[f"{matrix.name}.{writer.TENSOR_SCALE}"] = quantized.tensor_scale.reshape(1)
        return tensors

    def write(
        self, plan: Plan, tensors: Mapping[str, Lazy], folder: Path, shard_size: int, workers: Workers = ONE_PROCESS
    ) -> dict[str, str]:
        model = self._model(plan.source)
        tensors = {name: tensor for name, tensor in tensors.items() if name not in model.beside}
        arranged = writer.arrange(model.transforms, plan, {**tensors, **model.pooling.tensors})
        hashes: dict[str, str] = {}
        for file, held in zip((None, drafter.FILE), drafter.apart(model.family, arranged), strict=True):
            if held:
                keys = writer.metadata(model.transforms, plan, held, model.vocabulary, model.pooling)
                hashes |= Gguf(keys, len(held), file).write_all(held, folder, shard_size, workers)
        hashes |= model.projector.write(folder, workers)
        workers.from_main(lambda: self.write_configs(plan, folder))
        return hashes

    def write_extras(self, plan: Plan, record: Record, checkpoint: Checkpoint, trust_remote_code: bool) -> list[str]:
        def load(name: str) -> Quantized:
            expert, ours = plan.source.matrices[name].expert, family.to_hub(str(family.to_gguf(f"{name}.weight")))
            return checkpoint.weights.packed[str(ours).format(expert and expert.index).removesuffix(".weight")].load()

        family = _family(checkpoint.weights)
        return underflow_warnings(plan, record, load, OTHER_TYPE)

    @classmethod
    def recognises(cls, files: Files, config: Json) -> bool:
        return bool(models_in(files)) and not any(file.endswith(".safetensors") for file in files.sizes)

    def read(self, files: Files, config: Json) -> Checkpoint:
        return projectors.with_projectors(reader.read(self, files))

    def read_source(self, files: Files, config: Json) -> Weights:
        source = as_folder(reader.read(self, files, f16_is_plain=True).as_source())
        return drafter.noting_unread(projectors.noting_projectors(source, files), files)

    def describe(self, files: Files, config: Json) -> Description:
        return reader.describe(files)

    def embedded_tokenizer(self, files: Files) -> EmbeddedTokenizer:
        return embedded_tokenizer(read_model(files).metadata, files.name)

    def audit(self, checkpoint: Checkpoint) -> Iterator[str]:
        yield from reader.audit(checkpoint.weights.files)
        yield from projectors.audit(checkpoint.weights)

    def stored_module(self, weights: Weights, name: str) -> str:
        return (_family(weights).to_gguf(f"{name}.weight") or name).removesuffix(".weight")


def _unknown(model_type: str | None) -> str:
    if model_type in _GEMMA_4_DRAFTERS:
        return (
            "it is Gemma 4's drafter, which runs only beside that model. Convert it with llama.cpp's "
            f"convert_hf_to_gguf.py, and give it to llama-server as {drafter.OPTION} FILE."
        )
    return (
        f"model_type {model_type} has no tested mapping to llama.cpp. docs/gguf-families.md lists those that have. "
        f"{_OTHER_EXPORT}"
    )


def _family(weights: Weights) -> GgufFamily:
    return family_of(weights.config) or FAMILIES["llama"]
