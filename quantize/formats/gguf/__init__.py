"""GGUF, which llama.cpp, Ollama and LM Studio load."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from torch import Tensor

from calibrators import Quantized
from calibrators.formats import SCHEMES, Scheme
from calibrators.formats.ggml import FORMATS, Ggml
from calibrators.registry import Chain
from calibrators.solvers.max import Max
from calibrators.solvers.mse import Mse
from quantize.config.hardware import Hardware
from quantize.config.recipe import Recipe, Rule
from quantize.engine.model.architecture import decoder_settings
from quantize.engine.record import Record
from quantize.errors import QuantizeError, some
from quantize.formats.base import Checkpoint, Export
from quantize.formats.gguf import blocks, reader, settings, writer
from quantize.formats.gguf.container import Gguf, models_in
from quantize.formats.gguf.families import FAMILIES, Family, family_of
from quantize.formats.gguf.mixes import MIXES, Mix, fitted
from quantize.formats.gguf.preview import Preview, preview, setting_faults
from quantize.formats.gguf.transforms import Transforms, halves
from quantize.formats.gguf.vocabulary import Vocabulary
from quantize.formats.underflow import underflow_warnings
from quantize.jsonfile import Json
from quantize.module_names import condense
from quantize.planning.plan import Choice, Draft, Fate, Plan
from quantize.source.files import Files
from quantize.source.heads import other_purpose
from quantize.source.matrices import Matrix
from quantize.source.tensors import Lazy
from quantize.source.weights import Weights
from quantize.workers import ONE_PROCESS, Workers

_OTHER_PARTS = re.compile(r"(^|\.)(visual|vision_tower|multi_modal_projector|mtp)\.")
_TEXT_ONLY = "a GGUF model holds the text decoder only"
_OTHER_EXPORT = "Choose another export."
_REMEDY = "Give them a rule with another type, such as iq4_nl."
# Where llama.cpp multiplies by NVFP4's tensor scale. Other graphs load it, and leave it unused.
_SCALED = re.compile(r"blk\.\d+\.(attn_(q|k|v|output)|ffn_(gate|up|down))\.weight")
_SCALING = ("llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe")


class GgufExport(Export):
    name = "gguf"
    container = Gguf()
    schemes = (*FORMATS, "mxfp4", "nvfp4", "nvfp4_w4a16")
    stores_mixes = True
    options = ("pre_tokenizer",)
    shard_size = 48 * 10**9  # the hub takes files of up to 50 GB, and Ollama no model in parts
    _last_preview: tuple[Draft, Preview] | None = None

    @classmethod
    def is_meant_for(cls, hardware: Hardware) -> bool:
        return hardware.is_personal

    @classmethod
    def run_command(cls, where: str, files: Iterable[str], context: int | None) -> str:
        first = min((file for file in files if file.endswith(".gguf")), default="model.gguf")
        return f"llama-server -m {where}/{first}" + f" -c {context}" * bool(context)

    def scheme(self, rule: Rule, recipe: Recipe) -> Scheme:
        if rule.scale_encoding:
            raise ValueError(f"the {self.name} export cannot store packed scales; leave out scale_encoding")
        if rule.mix and rule.scheme not in MIXES:
            raise ValueError(f"mix is for {', '.join(MIXES)}, and not {rule.scheme}")
        return blocks.NVFP4 if rule.scheme.startswith("nvfp4") else super().scheme(rule, recipe)

    def fitted(self, source: Weights, recipe: Recipe, matrix: Matrix, choice: Choice) -> Choice | str:
        if (family := family_of(source.config)) is None:
            raise QuantizeError(
                f"The gguf export cannot store this: model_type {source.config.get('model_type')} has no tested "
                f"mapping to llama.cpp. These have: {', '.join(FAMILIES)}. Choose another export."
            )
        transforms, name = _transforms(source), family.to_gguf(f"{matrix.name}.weight")
        if name is None or len(matrix.shape) != 2:
            return choice
        if matrix.tied and not family.graph.needs_head:
            return "it is tied to the embedding table and is stored with it"
        if matrix.role == "router" or halves(name):
            return (
                "llama.cpp runs it in float32"
                if matrix.role == "router"
                else "llama.cpp stores it as two, one transposed"
            )
        kind, width, rule = choice.scheme.name, matrix.shape[1], recipe.rules.get(choice.rule)
        encoded, is_tied = source.encoded(matrix), matrix.role == "embedding" and _table_is_head(source)
        is_head = is_tied or matrix.role == "lm_head"
        is_no_smaller = kind in FORMATS and kind != "f16" and SCHEMES[fitted(kind, width)].bits >= 4
        if recipe.keep_codes and encoded and encoded.origin == "MXFP4" and (is_no_smaller or (rule and rule.mix)):
            kind = "mxfp4"
        elif rule and rule.mix:
            experts = len(next(iter(source.expert_blocks.values()), ())) // 3
            kind = Mix(kind, choice.chain.needs_data, family.architecture, transforms.config, experts).kind(
                name, width, is_head
            )
        if kind == "nvfp4" and is_tied:  # llama.cpp stops at a tied table in it
            kind = "q8_0"
        kind = fitted(kind, width) if kind in FORMATS else kind
        is_scaled = family.architecture in _SCALING and _SCALED.fullmatch(name)
        scheme = blocks.scheme_of(kind, bool(is_scaled), transforms.heads(name))
        assert scheme
        if width % blocks.block_width(scheme) or (transforms.heads(name) and not isinstance(scheme.weights, Ggml)):
            raise QuantizeError(
                f"{matrix.name} cannot be stored as GGUF's {kind}, whose blocks do not fit its columns. {_REMEDY}"
            )
        chain = choice.chain
        if (
            kind != choice.scheme.name and scheme.bits >= 8 and not isinstance(chain.last, Max)
        ):  # a fit would gain nothing
            chain = Chain(chain.methods, Max() if kind == "f16" else Mse())
        return replace(choice, scheme=scheme, chain=chain)

    def unit_of(self, source: Weights, matrix: Matrix) -> str | None:
        return _family(source).to_gguf(f"{matrix.name}.weight")

    def problems(self, draft: Draft) -> Iterator[str]:
        """The file's header is worked out only if nothing else is wrong."""
        if problems := [*self._misfits(draft)]:
            yield from problems
        else:
            faults = self._preview(draft).faults
            yield from (f"llama.cpp would not load it: {fault}. {_OTHER_EXPORT}" for fault in faults)

    def _preview(self, draft: Draft) -> Preview:
        if self._last_preview is None or self._last_preview[0] is not draft:
            source = draft.source
            vocabulary = _vocabulary(_Same(source), self.settings.pre_tokenizer)
            self._last_preview = draft, preview(_transforms(source), draft, _dropped(source), vocabulary)
        return self._last_preview[1]

    def _misfits(self, draft: Draft) -> Iterator[str]:
        source = draft.source
        if purpose := other_purpose(source):
            yield f"llama.cpp would run it as a language model, and {purpose}. {_OTHER_EXPORT}"
        if draft.recipe.kv_cache != "none":
            yield "it has no KV scales; llama.cpp's --cache-type-k quantizes the cache. Set recipe.kv_cache=none."
        if lost := [name for name in draft.choices if source.matrices[name].part != "text"]:
            yield f"{_TEXT_ONLY}, and a rule takes {some(condense(lost))}. Remove that rule."
        family, config = _family(source), _transforms(source).config
        yield from (f"{fault}. {_OTHER_EXPORT}" for fault in setting_faults(family, config))
        stacked = {matrix.tensor for matrix in source.matrices.values() if matrix.stacked}
        wanted = source.tensors.keys() - stacked - _dropped(source).keys() - source.dropped.keys()
        if strangers := sorted(name for name in wanted if not family.to_gguf(name)):
            yield f"llama.cpp's {family.architecture} has no place for {some(condense(strangers))}."
        stacks = defaultdict(set)
        for matrix in (matrix for block in source.expert_blocks.values() for matrix in block if matrix.part == "text"):
            choice = draft.choices.get(matrix.name)
            stacks[str(self.unit_of(source, matrix))].add(choice and choice.scheme)
        if mixed := [name for name, schemes in stacks.items() if len(schemes) > 1]:
            yield f"{some(condense(mixed))} holds all of a layer's experts in one tensor. Give them all one scheme."
        try:
            yield from _vocabulary(_Same(source), self.settings.pre_tokenizer).problems(config.vocab_size)
        except ValueError as error:
            yield f"{source.files.name} cannot be tokenized by llama.cpp: {error}."

    def warnings(self, draft: Draft) -> Iterator[str]:
        source = draft.source
        if count := sum(reason == _TEXT_ONLY for reason in _dropped(source).values()):
            yield f"The {count:,} tensors of the vision tower and MTP layers are left out: {_TEXT_ONLY}."
        family, config = _family(source), _transforms(source).config
        if (context := settings.context_length(family, config)) < config.max_position_embeddings:
            yield (
                f"The file's context length is {context:,} tokens, and not {config.max_position_embeddings:,}: "
                "that is the model's sliding window, which llama.cpp does not apply."
            )
        if settings.has_shifted_ramp(family, config):
            yield (
                "llama.cpp widens YaRN's ramp to whole dimensions, in every GGUF of gpt-oss, so some rotary "
                "frequencies differ from the source's. The scores include that."
            )
        yield from _vocabulary(_Same(source), self.settings.pre_tokenizer).warnings(config.vocab_size)
        asked = ((name, SCHEMES[draft.recipe.rules[choice.rule].scheme]) for name, choice in draft.choices.items())
        if narrow := [name for name, scheme in asked if source.matrices[name].shape[1] % scheme.block]:
            yield f"In llama.cpp's fallback type, since the blocks do not divide their width: {some(condense(narrow))}"

    def fates(self, draft: Draft) -> Mapping[str, Fate]:
        return {name: Fate("dropped", reason) for name, reason in _dropped(draft.source).items()}

    def overhead_bytes(self, draft: Draft) -> int:
        return self._preview(draft).overhead_bytes

    def plain_bytes(self, source: Weights, name: str) -> int:
        tensor, theirs = source.tensors[name], _family(source).to_gguf(name) or "experts.weight"
        return math.prod(tensor.shape) * writer.stored_dtype(theirs, tensor).itemsize

    def weight_tensors(self, matrix: Matrix, choice: Choice, quantized: Quantized) -> Mapping[str, Tensor]:
        scale = {} if quantized.tensor_scale is None else {writer.TENSOR_SCALE: quantized.tensor_scale.reshape(1)}
        return {f"{matrix.name}.{leaf}": one for leaf, one in ({"weight": blocks.to_rows(quantized)} | scale).items()}

    def configs(self, plan: Plan) -> Mapping[str, Json]:
        return {}

    def write(
        self, plan: Plan, tensors: Mapping[str, Lazy], folder: Path, shard_size: int, workers: Workers = ONE_PROCESS
    ) -> dict[str, str]:
        transforms, vocabulary = _transforms(plan.source), _vocabulary(_Same(plan.source), self.settings.pre_tokenizer)
        arranged = writer.arrange(transforms, plan, tensors)
        container = Gguf(writer.metadata(transforms, plan, arranged, vocabulary), len(arranged))
        hashes = container.write_all(arranged, folder, shard_size, workers)
        workers.from_main(lambda: self.write_configs(plan, folder))
        return hashes

    def write_extras(self, plan: Plan, record: Record, checkpoint: Checkpoint, trust_remote_code: bool) -> list[str]:
        def load(name: str) -> Quantized:
            expert, ours = plan.source.matrices[name].expert, family.to_hub(str(family.to_gguf(f"{name}.weight")))
            return checkpoint.weights.packed[str(ours).format(expert and expert.index).removesuffix(".weight")].load()

        family = _family(checkpoint.weights)
        return underflow_warnings(plan, record, load, _REMEDY)

    @classmethod
    def recognises(cls, files: Files, content: Json) -> bool:
        return bool(models_in(files)) and not any(file.endswith(".safetensors") for file in files.sizes)

    def read(self, files: Files, content: Json) -> Checkpoint:
        own = {file: size for file, size in files.sizes.items() if file != "config.json"}  # llama.cpp reads none
        return Checkpoint(self, *reader.read(replace(files, sizes=own)))

    def audit(self, checkpoint: Checkpoint) -> Iterator[str]:
        return reader.audit(checkpoint.weights.files)

    def stored_module(self, weights: Weights, name: str) -> str:
        return (_family(weights).to_gguf(f"{name}.weight") or name).removesuffix(".weight")


def _family(weights: Weights) -> Family:
    return family_of(weights.config) or FAMILIES["llama"]


def _table_is_head(source: Weights) -> bool:
    is_tied = next((matrix.tied for matrix in reversed(source.matrices.values()) if matrix.role == "lm_head"), True)
    return is_tied and not _family(source).graph.needs_head


def _dropped(source: Weights) -> dict[str, str]:
    mtp = {m.name.partition(f".{m.layer}.")[0] + f".{m.layer}." for m in source.matrices.values() if m.part == "mtp"}
    dropped = {name: _TEXT_ONLY for name in source.tensors if _OTHER_PARTS.search(name) or name.startswith(tuple(mtp))}
    return dropped | {name: "llama.cpp computes it" for name in source.tensors if name.endswith(".inv_freq")}


class _Same:
    """A source as a cache's key. Every matrix of it asks for the same things."""

    def __init__(self, source: Weights) -> None:
        self.source = source

    def __hash__(self) -> int:
        return id(self.source)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.source is self.source


def _transforms(source: Weights) -> Transforms:
    return _transforms_of(_Same(source))


@lru_cache(maxsize=1)
def _transforms_of(key: _Same) -> Transforms:
    return Transforms(_family(key.source), decoder_settings(key.source.config))


@lru_cache(maxsize=1)
def _vocabulary(key: _Same, pre_tokenizer: str | None) -> Vocabulary:
    return Vocabulary(key.source.files, pre_tokenizer)
