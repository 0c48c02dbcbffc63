"""What a checkpoint must hold so that transformers and vLLM give it the tokens that it was calibrated on."""

import fnmatch

from quantize.errors import QuantizeError
from quantize.source.files import Files
from quantize.source.side_files import vocabulary_files
from quantize.tokens import probes
from quantize.tokens.loading import FILE, has_own_code, load_stock, load_tokenizer, loading, overlaid, read_settings

_NO_TOKENIZER = "The source has no tokenizer files, so the checkpoint has none. Serving needs them."
_UNUSABLE = (
    "The source's tokenizer cannot be loaded, or does not give back the text that it encodes. The checkpoint has the "
    "same files: replace them with the original model's before serving it."
)
_OVERRULED = (
    "transformers and vLLM impose this model_type's tokenizer class, which gives other tokens than the model's own "
    "files, in the source as in the checkpoint. Calibration and scores follow the files. To serve those tokens, load "
    "the tokenizer from a folder that holds its files without config.json (in vLLM, --tokenizer)."
)


def has_tokenizer(files: Files) -> bool:
    """Return whether the folder holds a vocabulary or a tokenizer's code, and not only settings for one."""
    return bool(vocabulary_files(files.sizes) or fnmatch.filter(files.side_files(), "tokeniz*.py"))


def corrected_files(files: Files) -> dict[str, bytes]:
    """Return by name the tokenizer files that a checkpoint gets in place of its source's, or beside them."""
    return _as_served(files)[0]


def tokenizer_warnings(files: Files) -> list[str]:
    """Return what will be wrong with the tokenizer of a checkpoint made from `files`."""
    return _as_served(files)[1] if has_tokenizer(files) else [_NO_TOKENIZER]


def _as_served(files: Files) -> tuple[dict[str, bytes], list[str]]:
    if not has_tokenizer(files) or has_own_code(read_settings(folder := files.folder())):
        return {}, []  # a tokenizer with code of its own is served by that code
    try:
        tokenizer, corrections = load_tokenizer(folder)
        if not corrections:
            return {}, []
        with overlaid(folder, corrections) as corrected, loading(folder, "tokenizer"):
            served = load_stock(corrected)
    except QuantizeError:  # a run that needs the tokenizer is refused with the cause; any other can go on
        return {}, [_UNUSABLE]
    is_equal = probes.encode(served, probes.PLAIN) == probes.encode(tokenizer, probes.PLAIN)
    is_in_vain = type(served) is not type(tokenizer) and FILE not in corrections and is_equal
    return ({} if is_in_vain else corrections), ([] if is_equal else [_OVERRULED])
