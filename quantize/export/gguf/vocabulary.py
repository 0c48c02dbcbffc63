"""tokenizer.json as GGUF's keys. It is read as it is: transformers replaces the pre-tokenizer of some."""

from collections.abc import Iterator
from functools import cached_property

from gguf import GGUFWriter, SpecialVocab, TokenType
from tokenizers import Regex, Tokenizer, pre_tokenizers

from quantize.jsonfile import Json, read_json
from quantize.source.files import Files

FILE, _SETTINGS, _ADDED = "tokenizer.json", "tokenizer_config.json", "added_tokens.json"
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_LLAMA3 = rf"{_CONTRACTIONS}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_CASED = (f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*")
# By llama.cpp's name: the patterns that it splits by, in turn, and whether a piece that is a token is taken whole.
_SPLITTERS: dict[str, tuple[tuple[str, ...], bool | None]] = {
    "gpt-2": ((_GPT2,), False),
    "smollm": ((r"\p{N}", _GPT2), False),
    "llama-bpe": ((_LLAMA3,), True),
    "dbrx": ((_LLAMA3,), False),
    "qwen2": ((_LLAMA3.replace("{1,3}", ""),), False),
    "qwen35": (
        (rf"{_CONTRACTIONS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}",),
        False,
    ),
    "gpt-4o": (
        ("|".join([*(f"{one}{_CONTRACTIONS}?" for one in _CASED), r"\p{N}{1,3}", rf"{_SIGNS}[\r\n/]*", _SPACES]),),
        None,
    ),
    "tekken": (("|".join([*_CASED, r"\p{N}", rf"{_SIGNS}[\r\n/]*", _SPACES]),), True),
    "deepseek-v3": (
        (
            r"\p{N}{1,3}",
            "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
        ),
        False,
    ),
}
# Tokenizers spell one pattern in many ways, so they are told apart by how they split this.
_PROBE = (
    "Word camelCaseName HTTPServer it's IT'S we'll 'tis  two   spaces\n\n\tTab \r\n 7 42 1234567 3.14 x2y a_b-c (x).get"
    " ...\n/path//\n    1. é e\u0301te\u0301 नमस्ते Привет 中文abcかなカナ한글，。 ½² €5 🙂🙂 !!\n\n \u00a0x \n"
)
_SPACE_MARK = "\u2581"


class Vocabulary:
    """A tokenizer that llama.cpp has no equal of raises ValueError."""

    def __init__(self, files: Files, pre_tokenizer: str | None) -> None:
        if FILE not in files.sizes:
            raise ValueError(f"it has no {FILE}; loading and saving the tokenizer with transformers writes one")
        self._files, self._content = files, read_json(files.path(FILE))
        self._model: Json = self._content.get("model") or {}
        try:
            self._tokenizer = Tokenizer.from_file(str(files.path(FILE)))
        except Exception as error:  # the library has no class of its own
            raise ValueError(f"its {FILE} cannot be read ({error})") from error
        if self._model.get("type", "BPE") != "BPE":
            raise ValueError(f"its tokenizer is {self._model['type']}, and only BPE is written")
        self.is_sentencepiece = bool(self._model.get("byte_fallback")) and "ByteLevel" not in str(
            self._content["decoder"]
        )
        self.pre_tokenizer = pre_tokenizer or ("default" if self.is_sentencepiece else self._splitter())
        self._settings = read_json(files.path(_SETTINGS)) if _SETTINGS in files.sizes else {}
        self._added = self._added_tokens()
        self.highest_id = max([*self._tokenizer.get_vocab().values(), *self._added])

    def _added_tokens(self) -> dict[int, tuple[str, bool]]:
        """Each with whether it is special. transformers also takes those that only its own files name."""
        listed = read_json(self._files.path(_ADDED)) if _ADDED in self._files.sizes else {}
        try:
            found = {int(index): (token, False) for token, index in listed.items()}
            for index, one in self._settings.get("added_tokens_decoder", {}).items():
                found[int(index)] = one["content"], bool(one.get("special"))
        except (TypeError, KeyError, AttributeError) as error:
            raise ValueError(f"the added tokens in its {_SETTINGS} or {_ADDED} are malformed") from error
        found = {index: one for index, one in found.items() if self._tokenizer.id_to_token(index) is None}
        return found | {
            index: (one.content, one.special) for index, one in self._tokenizer.get_added_tokens_decoder().items()
        }

    def _splitter(self) -> str:
        own, normalizer = self._tokenizer.pre_tokenizer, self._tokenizer.normalizer
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        normalizes = normalizer and normalizer.normalize_str(_PROBE) not in (_PROBE, _PROBE.replace("e\u0301", "é"))
        for name, (patterns, takes_whole) in _SPLITTERS.items() if own and not normalizes else ():
            known = pre_tokenizers.Sequence(
                [*(pre_tokenizers.Split(Regex(one), "isolated") for one in patterns), as_bytes]
            )
            pieces, expected = ([piece for piece, _ in one.pre_tokenize_str(_PROBE)] for one in (own, known))
            if pieces == expected and takes_whole in (None, bool(self._model.get("ignore_merges"))):
                return name
        raise ValueError(
            f"its pre-tokenizer is none of those known to split as llama.cpp's do ({', '.join(_SPLITTERS)}). "
            "If llama.cpp has a name for it, give that as export.pre_tokenizer"
        )

    @cached_property
    def _merges(self) -> list[list[str]]:
        return [pair.split(" ") if isinstance(pair, str) else pair for pair in self._model.get("merges", [])]

    def add_to(self, writer: GGUFWriter, rows: int) -> None:
        """`rows` are the embedding table's, which the tokens are padded to."""
        tokens, kinds = zip(*self._tokens(rows), strict=True)
        writer.add_tokenizer_model("llama" if self.is_sentencepiece else "gpt2")
        writer.add_tokenizer_pre(self.pre_tokenizer)
        writer.add_token_list(tokens)
        writer.add_token_types(kinds)
        if self.is_sentencepiece:  # llama.cpp merges the pair whose token scores highest
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(self._merges)))}
            writer.add_token_scores([-float(ranks.get(token, len(self._merges))) for token in tokens])
            writer.add_add_space_prefix(
                self._tokenizer.encode("a", add_special_tokens=False).tokens[0][0] == _SPACE_MARK
            )
        else:
            writer.add_token_merges([" ".join(pair) for pair in self._merges])
        special = SpecialVocab(self._files.folder(), n_vocab=rows)
        bare, framed = (self._tokenizer.encode("a", add_special_tokens=adds).ids for adds in (False, True))
        special.add_special_token = {
            "bos": framed[: len(bare)] != bare or self._settings.get("add_bos_token") is True,
            "eos": framed[-len(bare) :] != bare,
        }
        special.add_to_gguf(writer, quiet=True)

    def _tokens(self, rows: int) -> Iterator[tuple[str, TokenType]]:
        added = self._added
        for index in range(rows):
            token = added[index][0] if index in added else self._tokenizer.id_to_token(index)
            if token is None:
                yield f"[PAD{index}]", TokenType.UNUSED
            elif self.is_sentencepiece and token == self._model.get("unk_token"):
                yield token, TokenType.UNKNOWN
            elif self.is_sentencepiece and len(token) == 6 and token.startswith("<0x"):
                yield token, TokenType.BYTE
            elif index not in added:
                yield token, TokenType.NORMAL
            elif added[index][1]:
                yield token, TokenType.CONTROL
            else:
                yield token.replace(_SPACE_MARK, " ") if self.is_sentencepiece else token, TokenType.USER_DEFINED
