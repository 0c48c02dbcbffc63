"""Checks that samples and prompts fit a model, and keeps a run's copy of its calibration tokens."""

from collections.abc import Iterable
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file

from quantize.data import Batch, Samples
from quantize.data.prompts import Prompt
from quantize.errors import QuantizeError
from quantize.source.matrices import context_length, text_config
from quantize.source.weights import Weights

TOKENS = "calibration_tokens.safetensors"


def check_fit(source: Weights, samples: Samples, length_key: str) -> None:
    ids = [batch.inputs["input_ids"] for batch in samples.batches]
    longest, limit = max(rows.shape[1] for rows in ids), context_length(source.config)
    if limit and longest > limit:
        raise QuantizeError(f"Samples have {longest:,} tokens, and the model takes {limit:,}. Lower {length_key}.")
    highest, vocabulary = max(int(rows.max()) for rows in ids), text_config(source.config).get("vocab_size")
    if vocabulary and highest >= vocabulary:
        raise QuantizeError(
            f"The tokenizer of {source.files.name} gives token {highest:,}, but its model knows only {vocabulary:,}. "
            "Put the model's own tokenizer files in its folder."
        )


def check_prompts(source: Weights, prompts: Iterable[Prompt], new_tokens: int, key: str) -> None:
    limit = context_length(source.config)
    for prompt in prompts:
        if limit and len(prompt.tokens) + new_tokens > limit:
            raise QuantizeError(
                f"{prompt.where} has {len(prompt.tokens):,} tokens and its answer up to {new_tokens:,}, and the model "
                f"takes {limit:,}. Shorten it, or lower {key}."
            )


def save_tokens(samples: Samples, folder: Path) -> None:
    tensors = {
        f"{index:05d}.{batch.task}": batch.inputs["input_ids"].int() for index, batch in enumerate(samples.batches)
    }
    save_file(tensors, folder / TOKENS)


def load_tokens(folder: Path) -> Samples | None:
    if not (folder / TOKENS).exists():
        return None
    try:
        stored = sorted(load_file(folder / TOKENS).items())
    except SafetensorError as error:
        raise QuantizeError(
            f"{folder / TOKENS} is damaged ({error}). Restore it, or delete it to score without."
        ) from error
    return Samples(tuple(Batch(name.partition(".")[2], {"input_ids": ids.long()}) for name, ids in stored), {}, ())
