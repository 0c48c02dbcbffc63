"""What makes a GGUF model an embedder or a reranker: its pooling, and a reranker's head and prompt."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import PurePath

import torch
from gguf import GGUFValue, GGUFWriter, Keys, PoolingType

from calibrators.registry import get_chain, without_data
from quantize.config.recipe import Recipe
from quantize.errors import QuantizeError
from quantize.formats.gguf.families import RANKING_HEAD, GgufFamily
from quantize.formats.gguf.vocabulary import Vocabulary
from quantize.jsonfile import Json
from quantize.planning.plan import Choice, Fate
from quantize.source.heads import RANKS_BY_TOKENS, STATED_POOLING, other_purpose
from quantize.source.matrices import Matrix, text_config
from quantize.source.readout import SCORE_HEAD, Readout, find_readout, ranking_rows
from quantize.source.side_files import SENTENCE_MODULES
from quantize.source.tensors import Computed, Lazy
from quantize.source.weights import Weights
from quantize.tokens import probes

_MODES = {"mean": PoolingType.MEAN, "cls": PoolingType.CLS, "lasttoken": PoolingType.LAST}
# In these architectures llama.cpp gives a pair the softmax of two products with its last hidden state.
_RANKING = ("qwen3", "qwen3vl")
_TEMPLATE = Keys.Tokenizer.CHAT_TEMPLATE_N.format(name="rerank")
_NO_LOGITS = "a model that pools needs no logits"
_QUERY, _DOCUMENT = "{query}", "{document}"  # the places in that template
_BOTH_WAYS = (("is_causal", False), ("use_bidirectional_attention", True))
_LONG_TEXTS = "{} refuses {} of over 512 tokens. For longer ones, start it with larger batches, as in -b 8192 -ub 8192."
_UNMARKED_RERANKER = (
    f"Its name suggests a reranker, but no {SENTENCE_MODULES} says how it ranks, so the file is a language model. "
    "For llama-server --reranking, save it as a CrossEncoder of sentence-transformers first."
)


@dataclass(frozen=True)
class Pooling:
    """How llama.cpp gets one answer from a text's hidden states. A language model has no `kind`."""

    kind: PoolingType | None = None
    readout: Readout | None = None  # None if the source is a GGUF model, which states its pooling
    template: str | None = None  # what such a source has
    tensors: Mapping[str, Lazy] = field(default_factory=dict)  # a reranker's head, by its name on the hub
    fates: Mapping[str, Fate] = field(default_factory=dict)  # of the source's heads
    refusal: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def run_options(self) -> tuple[str, ...]:
        return () if self.kind is None else ("--reranking" if self.kind == PoolingType.RANK else "--embeddings",)

    def fitted(self, recipe: Recipe, matrix: Matrix, choice: Choice | str) -> Choice | str:
        """Amend a choice for a model whose next-token head is never run."""
        if self.kind is None or isinstance(choice, str):
            return choice
        if matrix.tensor in self.fates:
            return _NO_LOGITS
        if matrix.role == "embedding" and choice.chain.needs_data:  # a tied table would be fitted to that head's inputs
            chain = get_chain(without_data(choice.scheme), choice.scheme, recipe.calibrator_options())
            return replace(choice, chain=chain)
        return choice

    def keys(self, architecture: str, vocabulary: Vocabulary) -> dict[str, GGUFValue]:
        writer = GGUFWriter(None, architecture)
        writer.kv_data[0].clear()
        if self.kind is not None:
            writer.add_pooling_type(self.kind)
        if self.kind == PoolingType.RANK:
            writer.add_classifier_output_labels(["yes", "no"])
            writer.add_string(_TEMPLATE, self._template(vocabulary) or "")  # an empty one is not written
        return writer.kv_data[0]

    def warnings(self, vocabulary: Vocabulary) -> tuple[str, ...]:
        if not (self.readout and (template := self._template(vocabulary))):
            return self.notes
        prompt = template.replace(_QUERY, probes.SENTENCE).replace(_DOCUMENT, probes.WORDS)
        if vocabulary.source.encode(prompt) == _pair(self.readout, vocabulary, probes.SENTENCE, probes.WORDS):
            return self.notes
        return (*self.notes, "llama.cpp gives a query and a document other tokens at their edges than the source does.")

    def _template(self, vocabulary: Vocabulary) -> str | None:
        """Return the text around a query and a document. Without any, llama.cpp joins the tokens of the two."""
        if not self.readout or self.kind != PoolingType.RANK:
            return self.template
        ids = _pair(self.readout, vocabulary, _QUERY, _DOCUMENT)
        template = vocabulary.source.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        if _QUERY not in template or _DOCUMENT not in template:
            raise QuantizeError(
                f"The chat template of {self.readout.files.name} leaves out the query or the document. Mend it."
            )
        return None if template == _QUERY + _DOCUMENT and not any(vocabulary.source.frame) else template


def _pair(readout: Readout, vocabulary: Vocabulary, query: str, document: str) -> list[int]:
    """Return the tokens of a pair, up to the one whose hidden state is scored."""
    asked = readout.ask(vocabulary.source.tokenizer, query, document)
    return list(asked.tokens[: readout.scored_place(asked) + 1])


def stated_pooling(architecture: str, keys: Json) -> Json:
    """Return the entry of a config that stands for a file's pooling, if it has any."""
    if (kind := keys.get(f"{architecture}.pooling_type")) not in (*_MODES.values(), PoolingType.RANK):
        return {}
    template = keys.get(_TEMPLATE)
    return {STATED_POOLING: {"type": kind, "template": template if isinstance(template, str) else None}}


def ranking_shapes(architecture: str, keys: Json, width: int) -> dict[str, tuple[int, ...]]:
    """Return the shape of the head that a file with these keys needs to rank, if it ranks."""
    if architecture not in _RANKING or keys.get(f"{architecture}.pooling_type") != PoolingType.RANK:
        return {}
    labels = keys.get(f"{architecture}.classifier.output_labels")
    return {RANKING_HEAD: (len(labels) if isinstance(labels, list) else 1, width)}


def pooling_of(source: Weights, family: GgufFamily) -> Pooling:
    if (pooling := _pooling_of(source, family)).kind is None:
        return pooling
    heads = (m.tensor for m in source.matrices.values() if m.role == "lm_head" and m.part == "text" and not m.tied)
    fates = {} if family.graph.needs_head else dict.fromkeys(heads, Fate("dropped", _NO_LOGITS))
    if SCORE_HEAD in source.tensors and pooling.tensors:
        fates[SCORE_HEAD] = Fate("converted", f"it becomes {RANKING_HEAD}")
    return replace(pooling, fates=fates, notes=(*pooling.notes, *_notes_of_serving(source, pooling.kind)))


def _notes_of_serving(source: Weights, kind: PoolingType) -> Iterator[str]:
    if kind == PoolingType.RANK:
        yield _LONG_TEXTS.format("Build 9222 of llama-server", "a query and document")
    elif kind != PoolingType.LAST:
        yield _LONG_TEXTS.format("With this pooling, llama-server", "a text")
    if any(name.startswith("AutoModel") for name in source.config.get("auto_map") or ()):
        yield (
            "llama.cpp runs a plain decoder, and not the model's own code. If that code attends both ways or adds "
            "a head, the file's answers are not the source's."
        )


def _pooling_of(source: Weights, family: GgufFamily) -> Pooling:
    if not (purpose := other_purpose(source)):
        return Pooling(notes=(_UNMARKED_RERANKER,) if "rerank" in PurePath(source.files.name).name.lower() else ())
    if stated := source.config.get(STATED_POOLING):
        head = {SCORE_HEAD: _head(source, ())} if SCORE_HEAD in source.tensors else {}
        return Pooling(PoolingType(stated["type"]), template=stated["template"], tensors=head)
    sections = source.config, text_config(source.config)
    if any(section.get(key) is value for section in sections for key, value in _BOTH_WAYS):
        return Pooling(refusal="its attention is not causal, and only a decoder's is written")
    if not (readout := find_readout(source)):
        return Pooling(refusal=f"llama.cpp would run it as a language model, but {purpose}")
    if readout.kind == "embedder":
        return _of_embedder(readout)
    if family.architecture in _RANKING:
        return Pooling(PoolingType.RANK, readout, tensors={SCORE_HEAD: _head(source, readout.answers)})
    cause = f"llama.cpp ranks only with {' and '.join(_RANKING)}, and not with {family.architecture}"
    if purpose != RANKS_BY_TOKENS:
        return Pooling(refusal=cause)
    return Pooling(notes=(f"The file is a language model, whose logits a client has to compare: {cause}.",))


def _head(source: Weights, answers: tuple[int, ...]) -> Lazy:
    width = next(matrix.shape[1] for matrix in source.matrices.values() if matrix.role == "embedding")
    return Computed(torch.float32, (2, width), lambda: ranking_rows(source, answers))


def _of_embedder(readout: Readout) -> Pooling:
    modes, has_prompts = readout.modes, any(readout.prompts.values())
    if len(modes) > 1 or modes[0] not in _MODES:
        return Pooling(refusal=f"it pools by {' and '.join(modes)}, and llama.cpp by one of {', '.join(_MODES)}")
    if "Dense" in readout.steps:
        return Pooling(refusal="it has a Dense module after its pooling, which is not written")
    if has_prompts and not readout.pools_prompt and modes[0] != "lasttoken":
        return Pooling(refusal="it leaves its prompt out of the pooling, and llama.cpp pools every token")
    notes = []
    if has_prompts or readout.has_template:
        notes.append(
            "llama.cpp embeds a text as it is. Give it each text with the prompt or the chat template that "
            "sentence-transformers would add."
        )
    if "Normalize" not in readout.steps:
        notes.append('llama-server normalizes embeddings, and the source does not. Ask with "embd_normalize": -1.')
    return Pooling(_MODES[modes[0]], readout, notes=tuple(notes))
