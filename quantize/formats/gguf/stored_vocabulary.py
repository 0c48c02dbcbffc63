"""The tokenizer, chat templates and stop tokens that llama.cpp makes of a GGUF file's keys."""

from gguf import Keys, TokenType
from tokenizers import AddedToken, Tokenizer, decoders, models, processors

from quantize.formats.gguf.splitting import splitter_named
from quantize.formats.gguf.stop_tokens import known_by_text, stop_ids_in
from quantize.jsonfile import Json
from quantize.tokens import ModelTokens
from quantize.tokens.loading import from_backend
from quantize.tokens.sentencepiece_model import merging_by_score, with_space_marks

_KEY = Keys.Tokenizer
_TAKEN_WHOLE = (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN)


def stored_names(keys: Json) -> dict[int, str]:
    """Return the text of each token that the file uses, by id."""
    tokens = list(keys.get(_KEY.LIST, ()))
    kinds = keys.get(_KEY.TOKEN_TYPE) or [TokenType.NORMAL] * len(tokens)
    pairs = enumerate(zip(tokens, kinds, strict=False))
    return {index: token for index, (token, kind) in pairs if kind != TokenType.UNUSED}


def is_reproducible(keys: Json) -> bool:
    """Return whether `stored_tokens` knows how llama.cpp tokenizes with these keys."""
    model = keys.get(_KEY.MODEL)
    return model == "llama" or (model == "gpt2" and bool(splitter_named(keys.get(_KEY.PRE))))


def stored_tokens(keys: Json) -> ModelTokens:
    """Return what llama.cpp makes of keys that are reproducible."""
    tokens, is_sentencepiece = list(keys[_KEY.LIST]), keys[_KEY.MODEL] == "llama"
    backend = _sentencepiece(keys, tokens) if is_sentencepiece else _byte_level(keys, tokens)
    stops = known_by_text(tokens)
    kinds = zip(tokens, keys.get(_KEY.TOKEN_TYPE, ()), strict=False)
    whole = [(token, kind != TokenType.USER_DEFINED) for token, kind in kinds if kind in _TAKEN_WHOLE or token in stops]
    backend.add_tokens([AddedToken(token, special=is_special, normalized=False) for token, is_special in whole])
    ids = {"bos": keys.get(_KEY.BOS_ID), "eos": keys.get(_KEY.EOS_ID)}
    special = {end: index for end, index in ids.items() if isinstance(index, int) and index < len(tokens)}
    adds_bos = keys.get(_KEY.ADD_BOS, is_sentencepiece or keys.get(_KEY.PRE) in ("llama-bpe", "llama3", "tekken"))
    before = ["bos"] if adds_bos and "bos" in special else []
    after = ["eos"] if keys.get(_KEY.ADD_EOS) and "eos" in special else []
    backend.post_processor = processors.TemplateProcessing([*before, "$A", *after], special_tokens=[*special.items()])
    tokenizer = from_backend(backend, {f"{end}_token": tokens[index] for end, index in special.items()})
    return ModelTokens(tokenizer, _templates(keys), stop_ids_in(keys, tokens))


def _sentencepiece(keys: Json, tokens: list[str]) -> Tokenizer:
    ids = {token: index for index, token in enumerate(tokens)}
    scores = dict(zip(tokens, keys.get(_KEY.SCORES) or [0.0] * len(tokens), strict=False))
    return with_space_marks(merging_by_score(ids, scores, None, has_bytes=True), keys.get(_KEY.ADD_PREFIX, True))


def _byte_level(keys: Json, tokens: list[str]) -> Tokenizer:
    ids, splitter = {token: index for index, token in enumerate(tokens)}, splitter_named(keys[_KEY.PRE])
    assert splitter
    pairs = (merge.partition(" ")[::2] for merge in keys.get(_KEY.MERGES, ()))
    merges = [(left, right) for left, right in pairs if left in ids and right in ids and left + right in ids]
    backend = Tokenizer(models.BPE(ids, merges, ignore_merges=splitter.ignores_merges))
    backend.pre_tokenizer, backend.decoder = splitter.pre_tokenizer(), decoders.ByteLevel()
    return backend


def _templates(keys: Json) -> dict[str, str]:
    places = {"default": _KEY.CHAT_TEMPLATE, "tool_use": _KEY.CHAT_TEMPLATE_N.format(name="tool_use")}
    return {name: keys[key] for name, key in places.items() if isinstance(keys.get(key), str)}
