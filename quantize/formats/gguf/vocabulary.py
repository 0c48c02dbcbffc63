"""A model's tokenizer, chat templates and stop tokens as GGUF's keys."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property

from gguf import GGUFValue, GGUFWriter, Keys, TokenType
from tokenizers import Tokenizer

from quantize import heap
from quantize.errors import some
from quantize.formats.gguf.splitting import Splitter, name_of_splitter, splitter_named
from quantize.formats.gguf.stored_vocabulary import (
    GEMMA_4,
    PHI_3_NAME,
    PHI_3_TOKENS,
    PHI_3_UNSTRIPPED,
    known_by_text,
    stop_ids_in,
    stop_keys,
    stored_tokens,
)
from quantize.jsonfile import Json
from quantize.source.files import Files
from quantize.source.matrices import text_config
from quantize.tokens import ModelTokens, has_tokenizer, probes
from quantize.tokens.loading import filler, has_own_code, read_settings
from quantize.tokens.model_tokens import pick_template, read_tokens_without_code
from quantize.tokens.rendering import render
from quantize.tokens.sentencepiece_model import SPACE_MARK

_KEY = Keys.Tokenizer
_SUPPRESSED = "tokenizer.ggml.suppress_tokens"  # never sampled, in builds after 9222
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_IDLE_MERGE = "\u2400 \u2400"  # llama.cpp needs one merge at least, and no byte is spelled with this sign
_GEMMA_4_TURN = "<|turn>"  # no other vocabulary has this token
# llama.cpp finds Gemma 4's thoughts and tool calls by these tokens, so they must show in the text of an answer.
_GEMMA_4_SHOWN = {
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|tool_response>",
    "<tool_response|>",
    '<|"|>',
}
# A chat format that is code, as DeepSeek's from V3.2 on, or that a library holds, as Mistral's.
_OTHER_CHAT_FORMAT = re.compile(r"encoding/encoding_\w+\.py|tekken\.json")
_TEKKEN = "tekken.json"  # the vocabulary that Mistral trains with, and that its own library reads
_CHAT = [{"role": role, "content": probes.SENTENCE} for role in ("user", "assistant", "user")]
_KINDS_OF_TEXT = {
    probes.WORDS: "words with capitals, digits or other scripts",
    probes.SPACES: "line ends and runs of spaces",
    probes.MARKS: "words with combining marks, as in Hindi",
    probes.UNNORMALIZED: "text that the source normalizes, such as accents that are written apart from their letters",
    f" {probes.SENTENCE}": "text that begins with a space",
}
_AROUND_ADDED_TOKEN = ("a{}a", "a {} a", "a\n{}\na")


class Vocabulary:
    """Writes a model's tokenizer as keys, and says how llama.cpp will differ. `rows` are the embedding table's.

    A tokenizer that llama.cpp has no equal of raises ValueError. A model that `is_pooled` neither chats nor stops, and
    needs just the source's tokens around a text.
    """

    @heap.uncollected()  # a large vocabulary is a million objects, and no garbage
    def __init__(self, files: Files, pre_tokenizer: str | None, rows: int, is_pooled: bool = False) -> None:
        if not has_tokenizer(files):
            raise ValueError("it has no tokenizer.json, tokenizer.model or vocab.json; copy them into its folder")
        self._folder, self._rows, self._is_pooled = files.folder(), rows, is_pooled
        self.source = read_tokens_without_code(self._folder)
        self._tokenizer = self.source.tokenizer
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
        self.pre_tokenizer, self._is_corrected = (pre_tokenizer, False) if pre_tokenizer else self._splitter()
        self._added = self._backend.get_added_tokens_decoder()
        self._is_gemma_4 = self.is_sentencepiece and self._backend.token_to_id(_GEMMA_4_TURN) is not None
        self._has_other_chat_format = any(map(_OTHER_CHAT_FORMAT.fullmatch, files.sizes))
        self._unknown = {self._model["unk_token"], self._tokenizer.unk_token}
        ends = (*self.source.stop_ids, *(self.source.frame[1] if is_pooled else ()))
        self._stop_ids = [index for index in dict.fromkeys(ends) if index < rows]
        self._tokens, self._kinds = self._table()

    def _splitter(self) -> tuple[str, bool]:
        """Return llama.cpp's name for how the model splits text, and whether tokenizer.json has that wrong.

        That of Mistral Small 3.1 has Llama 3's pattern, and not the one that the model was trained with.
        """
        if self.is_sentencepiece:
            return "default", False
        name = name_of_splitter(self._backend.pre_tokenizer, self._model["ignore_merges"])
        match read_settings(self._folder, _TEKKEN):
            case {"config": {"pattern": str(pattern)}}:
                trained_with = name_of_splitter(Splitter((pattern,)).pre_tokenizer(), ignores_merges=True)
                return trained_with, trained_with != name
        return name, False

    def problems(self) -> Iterator[str]:
        """Yield why the file cannot be written, if it cannot."""
        before, after = self.source.frame
        ordinary = (index for index in self._model["vocab"].values() if index not in self._added)
        needed = [*ordinary, *before, *after, *_chat_ids(self.source), *_chat_ids(self.source, has_tools=True)]
        if (highest := max(needed)) >= self._rows:
            yield (
                f"the tokenizer gives token {highest:,} for plain text or chats, and the model knows only "
                f"{self._rows:,}. Put the model's own tokenizer files in its folder."
            )
            return
        stored = None if self._is_named_by_user or self._is_corrected else self._stored
        if stored and stored.encode(probes.WORDS) != self.source.encode(probes.WORDS):
            yield "llama.cpp would give ordinary words other tokens than the source does. Choose another export."
        if stored and self._is_pooled:
            yield from (f"{difference} Choose another export." for difference in _in_the_frame(self.source, stored))

    def warnings(self) -> Iterator[str]:
        """Yield each way in which llama.cpp will tokenize or stop otherwise than the source."""
        if beyond := [token.content for index, token in sorted(self._added.items()) if index >= self._rows]:
            yield f"The embedding table has no row for {some(beyond)}, so to llama.cpp that is plain text."
        if has_own_code(read_settings(self._folder)):
            yield "llama.cpp does not run the tokenizer's own code: its tokens are those of the vocabulary's file."
        if self._is_corrected:
            yield (
                f"tokenizer.json splits text otherwise than {_TEKKEN}, with which the model was trained. "
                f"llama.cpp follows {_TEKKEN}, and calibration and the scores follow tokenizer.json."
            )
        if stored := self._stored:
            yield from _differences(self.source, stored)
            if words := _merged_otherwise(self._backend, stored.tokenizer.backend_tokenizer):
                yield f"llama.cpp gives other tokens than the source for up to {len(words):,} words: {some(words)}."
        else:
            yield f"Whether llama.cpp's {self.pre_tokenizer} gives the source's tokens was not checked."
        if (splitter := splitter_named(self.pre_tokenizer)) and splitter.departure:
            yield f"Unlike the source, llama.cpp's {self.pre_tokenizer} {splitter.departure}."
        if not self._is_pooled:
            yield from self._warnings_of_chats()

    def _warnings_of_chats(self) -> Iterator[str]:
        if stored := self._stored:
            yield from _in_chats(self.source, stored)
        if self._has_other_chat_format and not self.source.templates:
            yield (
                "The source has its chat format only as code, so the file has no chat template, and llama.cpp will "
                "use ChatML. Put a chat_template.jinja in the source's folder, or give it --chat-template-file."
            )
        stops = stop_ids_in(self._values, self._tokens)
        if missed := [f"{self._tokens[index]} ({index})" for index in self._stop_ids if index not in stops]:
            yield (
                f"llama.cpp cannot be told of all the model's stop tokens, and will not stop at {some(missed)}. "
                'Give llama-server --special, and those texts as "stop" in each request.'
            )
        if not self._stop_ids:
            yield "The model names no stop token, so llama.cpp will stop at tokens of its own choosing."

    @cached_property
    def keys(self) -> dict[str, GGUFValue]:
        """The file's keys for the tokenizer. The tokens are padded or cut to the embedding table's rows."""
        writer, tokens = GGUFWriter(None, "unset"), self._tokens
        writer.kv_data[0].clear()
        writer.add_tokenizer_model(GEMMA_4 if self._is_gemma_4 else "llama" if self.is_sentencepiece else "gpt2")
        writer.add_tokenizer_pre(self.pre_tokenizer)
        writer.add_token_list(tokens)
        writer.add_token_types(self._kinds)
        merges = self._model["merges"]
        if self.is_sentencepiece and not self._is_gemma_4:  # llama.cpp merges the pair whose token scores highest
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
            writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
            writer.add_add_space_prefix(self._tokenizer.tokenize("a")[0].startswith(SPACE_MARK))
        else:
            writer.add_token_merges([" ".join(pair) for pair in merges] or [_IDLE_MERGE])
        ids = self._special_ids()
        for key, index in ids.items():
            writer.add_uint32(key, index)
        before, after = self.source.frame
        # transformers 5 ignores this setting beside a tokenizer.json, but such models were trained with BOS.
        asks_for_bos = read_settings(self._folder).get("add_bos_token") is True
        asks_for_bos |= self._is_gemma_4 or (self._folder / _TEKKEN).is_file()  # Mistral's library adds it
        writer.add_add_bos_token(_KEY.BOS_ID in ids and (bool(before) or (asks_for_bos and not self._is_pooled)))
        writer.add_add_eos_token(after == (ids.get(_KEY.EOS_ID),))
        suppressed = read_settings(self._folder, "generation_config.json").get("suppress_tokens")
        if isinstance(suppressed, list):
            writer.add_array(_SUPPRESSED, [i for i in suppressed if type(i) is int and 0 <= i < self._rows])
        self._add_templates(writer, {"bos_token": ids.get(_KEY.BOS_ID), "eos_token": ids.get(_KEY.EOS_ID)})
        return writer.kv_data[0]

    def token_id(self, token: str) -> int | None:
        return self._backend.token_to_id(token)

    def harmless_name(self, name: str) -> str:
        """Return the model's name, spelled so that llama.cpp strips spaces as Phi-3 does only if the source does."""
        if not self._strips_as_phi_3:
            return PHI_3_NAME.sub(r"\1 \2", name)
        return name if PHI_3_NAME.search(name) else f"{name} (Phi-3)"

    @cached_property
    def _strips_as_phi_3(self) -> bool:
        strips = [token.rstrip for token in self._added.values() if token.content not in PHI_3_UNSTRIPPED]
        return 2 * sum(strips) > len(strips) and PHI_3_TOKENS.issubset(self._tokens)

    def _table(self) -> tuple[list[str], list[TokenType]]:
        """Return each row's text and type. llama.cpp aborts at a text that occurs twice, so none does."""
        entries = [self._entry(index) for index in range(self._rows)]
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
        if added.special and not (self._is_gemma_4 and token in _GEMMA_4_SHOWN):
            return token, TokenType.CONTROL
        if not (self.is_sentencepiece and SPACE_MARK in token):
            return token, TokenType.USER_DEFINED
        # llama.cpp seeks added tokens in the raw text. One that the source does not find at spaces comes of merges.
        spaced = token.replace(SPACE_MARK, " ")
        if added.normalized and self._backend.token_to_id(spaced) is None:
            return spaced, TokenType.USER_DEFINED
        return token, TokenType.NORMAL

    def _special_ids(self) -> Json:
        before, after = self.source.frame
        config = read_settings(self._folder, "config.json")
        configured = (section.get("bos_token_id") for section in (config, text_config(config)))
        starts = (*before, self._tokenizer.bos_token_id, *configured)
        ids = {
            _KEY.BOS_ID: next((index for index in starts if index is not None), None),
            _KEY.UNK_ID: self._tokenizer.unk_token_id,
            _KEY.PAD_ID: self._tokenizer.pad_token_id,
        }
        # llama.cpp can append only its EOS, so a stop token that the source appends comes first.
        stop_ids = sorted(self._stop_ids, key=lambda index: (index,) != after)
        in_table = {key: index for key, index in ids.items() if index in range(self._rows)}
        return in_table | stop_keys(stop_ids, self._tokens)

    def _add_templates(self, writer: GGUFWriter, given: Json) -> None:
        """Add the templates. llama.cpp gives them only the special tokens in `given`, so they set the others."""
        special = dict.fromkeys(given, "") | self._tokenizer.special_tokens_map
        to_set = {
            key: token
            for key, token in special.items()
            if isinstance(token, str) and (given.get(key) is None or token != self._backend.id_to_token(given[key]))
        }
        names = []
        for name, template in sorted(self.source.templates.items()):
            used = [key for key in to_set if re.search(rf"\b{re.escape(key)}\b", template)]
            lines = "".join(f"{{% set {key} = {json.dumps(to_set[key], ensure_ascii=False)} %}}\n" for key in used)
            if name == "default":
                writer.add_string(_KEY.CHAT_TEMPLATE, lines + template)
            else:
                names.append(re.sub(r"\W", "_", name, flags=re.ASCII))
                writer.add_string(_KEY.CHAT_TEMPLATE_N.format(name=names[-1]), lines + template)
        writer.add_array(_KEY.CHAT_TEMPLATES, names)

    @property
    def _values(self) -> Json:
        return {key: entry.value for key, entry in self.keys.items()}

    @cached_property
    def _stored(self) -> ModelTokens | None:
        """What llama.cpp will make of the keys, if that is known."""
        return stored_tokens(self._values | {Keys.General.NAME: self.harmless_name("")})


def _chat_ids(tokens: ModelTokens, has_tools: bool = False) -> list[int]:
    """Return the ids of a short conversation, or none if there is no template that takes it."""
    source = pick_template(tokens.templates, has_tools)
    tools = [probes.TOOL] if has_tools else []
    return tokens.encode((source and render(tokens.tokenizer, source, _CHAT, tools, generation=True)) or "")


def _differences(source: ModelTokens, stored: ModelTokens) -> Iterator[str]:
    """Yield a sentence for each difference. `stored` is what llama.cpp makes of the file."""
    if kinds := [kind for text, kind in _KINDS_OF_TEXT.items() if source.encode(text) != stored.encode(text)]:
        yield f"llama.cpp gives other tokens than the source for {', and for '.join(kinds)}."
    yield from _around_added_tokens(source, stored)
    yield from _in_the_frame(source, stored)


def _in_chats(source: ModelTokens, stored: ModelTokens) -> Iterator[str]:
    before, after = stored.frame
    if (chat := _chat_ids(source)) and before and tuple(chat[:1]) != before:
        yield f"llama.cpp begins each chat with the token {_spelled(stored, 0)}, which the chat template leaves out."
    if chat and after:
        yield f"llama.cpp ends each chat's prompt with the token {_spelled(stored, 1)}, which the template does not."
    added, names = source.tokenizer.get_added_vocab(), stored.tokenizer.get_vocab()
    if ordinary := [name for name in known_by_text(names) if name not in added and names[name] not in source.stop_ids]:
        yield f"llama.cpp takes {some(sorted(ordinary))} for a stop token, though to the source it is ordinary text."


def _merged_otherwise(source: Tokenizer, stored: Tokenizer) -> list[str]:
    """Return the tokens that one of the two takes whole, and that the other's merges do not reach."""
    if source.model.ignore_merges == stored.model.ignore_merges:
        return []
    merging = stored.model if source.model.ignore_merges else source.model
    tokens = source.get_vocab(with_added_tokens=False)
    added = {token.content for token in source.get_added_tokens_decoder().values()}
    unreached = (index for token, index in tokens.items() if token not in added and len(merging.tokenize(token)) > 1)
    words = (source.decode([index]) for index in sorted(unreached))
    return [repr(word) for word in words if len(source.pre_tokenizer.pre_tokenize_str(word)) == 1]


def _around_added_tokens(source: ModelTokens, stored: ModelTokens) -> Iterator[str]:
    ids = set(source.tokenizer.get_added_vocab().values())
    names = [name for name, index in stored.tokenizer.get_added_vocab().items() if index in ids]
    texts = {name: [form.format(name) for form in _AROUND_ADDED_TOKEN] for name in names}
    differing = [name for name in names if any(source.encode(text) != stored.encode(text) for text in texts[name])]

    def gains_a_space(name: str) -> bool:
        return stored.encode(f"{name}a") == source.encode(f"{name} a") != source.encode(f"{name}a")

    spaced = list(filter(gains_a_space, differing))
    if spaced:
        yield (
            f"llama.cpp adds a space after each added token ({some(spaced)}), where the source does not, so chats get "
            "other tokens. With --override-kv tokenizer.ggml.add_space_prefix=bool:false it adds none there, and none "
            "before the first word of plain text."
        )
    if others := [name for name in differing if name not in spaced]:
        yield f"llama.cpp gives other tokens than the source for {some(others)}, or for the space beside them."


def _in_the_frame(source: ModelTokens, stored: ModelTokens) -> Iterator[str]:
    for side, place in enumerate(("before", "after")):
        if source.frame[side] != stored.frame[side]:
            yield (
                f"llama.cpp puts {_spelled(stored, side)} {place} plain text, where transformers puts "
                f"{_spelled(source, side)}."
            )


def _spelled(tokens: ModelTokens, side: int) -> str:
    """Return the text of the tokens before plain text, or with a `side` of 1 of those after it."""
    return "".join(tokens.tokenizer.convert_ids_to_tokens(list(tokens.frame[side]))) or "nothing"
