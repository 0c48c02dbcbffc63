"""Estimates how many tokens a text has, without the wait for transformers or for all of the text to be split."""

from functools import lru_cache
from pathlib import Path

from tokenizers import Tokenizer

from quantize.tokens.loading import FILE, loading

_TYPICAL_BYTES_PER_TOKEN = 3.5  # of the built-in text, with SmolLM2's and Granite's tokenizers
_EXCERPTS, _EXCERPT_LENGTH = 128, 512  # characters


def estimate_tokens(folder: Path, text: str) -> int:
    """Go by how the folder's tokenizer.json splits evenly spaced excerpts, or without one by a typical tokenizer."""
    if not (folder / FILE).is_file():
        return round(len(text.encode()) / _TYPICAL_BYTES_PER_TOKEN)
    step = max(_EXCERPT_LENGTH, len(text) // _EXCERPTS)
    sample = "".join(text[start : start + _EXCERPT_LENGTH] for start in range(0, len(text), step))
    with loading(folder, "tokenizer"):
        return _count((folder / FILE).read_bytes(), sample) * len(text) // max(len(sample), 1)


@lru_cache(maxsize=1)  # `advise` asks the same for each recipe
def _count(definition: bytes, text: str) -> int:
    tokenizer = Tokenizer.from_buffer(definition)
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return len(tokenizer.encode(text, add_special_tokens=False))
