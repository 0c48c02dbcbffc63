"""How an embedder or a reranker is asked, and how its last hidden states become an embedding or a relevance.

Both follow the files of sentence-transformers, which is not needed to score.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from jinja2 import TemplateError
from safetensors.torch import load_file
from torch import Tensor

from quantize.errors import QuantizeError, brief
from quantize.jsonfile import Json, read_json
from quantize.source.files import Files
from quantize.source.heads import TOKEN_SCORER, other_purpose, sentence_kinds
from quantize.source.matrices import text_config
from quantize.source.weights import Weights

SCORE_HEAD = "score.weight"
_MODEL_FILE, _MODULE_FILE = "config_sentence_transformers.json", "sentence_bert_config.json"
_PROMPT_NAMES: dict[tuple[str, ...], tuple[str, ...]] = {
    ("query",): ("query",),
    ("document",): ("document", "passage", "corpus"),
}
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"Identity": lambda x: x, "Tanh": torch.tanh}
# Each takes [tokens, width], and the tokens' positions from 1 as [tokens, 1]. Several are joined in this order.
_POOLINGS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda states, places: states[0],
    "max": lambda states, places: states.amax(0),
    "mean": lambda states, places: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, places: states.sum(0) / len(states) ** 0.5,
    "weightedmean": lambda states, places: (states * places).sum(0) / places.sum(),
    "lasttoken": lambda states, places: states[-1],
}
_OLDER_KEYS = ("cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens", "lasttoken")


class Question(NamedTuple):
    tokens: tuple[int, ...]
    prompt: int  # how many of them are the prompt's


Finish = Callable[
    [Question, Tensor], Tensor
]  # from the hidden states [tokens, width] to an embedding, or to one number


@dataclass(frozen=True)
class Readout:
    kind: Literal["embedder", "reranker"]
    files: Files
    # An embedder's: how it pools, the classes of the modules after that, and what those do.
    modes: tuple[str, ...] = ()
    pools_prompt: bool = True
    steps: tuple[str, ...] = ()
    functions: tuple[Callable[[Tensor], Tensor], ...] = ()
    # A reranker's: the tokens for yes and no, if it has no head of its own, and the token that it does not score.
    answers: tuple[int, ...] = ()
    padding: int | None = None

    @property
    def prompts(self) -> Json:
        return _json(self.files, _MODEL_FILE).get("prompts") or {}

    @property
    def has_template(self) -> bool:
        return bool((_json(self.files, _MODULE_FILE).get("modality_config") or {}).get("message"))

    def scored_place(self, asked: Question) -> int:
        """Return the position that a reranker scores: as in transformers, the last that is not padding."""
        return max(at for at, token in enumerate(asked.tokens) if token != self.padding)

    def finish_for(self, weights: Weights) -> Finish:
        """Return the last step of the model with these weights. A reranker's head is the checkpoint's own."""
        if self.kind == "embedder":
            return partial(_embed, self.modes, self.pools_prompt, self.functions)
        yes, no = ranking_rows(weights, self.answers)
        return lambda asked, states: states[self.scored_place(asked)] @ (yes - no)

    def ask(self, tokenizer: Any, query: str | None = None, document: str | None = None) -> Question:
        """Return the tokens of a query or a document for an embedder, or of both for a reranker."""
        model, module = _json(self.files, _MODEL_FILE), _json(self.files, _MODULE_FILE)
        given = {role: text for role, text in (("query", query), ("document", document)) if text is not None}
        prompts, default = self.prompts, model.get("default_prompt_name")
        names = (*_PROMPT_NAMES.get(tuple(given), ()), default)
        prompt = next((prompts[name] for name in names if name in prompts), None) or ""
        if form := (module.get("modality_config") or {}).get("message"):
            turns = {"system": prompt} if prompt else {}
            turns |= given if len(given) > 1 else {"user": query or document}
            is_flat = form.get("format") == "flat"
            messages = [
                {"role": r, "content": t if is_flat else [{"type": "text", "text": t}]} for r, t in turns.items()
            ]
            options = (module.get("processing_kwargs") or {}).get("chat_template") or {}
            try:
                text = tokenizer.apply_chat_template(messages, **options | {"tokenize": False})
            except (TemplateError, ValueError) as error:
                raise QuantizeError(
                    f"The chat template of {self.files.name} cannot put a query to it ({brief(str(error))}). "
                    "Mend the template, or set eval=none."
                ) from error
            return Question(tuple(tokenizer(text, add_special_tokens=False)["input_ids"]), 0)
        first, *second = given.values()
        alone = tokenizer(prompt)["input_ids"] if prompt else []
        length = len(alone) - bool(alone and alone[-1] in tokenizer.all_special_ids)
        return Question(tuple(tokenizer(prompt + first, *second)["input_ids"]), length)


def find_readout(source: Weights) -> Readout | None:
    """Return None for a language model, and for a model whose modules or head are not known here."""
    if not other_purpose(source):
        return None
    files, modules = source.files, [module for module in sentence_kinds(source.files) if module[0] != "Transformer"]
    if not modules:
        head = source.tensors.get(SCORE_HEAD)
        is_ranker = (
            head and head.shape[0] == 1 and "ForSequenceClassification" in str(source.config.get("architectures"))
        )
        return Readout("reranker", files, padding=text_config(source.config).get("pad_token_id")) if is_ranker else None
    (kind, folder), *rest = modules
    config = _json(files, f"{folder}/config.json")
    if kind == TOKEN_SCORER and not rest and isinstance(config.get("true_token_id"), int):
        answers = (config.get(f"{answer}_token_id") for answer in ("true", "false"))
        return Readout("reranker", files, answers=tuple(token for token in answers if token is not None))
    steps, modes = [_step(files, *module) for module in rest], _modes(config)
    known = [step for step in steps if step]
    if kind != "Pooling" or not config or len(known) < len(steps) or not all(mode in _POOLINGS for mode in modes):
        return None
    return Readout(
        "embedder",
        files,
        tuple(modes),
        config.get("include_prompt", True),
        tuple(kind for kind, _ in rest),
        tuple(known),
    )


def _json(files: Files, file: str) -> Json:
    file = PurePosixPath(file).as_posix()
    return read_json(files.path(file)) if file in files.sizes else {}


def _modes(config: Json) -> list[str]:
    if named := config.get("pooling_mode"):
        return list(map(str, named)) if isinstance(named, list) else [str(named)]
    older = zip(_POOLINGS, _OLDER_KEYS, strict=True)
    return [mode for mode, key in older if config.get(f"pooling_mode_{key}")] or ["mean"]


def _step(files: Files, kind: str, folder: str) -> Callable[[Tensor], Tensor] | None:
    """Return what a module after the pooling does, or None if that is not known."""
    if kind == "Normalize":
        return partial(F.normalize, dim=-1)
    config, weights = _json(files, f"{folder}/config.json"), f"{folder}/model.safetensors"
    activation = _ACTIVATIONS.get(str(config.get("activation_function")).rpartition(".")[2])
    if kind != "Dense" or not activation or config.get("use_residual") or weights not in files.sizes:
        return None

    def dense(x: Tensor) -> Tensor:
        tensors = {name: tensor.float() for name, tensor in load_file(files.path(weights)).items()}
        return activation(F.linear(x, tensors["linear.weight"], tensors.get("linear.bias")))

    return dense


def _embed(
    modes: Sequence[str],
    with_prompt: bool,
    steps: Sequence[Callable[[Tensor], Tensor]],
    asked: Question,
    states: Tensor,
) -> Tensor:
    start, places = 0 if with_prompt else asked.prompt, torch.arange(1, len(states) + 1)[:, None]
    embedding = torch.cat([_POOLINGS[mode](states[start:], places[start:]) for mode in modes])
    for step in steps:
        embedding = step(embedding)
    return embedding


def ranking_rows(weights: Weights, answers: Sequence[int]) -> Tensor:
    """Return the two rows, [2, width], whose products with a hidden state differ by its relevance.

    They come from the model's own head if it has one, and otherwise from the logits of the tokens for yes and no.
    """
    if SCORE_HEAD in weights.tensors:
        rows = weights.tensors[SCORE_HEAD].read()
    else:
        (head,) = (m.tensor for m in weights.matrices.values() if m.role == "lm_head" and m.part == "text")
        rows = torch.cat([weights.tensors[head].read(slice(token, token + 1)) for token in answers])
    return F.pad(rows.float(), (0, 0, 0, 2 - len(rows)))
