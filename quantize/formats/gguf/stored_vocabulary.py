"""The tokenizer, chat templates and stop tokens that llama.cpp makes of a GGUF file's keys."""

import re
from collections.abc import Collection, Sequence
from itertools import repeat

from gguf import Keys, TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, processors

from quantize import heap
from quantize.formats.base import EmbeddedTokenizer
from quantize.formats.gguf.splitting import Splitter, splitter_named
from quantize.jsonfile import Json
from quantize.tokens import ModelTokens
from quantize.tokens.loading import from_backend, loading, require_usable
from quantize.tokens.sentencepiece_model import merging_by_score, with_space_marks

_KEY = Keys.Tokenizer
_TAKEN_WHOLE = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)
# llama.cpp ends an answer at the tokens under these keys, and at those whose text it knows.
_STOP_KEYS = (Keys.Tokenizer.EOS_ID, Keys.Tokenizer.EOT_ID, Keys.Tokenizer.EOM_ID)
GEMMA_4 = "gemma4"  # llama.cpp's name for a vocabulary of SentencePiece's kind that goes by merges, line by line
# In a model with such a name, llama.cpp lets added tokens swallow the space after them, and needs these four tokens.
PHI_3_NAME = re.compile(r"(phi)-?(3)", re.IGNORECASE)
PHI_3_UNSTRIPPED = {"<unk>", "<s>", "<|endoftext|>"}
PHI_3_TOKENS = {"</s>", *PHI_3_UNSTRIPPED}
_ADD_BOS_BY_DEFAULT = ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2", "tekken", "pixtral")
KNOWN_TEXTS = {
    *("</s>", "<eos>", "<EOT>", "_<EOT>", "[EOS]", "[EOT]", "<end_of_turn>", "<end_of_utterance>", "<turn|>"),
    *("<|call|>", "<|calls|>", "<|flush|>", "<|return|>", "<|tool_response>", "<｜end▁of▁sentence｜>"),
    *("<|end|>", "<|end_of_text|>", "<|endoftext|>", "<|eom_id|>", "<|eot_id|>", "<|im_end|>"),
}


def embedded_tokenizer(keys: Json, origin: str) -> EmbeddedTokenizer:
    """Return the tokenizer in a file's keys, or refuse one that does not work."""
    with loading(origin, "tokenizer"):
        tokens = stored_tokens(keys)
    if tokens:
        require_usable(tokens.tokenizer, origin)
    texts = keys.get(_KEY.LIST, ())
    unused = {index for index, kind in enumerate(keys.get(_KEY.TOKEN_TYPE, ())) if kind == TokenType.UNUSED}
    names = {index: text for index, text in enumerate(texts) if index not in unused}
    return EmbeddedTokenizer(f"{keys.get(_KEY.MODEL)} {keys.get(_KEY.PRE)}", names, tokens)


@heap.uncollected()
def stored_tokens(keys: Json) -> ModelTokens | None:
    """Return what llama.cpp makes of the keys, or None if it is not known how it tokenizes with them."""
    splitter = splitter_named(keys.get(_KEY.PRE)) if keys.get(_KEY.MODEL) == "gpt2" else None
    is_gemma_4 = keys.get(_KEY.MODEL) == GEMMA_4
    if not (splitter or is_gemma_4 or keys.get(_KEY.MODEL) == "llama"):
        return None
    tokens = list(keys[_KEY.LIST])
    ids = {token: index for index, token in enumerate(tokens)}
    backend = _byte_level(keys, ids, splitter) if splitter else (_gemma_4 if is_gemma_4 else _sentencepiece)(keys, ids)
    stops = known_by_text(tokens)
    kinds = zip(tokens, keys.get(_KEY.TOKEN_TYPE, ()), strict=False)
    whole = [(token, kind != TokenType.USER_DEFINED) for token, kind in kinds if kind in _TAKEN_WHOLE or token in stops]
    strips = bool(PHI_3_NAME.search(str(keys.get(Keys.General.NAME))))
    backend.add_tokens(
        [
            AddedToken(token, special=is_special, normalized=False, rstrip=strips and token not in PHI_3_UNSTRIPPED)
            for token, is_special in whole
        ]
    )
    ends = {"bos": keys.get(_KEY.BOS_ID), "eos": keys.get(_KEY.EOS_ID)}
    special = {end: index for end, index in ends.items() if isinstance(index, int) and index < len(tokens)}
    adds_bos = is_gemma_4 or keys.get(_KEY.ADD_BOS, not splitter or keys.get(_KEY.PRE) in _ADD_BOS_BY_DEFAULT)
    before = ["bos"] if adds_bos and "bos" in special else []
    after = ["eos"] if keys.get(_KEY.ADD_EOS) and "eos" in special else []
    backend.post_processor = processors.TemplateProcessing([*before, "$A", *after], special_tokens=[*special.items()])
    tokenizer = from_backend(backend, {f"{end}_token": tokens[index] for end, index in special.items()})
    return ModelTokens(tokenizer, _templates(keys), stop_ids_in(keys, tokens))


def _sentencepiece(keys: Json, ids: dict[str, int]) -> Tokenizer:
    scores = dict(zip(keys[_KEY.LIST], keys.get(_KEY.SCORES) or repeat(0.0), strict=False))
    return with_space_marks(merging_by_score(ids, scores, None, has_bytes=True), keys.get(_KEY.ADD_PREFIX, True))


def _gemma_4(keys: Json, ids: dict[str, int]) -> Tokenizer:
    backend = with_space_marks(models.BPE(ids, _merges(keys, ids), byte_fallback=True), has_prefix=False)
    backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    return backend


def _merges(keys: Json, ids: dict[str, int]) -> list[tuple[str, str]]:
    pairs = (merge.partition(" ")[::2] for merge in keys.get(_KEY.MERGES, ()))
    return [(left, right) for left, right in pairs if left in ids and right in ids and left + right in ids]


def _byte_level(keys: Json, ids: dict[str, int], splitter: Splitter) -> Tokenizer:
    backend = Tokenizer(models.BPE(ids, _merges(keys, ids), ignore_merges=splitter.ignores_merges))
    backend.pre_tokenizer, backend.decoder = splitter.pre_tokenizer(), decoders.ByteLevel()
    return backend


def _templates(keys: Json) -> dict[str, str]:
    places = {"default": _KEY.CHAT_TEMPLATE, "tool_use": _KEY.CHAT_TEMPLATE_N.format(name="tool_use")}
    return {name: keys[key] for name, key in places.items() if isinstance(keys.get(key), str)}


def known_by_text(tokens: Collection[str]) -> set[str]:
    """Return those of `tokens` at which llama.cpp stops without being told."""
    known = KNOWN_TEXTS.intersection(tokens)
    if {"<|return|>", "<|call|>"} <= known or {"<|calls|>", "<|flush|>"} <= known:
        known.discard("<|end|>")  # there it ends only a part of the answer, even under one of the keys
    if "<|tool_response>" in known:
        known.discard("</s>")
    return known


def stop_keys(stop_ids: Sequence[int], tokens: Sequence[str]) -> Json:
    """Return the keys that tell llama.cpp of `stop_ids`. The first id is EOS; then come those it would not know."""
    known = known_by_text(tokens)
    others = sorted(stop_ids[1:], key=lambda index: tokens[index] in known)
    return dict(zip(_STOP_KEYS, [*stop_ids[:1], *others], strict=False))


def stop_ids_in(keys: Json, tokens: Sequence[str]) -> tuple[int, ...]:
    """Return the ids at which llama.cpp stops in a file with these keys."""
    known = known_by_text(tokens)
    exempt = KNOWN_TEXTS - known
    told = [keys[key] for key in _STOP_KEYS if keys.get(key) in range(len(tokens)) and tokens[keys[key]] not in exempt]
    return tuple(dict.fromkeys([*told, *(index for index, token in enumerate(tokens) if token in known)]))
