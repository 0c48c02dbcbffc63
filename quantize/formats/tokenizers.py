"""The tokenizer that a checkpoint is served with, and whether two checkpoints tokenize alike."""

from collections.abc import Mapping

from quantize.errors import QuantizeError
from quantize.formats.base import EmbeddedTokenizer
from quantize.formats.registry import identify
from quantize.source.files import Files
from quantize.tokens import ModelTokens, has_tokenizer, probes, read_tokens
from quantize.tokens.loading import filler
from quantize.tokens.sentencepiece_model import SPACE_MARK


def served_tokens(files: Files, trust_remote_code: bool = False) -> ModelTokens:
    """Return the tokenizer, templates and stop tokens of a checkpoint. Those in a weight file come first."""
    embedded = _embedded(files)
    if embedded and embedded.tokens:
        return embedded.tokens
    if embedded and not has_tokenizer(files):
        raise QuantizeError(
            f"The tokenizer in {files.name} ({embedded.kind}) is only llama.cpp's. "
            "Add model=SOURCE to use the source's."
        )
    return read_tokens(files.folder(), trust_remote_code)


def tokenizer_difference(first: Files, second: Files, trust_remote_code: bool = False) -> str | None:
    """Say how the two tokenize differently, or return None if they are alike or one has no tokenizer.

    A token that only one of them has, at an id that the other leaves unused, is no difference.
    """
    embedded = _embedded(first), _embedded(second)
    first_names, first_tokens = _names_and_tokens(first, embedded[0], trust_remote_code)
    second_names, second_tokens = _names_and_tokens(second, embedded[1], trust_remote_code)
    for index in sorted(first_names.keys() & second_names.keys()):
        if first_names[index].replace(SPACE_MARK, " ") != second_names[index].replace(SPACE_MARK, " "):
            return f"token {index:,} is {first_names[index]!r} in one and {second_names[index]!r} in the other"
    second_ids = {name: index for index, name in second_names.items()}
    for index, name in sorted(first_names.items()):
        if index not in second_names and name in second_ids:
            return f"{name!r} is token {index:,} in one and {second_ids[name]:,} in the other"
    # An embedded tokenizer has no normalizer, which the run that writes one reports.
    text = probes.WORDS if any(embedded) else probes.WHOLE
    if first_tokens and second_tokens and first_tokens.encode(text) != second_tokens.encode(text):
        return "they split the same text into other tokens"
    return None


def _embedded(files: Files) -> EmbeddedTokenizer | None:
    format, _ = identify(files)
    return format.embedded_tokenizer(files) if format else None


def _names_and_tokens(
    files: Files, embedded: EmbeddedTokenizer | None, trust_remote_code: bool
) -> tuple[Mapping[int, str], ModelTokens | None]:
    """Return the tokens' texts by id, and the tokenizer, as far as each is known."""
    if embedded:
        return embedded.names, embedded.tokens
    if not has_tokenizer(files):
        return {}, None
    tokens = read_tokens(files.folder(), trust_remote_code)
    vocabulary = tokens.tokenizer.get_vocab()
    return {index: str(name) for name, index in vocabulary.items() if name != filler(index)}, tokens
