"""Generates text with a whole model in memory."""

import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch

from quantize.data import Encoder
from quantize.engine.model.decoding import Decoder
from quantize.engine.model.resident import keep_decoded, load_resident
from quantize.source.weights import Weights


class Steps(Protocol):
    """What a `Decoder` offers."""

    def __call__(self, rows: Sequence[Sequence[int]]) -> torch.Tensor: ...

    def keep(self, rows: Sequence[int]) -> None: ...


@dataclass
class Answer:
    tokens: list[int] = field(default_factory=list)
    log_probabilities: list[float] = field(default_factory=list)
    finite_steps: int = 0
    seconds: float = 0.0
    has_ended: bool = False

    @property
    def is_finite(self) -> bool:
        return self.finite_steps == len(self.tokens)

    @property
    def finish_reason(self) -> str:
        return "stop" if self.has_ended else "length"

    def text(self, encoder: Encoder) -> str:
        return encoder.tokenizer.decode(self.tokens, skip_special_tokens=True).strip()


def _likeliest(logits: torch.Tensor) -> int:
    return int(logits.argmax())


class TextGenerator:
    def __init__(
        self, weights: Weights, encoder: Encoder, device: torch.device, trust_remote_code: bool, has_room: bool = False
    ) -> None:
        """Load the model. If there is room, each matrix is decoded once, and not at each use."""
        gc.collect()  # hooks tie a model in cycles, and this one needs the memory of the last
        self._model = load_resident(weights, device, trust_remote_code, holds_experts=device.type != "cpu")
        if has_room:
            keep_decoded(self._model, device)
        self._stops = set(encoder.stop_ids)

    def answer(
        self,
        prompts: Sequence[Sequence[int]],
        max_tokens: int,
        advance: Callable[[float], None],
        step: Steps | None = None,
        choose: Callable[[torch.Tensor], int] = _likeliest,
        gives_up: Callable[[Sequence[int]], bool] = lambda tokens: False,
    ) -> list[Answer]:
        """Answer the prompts as one batch, which an answer leaves when it ends or `gives_up` is true of its tokens.

        `step` stands in for the model.
        """
        step, started, rows = step or Decoder(self._model), time.monotonic(), list(prompts)
        answers = [Answer() for _ in prompts]
        going = list(answers)
        for _ in range(max_tokens):
            for answer, logits in zip(going, step(rows) if going else (), strict=True):
                answer.tokens.append(token := choose(logits))
                answer.log_probabilities.append(logits.float().log_softmax(-1)[token].item())
                answer.finite_steps += bool(logits.isfinite().all())
                answer.seconds = round(time.monotonic() - started, 2)
                answer.has_ended = token in self._stops
            places = [place for place, answer in enumerate(going) if not (answer.has_ended or gives_up(answer.tokens))]
            if 0 < len(places) < len(going):
                step.keep(places)
            going = [going[place] for place in places]
            rows = [answer.tokens[-1:] for answer in going]
            advance(len(prompts) / max_tokens)
        return answers

    def log_probabilities(self, prompt: Sequence[int], tokens: Sequence[int]) -> list[float]:
        """Return the log probability of each of `tokens`, had this model been made to write them."""
        logits = Decoder(self._model).last([*prompt, *tokens[:-1]], len(tokens))
        return logits.float().log_softmax(-1)[range(len(tokens)), list(tokens)].tolist()
