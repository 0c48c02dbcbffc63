"""Decides whether a checkpoint and its source write long answers, and has them do so."""

import gc
from dataclasses import dataclass
from functools import partial

import torch

from quantize import data, heap
from quantize.config.settings import ScoringSettings
from quantize.evaluation.generation import TextGenerator
from quantize.evaluation.long_answers import PROMPTS, answer_at_length, long_prompts
from quantize.jsonfile import Json
from quantize.planning.low_bits import wants_long_answers
from quantize.runs.workspace import machine
from quantize.runs.workspace.shared_results import Shared
from quantize.serving.kv_cache import Cache
from quantize.source.matrices import context_length
from quantize.source.weights import Weights

_FLOAT32_CACHE = 2  # `Cache` counts 16 bits for a value


@dataclass(frozen=True)
class LongAnswering:
    settings: ScoringSettings
    source: Weights
    encoder: data.Encoder
    device: torch.device

    def run(self, quantized: Weights, shared: Shared, source_id: object) -> tuple[Json | None, list[str]]:
        """Return the content of a `LongAnswers` if they are due, or else a note on why they were skipped."""
        matrices = quantized.matrices
        stored = ((matrices[name], module.scheme) for name, module in quantized.packed.items() if name in matrices)
        if not wants_long_answers(self.settings.eval, stored):
            return None, []
        limit = self.settings.eval.long_tokens
        tokens = max(map(len, long_prompts(self.encoder))) + limit
        has_room = machine.has_room_to_decode(self.source, self.device)
        if obstacle := self._obstacle(tokens, has_room):
            return None, [f"The long answers were skipped, so loops would go unseen: {obstacle}."]
        ask = partial(self._answers, has_room=has_room)
        inputs = [source_id, limit, long_prompts(self.encoder), self.encoder.stop_ids]
        theirs = shared.once("answers", inputs, lambda: {"answers": ask("source", self.source)})["answers"]
        rows = zip(PROMPTS, theirs, ask("checkpoint", quantized), strict=True)
        answers = [{"prompt": prompt, "source": source, "checkpoint": ours} for prompt, source, ours in rows]
        return {"max_tokens": limit, "answers": answers}, []

    def _obstacle(self, tokens: int, has_room: bool) -> str | None:
        """Say why sequences of so many tokens cannot be written here, or would cost too much to be a default."""
        if tokens > (context := context_length(self.source.config) or tokens):
            return f"they may reach {tokens:,} tokens, and the model takes {context:,}. Lower eval.long_tokens"
        cache = _FLOAT32_CACHE * len(PROMPTS) * Cache(self.source).sequence_bytes(tokens)
        if (needed := machine.bytes_to_hold(self.source) + cache) > machine.free_memory(self.device):
            return f"they hold the whole source in memory, with its KV cache ({needed / 1e9:,.1f} GB)"
        if self.settings.eval.long_answers == "auto":
            if not self.settings.keep_source:
                return "the source would be fetched again. eval.long_answers=true does that"
            if self.device.type == "cpu" and not has_room:
                return "there is no room for the model in float32. eval.long_answers=true runs them without, slowly"
        return None

    def _answers(self, whose: str, weights: Weights, has_room: bool) -> list[Json]:
        label, limit = f"Writing long answers with the {whose}", self.settings.eval.long_tokens
        load = partial(TextGenerator, weights, self.encoder, self.device, self.settings.trust_remote_code, has_room)
        answers = answer_at_length(label, load(), self.encoder, limit)
        gc.collect()  # hooks tie a model in cycles
        heap.trim()
        return answers
