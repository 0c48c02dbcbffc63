"""Makes a sample of a row with images, through the model's own processor."""

from collections.abc import Mapping
from difflib import SequenceMatcher
from typing import Any

import torch

from quantize.data.encoder import Encoder
from quantize.data.roles import Role, run_of
from quantize.data.rows import Row
from quantize.data.sampling.image_decoding import open_images
from quantize.data.sampling.long_text import STRETCH_CHARACTERS
from quantize.data.sampling.samples import Inputs
from quantize.data.sampling.scanning import MAX_CHARS_PER_TOKEN
from quantize.errors import QuantizeError, suggest

_MIN_TEXT_AFTER_IMAGE = 8
_MOST_TEXT_BEFORE_IMAGE = 2**20


def usable_length(row: Row, text: str, encoder: Encoder, seq_len: int) -> int:
    """Return how many characters of `text` are sure to hold all that `shorten` will keep."""
    mark = encoder.image_token
    last_image = text.rfind(mark) if mark and mark in text else len(text)
    if last_image > _MOST_TEXT_BEFORE_IMAGE:
        raise QuantizeError(
            f"{row.where}: this row has over {_MOST_TEXT_BEFORE_IMAGE:,} characters before its last image, and a row "
            "with images is one sample. Shorten it, or remove it."
        )
    return last_image + max(STRETCH_CHARACTERS, MAX_CHARS_PER_TOKEN * seq_len)


def process(row: Row, text: str, encoder: Encoder, options: Mapping[str, Any]) -> Inputs:
    """Return the model's inputs for `row`, whose conversation reads `text`. `input_ids` is [1, length]."""
    processor = encoder.processor
    _check_options(processor, options)
    images = open_images(row.images, row.where)
    has_bos = tuple(encoder.encode(text)[: len(encoder.bos)]) == encoder.bos
    fixed = {"add_special_tokens": not has_bos, "return_tensors": "pt", "verbose": False}
    try:
        inputs = processor(text=[text], images=[images], **fixed, **options)
    except Exception as error:  # Each model's processor has its own checks, and its own exceptions.
        raise QuantizeError(
            f"{row.where}: the model's processor rejected this row ({error}). Check it and the task's `processor` key."
        ) from error
    return {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}


def shorten(inputs: Inputs, encoder: Encoder, seq_len: int) -> Inputs:
    """Cut text after the last image down to `seq_len` tokens in all, or further on where the images need more."""
    tokens = inputs["input_ids"]
    marks = torch.isin(tokens[0], torch.tensor(_image_token_ids(encoder), dtype=tokens.dtype)).nonzero()
    if not len(marks):
        return inputs
    end = int(marks[-1]) + 1
    length = seq_len if end + _MIN_TEXT_AFTER_IMAGE <= seq_len else end + max(_MIN_TEXT_AFTER_IMAGE, seq_len // 4)
    return {
        name: value[:, :length].clone() if _runs_along_tokens(name, value, tokens) else value
        for name, value in inputs.items()
    }


def roles_among_images(bare: list[int], roles: bytes, expanded: list[int]) -> bytes:
    """Return the roles of `expanded`, the tokens with each image's put in, from the `roles` of the `bare` tokens."""
    # Matching takes quadratic time, so the text before the first image and after the last is set aside.
    head = _common_length(bare, expanded)
    tail = _common_length(bare[head:][::-1], expanded[head:][::-1])
    matcher = SequenceMatcher(None, bare[head : len(bare) - tail], expanded[head : len(expanded) - tail], False)
    between = bytearray(run_of(Role.IMAGE, len(expanded) - head - tail))
    for source, target, length in matcher.get_matching_blocks():
        between[target : target + length] = roles[head + source : head + source + length]
    return roles[:head] + between + roles[len(bare) - tail :]


def _common_length(tokens: list[int], others: list[int]) -> int:
    pairs = enumerate(zip(tokens, others, strict=False))
    return next((at for at, (token, other) in pairs if token != other), min(len(tokens), len(others)))


def _runs_along_tokens(name: str, value: torch.Tensor, tokens: torch.Tensor) -> bool:
    return value.shape[:2] == tokens.shape and not name.startswith(("pixel", "image"))


def _image_token_ids(encoder: Encoder) -> list[int]:
    """Return the ids that stand for images. Processors and tokenizers disagree on where they are kept."""
    owners = (encoder.processor, encoder.tokenizer)
    ids = [getattr(owner, "image_token_id", None) for owner in owners]
    names = [getattr(owner, "image_token", None) for owner in owners]
    ids += [encoder.tokenizer.convert_tokens_to_ids(str(name)) for name in names if name]
    return [token for token in ids if isinstance(token, int)]


def _check_options(processor: Any, options: Mapping[str, Any]) -> None:
    """Refuse an unknown option, which transformers would only log."""
    from transformers.processing_utils import ImagesKwargs

    accepted = getattr(processor.image_processor, "valid_kwargs", ImagesKwargs)
    known = sorted(set(accepted.__annotations__) - {"return_tensors", "device"})
    for name in options:
        if name not in known:
            raise QuantizeError(
                f"The model's image processor has no option {name!r}.{suggest(name, known)} It has {', '.join(known)}."
            )
