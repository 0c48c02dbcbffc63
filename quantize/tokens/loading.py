"""Loads a folder's tokenizer with transformers, and corrects it where that departs from the vocabulary's own file.

transformers builds a tokenizer from the class that the configs name, and takes only the tokens and merges from
tokenizer.json. Many published configs name the wrong class, and it exempts those by hub id, which a folder lacks.
"""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models

from quantize import heap
from quantize.errors import QuantizeError, brief
from quantize.jsonfile import Json, read_json
from quantize.tokens import probes, sentencepiece_model, tiktoken_model

FILE, SETTINGS = "tokenizer.json", "tokenizer_config.json"
_PLAIN_CLASS = "PreTrainedTokenizerFast"  # takes tokenizer.json as it is, in transformers 4 and 5
_MOST_UNLISTED_IDS = 2**16


def read_settings(folder: Path, file: str = SETTINGS) -> Json:
    return read_json(folder / file) if (folder / file).is_file() else {}


def has_own_code(settings: Json) -> bool:
    """Return whether the content of a tokenizer_config.json names a class in the model's own code."""
    classes = settings.get("auto_map")
    return bool(classes.get("AutoTokenizer") if isinstance(classes, dict) else classes)


@heap.uncollected()
def load_tokenizer(folder: Path, trust_remote_code: bool = False) -> tuple[Any, dict[str, bytes]]:
    """Return the tokenizer, and the contents of the files that had to be replaced or added to get it."""
    import transformers

    with loading(folder, "tokenizer"):
        tokenizer, corrections = _stock_and_corrections(folder, trust_remote_code)
        if corrections:
            with overlaid(folder, corrections) as corrected:
                tokenizer = _made_repeatable(transformers.PreTrainedTokenizerFast.from_pretrained(corrected))
            tokenizer.name_or_path = str(folder)
    require_usable(tokenizer, folder)
    return tokenizer, corrections


def require_usable(tokenizer: Any, origin: Path | str) -> None:
    """Refuse a tokenizer that fails on the probe texts, or does not give a plain sentence back."""
    with loading(origin, "tokenizer"):
        probes.encode(tokenizer, probes.WHOLE)
        survivor = probes.round_trip(tokenizer)
    if survivor != probes.SENTENCE:
        raise QuantizeError(
            f"{origin} has no usable tokenizer: {probes.SENTENCE!r} comes back from it as {brief(survivor, 60)!r}. "
            "Use the original model's tokenizer files."
        )


def load_stock(folder: Path, trust_remote_code: bool = False) -> Any:
    """Return the tokenizer that transformers, and so vLLM, makes of the folder."""
    import transformers

    options = {"trust_remote_code": trust_remote_code, "local_files_only": True}
    return _made_repeatable(transformers.AutoTokenizer.from_pretrained(folder, **options))


@contextmanager
def loading(folder: Path | str, what: str) -> Iterator[None]:
    """Turn a library's failure to load `what` into a message with a remedy."""
    try:
        yield
    except (KeyboardInterrupt, SystemExit, QuantizeError):
        raise
    except BaseException as error:  # a panic in tokenizers is not an Exception
        reason = " ".join(str(error).split())[:400]
        if "trust_remote_code" in str(error):
            remedy = "It needs the model's own code: read that code, then pass trust_remote_code=true."
        elif isinstance(error, ImportError):
            remedy = "Install the package that it needs."
        else:
            remedy = f"Check that the folder holds the model's {what} files."
        raise QuantizeError(f"Cannot load the {what} in {folder} ({reason}). {remedy}") from error


@contextmanager
def overlaid(folder: Path, contents: Mapping[str, bytes]) -> Iterator[Path]:
    """Yield a temporary folder that is `folder` with `contents` in place of its files of those names."""
    with tempfile.TemporaryDirectory(prefix="quantize-tokenizer-") as name:
        for path in folder.iterdir():
            if path.name not in contents:
                (Path(name) / path.name).symlink_to(path.absolute())
        for file, content in contents.items():
            (Path(name) / file).write_bytes(content)
        yield Path(name)


def _made_repeatable(tokenizer: Any) -> Any:
    """Switch off what a tokenizer that was saved in mid-training keeps: padding, truncation and dropout."""
    backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
    if isinstance(backend, Tokenizer):
        backend.no_padding()
        backend.no_truncation()
        if isinstance(backend.model, models.BPE) and backend.model.dropout:
            backend.model.dropout = None
    return tokenizer


def _stock_and_corrections(folder: Path, trust_remote_code: bool) -> tuple[Any, dict[str, bytes]]:
    """Return what transformers makes of the folder, if anything, and the files that would correct that."""
    settings = read_settings(folder)
    if trust_remote_code and has_own_code(settings):
        return load_stock(folder, trust_remote_code), {}
    if (folder / FILE).is_file():
        stock = load_stock(folder, trust_remote_code)
        if not hasattr(stock, "backend_tokenizer"):
            return stock, {}
        original = _made_repeatable(Tokenizer.from_file(str(folder / FILE)))
        unlisted = _unlisted_ids(folder, settings, original)
        if not unlisted and _splits_alike(stock.backend_tokenizer, original):
            return stock, {}
        return stock, {SETTINGS: _corrected_settings(settings | unlisted, original, stock.special_tokens_map)}
    ranked = tiktoken_model.convert(folder)
    if has_own_code(settings) and not ranked:
        load_stock(folder)  # refuses if transformers has no class to stand in for that code
    if not (converted := (ranked, {}) if ranked else _converted(folder, settings)):
        return load_stock(folder, trust_remote_code), {}
    original, special = converted
    settings = settings | _unlisted_ids(folder, settings, original)
    special |= read_settings(folder, "special_tokens_map.json")
    return None, {FILE: original.to_str().encode(), SETTINGS: _corrected_settings(settings, original, special)}


def _splits_alike(first: Tokenizer, second: Tokenizer) -> bool:
    """Return whether both split the probe text alike. Added tokens are not tried: `legacy` rightly decides those."""

    def behaviour(backend: Tokenizer) -> tuple[object, ...]:
        ids = backend.encode(probes.WHOLE, add_special_tokens=False).ids
        return ids, probes.pieces(backend), getattr(backend.model, "ignore_merges", False)

    return behaviour(first) == behaviour(second)


def _converted(folder: Path, settings: Json) -> tuple[Tokenizer, Json] | None:
    """Return the tokenizer and special tokens of a folder with no tokenizer.json. None leaves it to transformers."""
    import transformers

    if (path := folder / "tokenizer.model").is_file():
        return sentencepiece_model.convert(path, settings)
    if not ((folder / "vocab.json").is_file() and (folder / "merges.txt").is_file()):
        return None
    with suppress(ValueError):  # the class that transformers has for this model_type does not read these two files
        if probes.round_trip(load_stock(folder)) == probes.SENTENCE:
            return None
    kind = getattr(transformers, str(settings.get("tokenizer_class")).removesuffix("Fast"), None)
    if "merges_file" not in getattr(kind, "vocab_files_names", ()):
        kind = None
    tokenizer = (kind or transformers.GPT2Tokenizer).from_pretrained(folder)
    return tokenizer.backend_tokenizer, dict(tokenizer.special_tokens_map)


def _unlisted_ids(folder: Path, settings: Json, original: Tokenizer) -> Json:
    """Return the setting that fills the gaps between added tokens' ids. transformers would close them up."""
    listed = settings.get("added_tokens_decoder") or {
        str(index): {"content": token} for token, index in read_settings(folder, "added_tokens.json").items()
    }
    ids = range(original.get_vocab_size(), max(map(int, listed), default=0))
    if len(ids) > len(listed) + _MOST_UNLISTED_IDS:
        raise ValueError(f"an added token has the id {ids.stop:,}, far beyond the vocabulary")
    fillers = {str(index): {"content": filler(index), "special": True} for index in ids if str(index) not in listed}
    return {"added_tokens_decoder": listed | fillers} if fillers else {}


def filler(index: int) -> str:
    """Return the name of the token that stands at an id which the model does not use."""
    return f"[PAD{index}]"


def _corrected_settings(settings: Json, original: Tokenizer, special: Json) -> bytes:
    """Name the plain class, and the `special` tokens that the former class had as its defaults."""
    defaults = {
        key: token
        for key, token in special.items()
        if not settings.get(key) and (not isinstance(token, str) or original.token_to_id(token) is not None)
    }
    corrected = settings | defaults | {"tokenizer_class": _PLAIN_CLASS}
    return (json.dumps(corrected, indent=2) + "\n").encode()


def from_backend(backend: Tokenizer, special: Mapping[str, str]) -> Any:
    """Return `backend` as a tokenizer of transformers, with the `special` tokens under their settings' names."""
    import transformers

    # transformers takes a deep copy, which for a large vocabulary is as slow as building it.
    vars(backend)["__deepcopy__"] = lambda _: backend
    try:
        return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **special)
    finally:
        del vars(backend)["__deepcopy__"]
