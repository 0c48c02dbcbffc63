"""The tokenizer that a checkpoint is served with, and whether two checkpoints tokenize alike."""

from quantize.errors import QuantizeError
from quantize.formats.gguf import GgufExport
from quantize.formats.gguf.container import read_model
from quantize.formats.gguf.stored_vocabulary import is_reproducible, stored_names, stored_tokens
from quantize.jsonfile import Json
from quantize.source.files import Files
from quantize.tokens import ModelTokens, has_tokenizer, probes, read_tokens
from quantize.tokens.loading import filler, loading, require_usable
from quantize.tokens.sentencepiece_model import SPACE_MARK


def served_tokens(files: Files, trust_remote_code: bool = False) -> ModelTokens:
    """Return the tokenizer, templates and stop tokens of a checkpoint. A GGUF model's come from the file itself."""
    keys = _gguf_keys(files)
    if keys is not None and is_reproducible(keys):
        return _from_keys(files, keys)
    if keys is not None and not has_tokenizer(files):
        kind = " ".join(str(keys.get(f"tokenizer.ggml.{key}")) for key in ("model", "pre"))
        raise QuantizeError(
            f"The tokenizer in {files.name} ({kind}) is only llama.cpp's. Add model=SOURCE to use the source's."
        )
    return read_tokens(files.folder(), trust_remote_code)


def tokenizer_difference(first: Files, second: Files, trust_remote_code: bool = False) -> str | None:
    """Return a clause on how the two tokenize otherwise. None if they are alike, or if one has no tokenizer.

    A token that only one of them has, at an id that the other leaves unused, is no difference.
    """
    sides = [_side(files, trust_remote_code) for files in (first, second)]
    (first_names, first_tokens), (second_names, second_tokens) = sides
    for index in sorted(first_names.keys() & second_names.keys()):
        if first_names[index].replace(SPACE_MARK, " ") != second_names[index].replace(SPACE_MARK, " "):
            return f"token {index:,} is {first_names[index]!r} in one and {second_names[index]!r} in the other"
    second_ids = {name: index for index, name in second_names.items()}
    for index, name in sorted(first_names.items()):
        if index not in second_names and name in second_ids:
            return f"{name!r} is token {index:,} in one and {second_ids[name]:,} in the other"
    # llama.cpp has no normalizers, which the run that writes a GGUF file reports.
    text = probes.WORDS if any(GgufExport.recognises(files, {}) for files in (first, second)) else probes.WHOLE
    if first_tokens and second_tokens and first_tokens.encode(text) != second_tokens.encode(text):
        return "they split the same text into other tokens"
    return None


def _side(files: Files, trust_remote_code: bool) -> tuple[dict[int, str], ModelTokens | None]:
    """Return the tokens' texts by id, and the tokenizer, as far as each is known."""
    if (keys := _gguf_keys(files)) is not None:
        return stored_names(keys), _from_keys(files, keys) if is_reproducible(keys) else None
    if not has_tokenizer(files):
        return {}, None
    tokens = read_tokens(files.folder(), trust_remote_code)
    vocabulary = tokens.tokenizer.get_vocab()
    return {index: str(name) for name, index in vocabulary.items() if name != filler(index)}, tokens


def _gguf_keys(files: Files) -> Json | None:
    return read_model(files).metadata if GgufExport.recognises(files, {}) else None


def _from_keys(files: Files, keys: Json) -> ModelTokens:
    with loading(files.name, "tokenizer"):
        tokens = stored_tokens(keys)
    require_usable(tokens.tokenizer, files.name)
    return tokens
