"""A model's tokenizer, chat templates and stop tokens as GGUF's keys."""

import json
import re
from collections import Counter
from collections.abc import Iterator

from gguf import GGUFWriter, Keys, TokenType

from quantize.errors import some
from quantize.formats.gguf import stop_tokens
from quantize.formats.gguf.splitting import name_of_splitter, splitter_named
from quantize.formats.gguf.stored_vocabulary import is_reproducible, stored_tokens
from quantize.formats.gguf.token_differences import chat_ids, differences
from quantize.jsonfile import Json
from quantize.source.files import Files
from quantize.source.matrices import text_config
from quantize.tokens import ModelTokens, has_tokenizer, probes
from quantize.tokens.loading import filler, has_own_code, read_settings
from quantize.tokens.model_tokens import read_tokens_without_code
from quantize.tokens.sentencepiece_model import SPACE_MARK

_KEY = Keys.Tokenizer
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_IDLE_MERGE = "\u2400 \u2400"  # llama.cpp needs one merge at least, and no byte is spelled with this sign
# llama.cpp takes a model with such a name for one whose added tokens swallow the space after them.
_PHI_3 = re.compile(r"(phi)-?(3)", re.IGNORECASE)


class Vocabulary:
    """Writes a model's tokenizer as keys, and says how llama.cpp will differ. `rows` are the embedding table's.

    A tokenizer that llama.cpp has no equal of raises ValueError.
    """

    def __init__(self, files: Files, pre_tokenizer: str | None) -> None:
        if not has_tokenizer(files):
            raise ValueError("it has no tokenizer.json, tokenizer.model or vocab.json; copy them into its folder")
        self._folder = files.folder()
        self._source = read_tokens_without_code(self._folder)
        self._tokenizer = self._source.tokenizer
        if not hasattr(self._tokenizer, "backend_tokenizer"):
            raise ValueError(f"its tokenizer is a {type(self._tokenizer).__name__}, and only BPE is written")
        self._backend = self._tokenizer.backend_tokenizer
        content = json.loads(self._backend.to_str())
        self._model: Json = content["model"]
        if self._model["type"] != "BPE":
            raise ValueError(f"its tokenizer is {self._model['type']}, and only BPE is written")
        self.is_sentencepiece = "ByteLevel" not in str(content["pre_tokenizer"])
        if self.is_sentencepiece and not (self._model["byte_fallback"] and "<0x80>" in self._model["vocab"]):
            raise ValueError("its tokenizer has no token for each byte, which llama.cpp needs for unknown characters")
        self._is_named_by_user = bool(pre_tokenizer)
        self.pre_tokenizer = pre_tokenizer or ("default" if self.is_sentencepiece else name_of_splitter(self._backend))
        self._added = self._backend.get_added_tokens_decoder()
        self._unknown = {self._model["unk_token"], self._tokenizer.unk_token}
        self._stored: dict[int, ModelTokens | None] = {}

    def problems(self, rows: int) -> Iterator[str]:
        """Yield why the file cannot be written, if it cannot."""
        before, after = self._source.frame
        ordinary = (index for index in self._model["vocab"].values() if index not in self._added)
        needed = [*ordinary, *before, *after, *chat_ids(self._source), *chat_ids(self._source, has_tools=True)]
        if (highest := max(needed)) >= rows:
            yield (
                f"the tokenizer gives token {highest:,} for plain text or chats, and the model knows only {rows:,}. "
                "Put the model's own tokenizer files in its folder."
            )
            return
        stored = None if self._is_named_by_user else self._as_stored(rows)
        if stored and stored.encode(probes.WORDS) != self._source.encode(probes.WORDS):
            yield "llama.cpp would give ordinary words other tokens than the source does. Choose another export."

    def warnings(self, rows: int) -> Iterator[str]:
        """Yield each way in which llama.cpp will tokenize or stop otherwise than the source."""
        if beyond := [token.content for index, token in sorted(self._added.items()) if index >= rows]:
            yield f"The embedding table has no row for {some(beyond)}, so to llama.cpp that is plain text."
        if has_own_code(read_settings(self._folder)):
            yield "llama.cpp does not run the tokenizer's own code: its tokens are those of the vocabulary's file."
        if stored := self._as_stored(rows):
            yield from differences(self._source, stored)
        else:
            yield f"Whether llama.cpp's {self.pre_tokenizer} gives the source's tokens was not checked."
        if (splitter := splitter_named(self.pre_tokenizer)) and splitter.splits_at_marks:
            yield f"llama.cpp's {self.pre_tokenizer} splits words at combining marks, as in Hindi; the source does not."
        tokens, wanted = self._tokens(rows)[0], self._stop_ids(rows)
        stops = stop_tokens.stop_ids_in(self._keys(rows), tokens)
        if missed := [f"{tokens[index]} ({index})" for index in wanted if index not in stops]:
            yield (
                f"llama.cpp cannot be told of all the model's stop tokens, and will not stop at {some(missed)}. "
                'Give llama-server --special, and those texts as "stop" in each request.'
            )
        if not wanted:
            yield "The model names no stop token, so llama.cpp will stop at tokens of its own choosing."

    def add_to(self, writer: GGUFWriter, rows: int) -> None:
        """Add the keys. The tokens are padded or cut to `rows`."""
        tokens, kinds = self._tokens(rows)
        writer.add_tokenizer_model("llama" if self.is_sentencepiece else "gpt2")
        writer.add_tokenizer_pre(self.pre_tokenizer)
        writer.add_token_list(tokens)
        writer.add_token_types(kinds)
        merges = self._model["merges"]
        if self.is_sentencepiece:  # llama.cpp merges the pair whose token scores highest
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
            writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
            writer.add_add_space_prefix(self._tokenizer.tokenize("a")[0].startswith(SPACE_MARK))
        else:
            writer.add_token_merges([" ".join(pair) for pair in merges] or [_IDLE_MERGE])
        ids = self._special_ids(rows, tokens)
        for key, index in ids.items():
            writer.add_uint32(key, index)
        before, after = self._source.frame
        # transformers 5 ignores this setting beside a tokenizer.json, but such models were trained with BOS.
        asks_for_bos = read_settings(self._folder).get("add_bos_token") is True
        writer.add_add_bos_token(_KEY.BOS_ID in ids and (bool(before) or asks_for_bos))
        writer.add_add_eos_token(after == (ids.get(_KEY.EOS_ID),))
        self._add_templates(writer, {"bos_token": ids.get(_KEY.BOS_ID), "eos_token": ids.get(_KEY.EOS_ID)})
        name = writer.kv_data[0].get(Keys.General.NAME)
        if name and not any(token.rstrip for token in self._added.values()):
            name.value = _PHI_3.sub(r"\1 \2", name.value)

    def _tokens(self, rows: int) -> tuple[list[str], list[TokenType]]:
        """Return each row's text and type. llama.cpp aborts at a text that occurs twice, so none does."""
        entries = [self._entry(index) for index in range(rows)]
        counts = Counter(token for token, _ in entries)
        tokens = [
            token if counts[token] == 1 or kind != TokenType.UNUSED else f"{token}{index}"
            for index, (token, kind) in enumerate(entries)
        ]
        return tokens, [kind for _, kind in entries]

    def _entry(self, index: int) -> tuple[str, TokenType]:
        added = self._added.get(index)
        token = added.content if added else self._backend.id_to_token(index)
        if not token or token == filler(index):
            return filler(index), TokenType.UNUSED
        if self.is_sentencepiece and token in self._unknown:
            return token, TokenType.UNKNOWN
        if self.is_sentencepiece and _BYTE.fullmatch(token):
            return token, TokenType.BYTE
        if not added:
            return token, TokenType.NORMAL
        if added.special:
            return token, TokenType.CONTROL
        if not (self.is_sentencepiece and SPACE_MARK in token):
            return token, TokenType.USER_DEFINED
        # llama.cpp seeks added tokens in the raw text. One that the source does not find at spaces comes of merges.
        spaced = token.replace(SPACE_MARK, " ")
        if added.normalized and self._backend.token_to_id(spaced) is None:
            return spaced, TokenType.USER_DEFINED
        return token, TokenType.NORMAL

    def _stop_ids(self, rows: int) -> list[int]:
        return [index for index in self._source.stop_ids if index < rows]

    def _special_ids(self, rows: int, tokens: list[str]) -> Json:
        before, after = self._source.frame
        config = read_settings(self._folder, "config.json")
        configured = (section.get("bos_token_id") for section in (config, text_config(config)))
        starts = (*before, self._tokenizer.bos_token_id, *configured)
        ids = {
            _KEY.BOS_ID: next((index for index in starts if index is not None), None),
            _KEY.UNK_ID: self._tokenizer.unk_token_id,
            _KEY.PAD_ID: self._tokenizer.pad_token_id,
        }
        # llama.cpp can append only its EOS, so a stop token that the source appends comes first.
        stop_ids = sorted(self._stop_ids(rows), key=lambda index: (index,) != after)
        in_table = {key: index for key, index in ids.items() if index in range(rows)}
        return in_table | stop_tokens.stop_keys(stop_ids, tokens)

    def _add_templates(self, writer: GGUFWriter, given: Json) -> None:
        """Add the templates. llama.cpp gives them only the special tokens in `given`, so they set the others."""
        special = dict.fromkeys(given, "") | self._tokenizer.special_tokens_map
        to_set = {
            key: token
            for key, token in special.items()
            if isinstance(token, str) and (given.get(key) is None or token != self._backend.id_to_token(given[key]))
        }
        names = []
        for name, template in sorted(self._source.templates.items()):
            used = [key for key in to_set if re.search(rf"\b{re.escape(key)}\b", template)]
            lines = "".join(f"{{% set {key} = {json.dumps(to_set[key], ensure_ascii=False)} %}}\n" for key in used)
            if name == "default":
                writer.add_string(_KEY.CHAT_TEMPLATE, lines + template)
            else:
                names.append(re.sub(r"\W", "_", name, flags=re.ASCII))
                writer.add_string(_KEY.CHAT_TEMPLATE_N.format(name=names[-1]), lines + template)
        writer.add_array(_KEY.CHAT_TEMPLATES, names)

    def _keys(self, rows: int) -> Json:
        self.add_to(writer := GGUFWriter(None, "unset"), rows)
        return {key: entry.value for key, entry in writer.kv_data[0].items()}

    def _as_stored(self, rows: int) -> ModelTokens | None:
        """Return what llama.cpp will make of the keys, if that is known."""
        if rows not in self._stored:
            self._stored[rows] = stored_tokens(keys) if is_reproducible(keys := self._keys(rows)) else None
        return self._stored[rows]
