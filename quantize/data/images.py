"""Rows with images, through the model's own processor."""

import io
from collections.abc import Mapping
from difflib import SequenceMatcher
from typing import Any

import torch
from PIL import Image, ImageOps

from quantize.data.encoder import Encoder
from quantize.data.roles import Role, run_of
from quantize.data.rows import Picture, Row
from quantize.data.samples import Inputs
from quantize.errors import QuantizeError, suggest

# Pillow also reads formats that start other programs (EPS).
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
_MIN_TEXT_AFTER_IMAGE = 8


def process(row: Row, text: str, encoder: Encoder, options: Mapping[str, Any]) -> Inputs:
    """The model's inputs for `row`, whose conversation reads `text`. `input_ids` is [1, length]."""
    processor = encoder.processor
    _check_options(processor, options)
    pictures = [_open(picture, row.where) for picture in row.pictures]
    has_bos = tuple(encoder.encode(text)[: len(encoder.bos)]) == encoder.bos
    try:
        inputs = processor(
            text=[text], images=[pictures], add_special_tokens=not has_bos, return_tensors="pt", **options
        )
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
    """`roles` are those of `bare`, the text's tokens before the processor put each image's in."""
    found = bytearray(run_of(Role.IMAGE, len(expanded)))
    for own, at, length in SequenceMatcher(None, bare, expanded, autojunk=False).get_matching_blocks():
        found[at : at + length] = roles[own : own + length]
    return bytes(found)


def _runs_along_tokens(name: str, value: torch.Tensor, tokens: torch.Tensor) -> bool:
    return value.shape[:2] == tokens.shape and not name.startswith(("pixel", "image"))


def _image_token_ids(encoder: Encoder) -> list[int]:
    """Processors and tokenizers disagree on where this is kept, and some have several."""
    owners = (encoder.processor, encoder.tokenizer)
    ids = [getattr(owner, "image_token_id", None) for owner in owners]
    names = [getattr(owner, "image_token", None) for owner in owners]
    ids += [encoder.tokenizer.convert_tokens_to_ids(str(name)) for name in names if name]
    return [token for token in ids if isinstance(token, int)]


def _check_options(processor: Any, options: Mapping[str, Any]) -> None:
    """transformers would log an unknown option and go on without it."""
    from transformers.processing_utils import ImagesKwargs

    accepted = getattr(processor.image_processor, "valid_kwargs", ImagesKwargs)
    known = sorted(set(accepted.__annotations__) - {"return_tensors", "device"})
    for name in options:
        if name not in known:
            raise QuantizeError(
                f"The model's image processor has no option {name!r}.{suggest(name, known)} It has {', '.join(known)}."
            )


def _open(picture: Picture, where: object) -> Image.Image:
    """The image as a viewer shows it: upright, and on white where it is transparent."""
    source = io.BytesIO(picture.source) if isinstance(picture.source, bytes) else picture.source
    try:
        with Image.open(source, formats=_FORMATS) as file:
            image = ImageOps.exif_transpose(file).convert("RGBA")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        name = "the image" if isinstance(picture.source, bytes) else picture.source
        reason = "unknown format" if isinstance(error, Image.UnidentifiedImageError) else error
        raise QuantizeError(
            f"{where}: cannot read {name} ({reason}). Images must be one of {', '.join(_FORMATS)}, "
            "and a path is relative to the file that names it."
        ) from None
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
