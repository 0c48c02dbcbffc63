"""SentencePiece's vocabularies as tokenizers of the `tokenizers` library.

transformers converts them too, but orders the merges by id where SentencePiece goes by score, and for some models
leaves out the space before the first word.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from quantize.jsonfile import Json
from quantize.tokens import probes

SPACE_MARK = "\u2581"
_Piece = sentencepiece_model_pb2.ModelProto.SentencePiece


def merging_by_score(ids: Mapping[str, int], scores: Mapping[str, float], unknown: str | None, has_bytes: bool) -> Any:
    """Return the BPE model that joins the neighbours whose token has the highest of `scores` first."""
    merges = [
        (token[:cut], token[cut:])
        for token in scores
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    # Among equal scores SentencePiece takes the leftmost pair, so a run of one sign grows from its left end.
    merges.sort(key=lambda pair: (-scores["".join(pair)], -len(pair[0]), -len(pair[1])))
    return models.BPE(dict(ids), merges, unk_token=unknown, fuse_unk=True, byte_fallback=has_bytes)


def with_space_marks(model: Any, has_prefix: bool, *first_steps: Any) -> Tokenizer:
    """Return a tokenizer that marks spaces. With `has_prefix` it adds one at the start and after each added token."""
    tokenizer = Tokenizer(model)
    prefix = [normalizers.Prepend(SPACE_MARK)] if has_prefix else []
    tokenizer.normalizer = normalizers.Sequence([*first_steps, *prefix, normalizers.Replace(" ", SPACE_MARK)])
    without_prefix = [decoders.Strip(" ", left=1)] if has_prefix else []
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace(SPACE_MARK, " "), decoders.ByteFallback(), decoders.Fuse(), *without_prefix]
    )
    return tokenizer


def convert(path: Path, settings: Json) -> tuple[Tokenizer, dict[str, str]] | None:
    """Return the tokenizer in a tokenizer.model and its special tokens, or None if the file has another format.

    `settings` is the content of tokenizer_config.json. Raises ValueError if the result is not SentencePiece's equal.
    """
    proto = sentencepiece_model_pb2.ModelProto()
    try:
        proto.ParseFromString(path.read_bytes())
        original = SentencePieceProcessor(model_proto=proto.SerializeToString())
    except (DecodeError, RuntimeError):  # tiktoken's files go by the same name
        return None
    if not proto.pieces:
        return None
    tokenizer = _tokenizer(proto, settings)
    keeps_prefix = settings.get("add_prefix_space") is not False or not proto.normalizer_spec.add_dummy_prefix
    if keeps_prefix and tokenizer.encode(probes.PLAIN).ids != original.encode(probes.PLAIN):
        raise ValueError(f"{path.name} has no equal in the tokenizers library")
    named = {"bos_token": original.bos_id(), "eos_token": original.eos_id(), "unk_token": original.unk_id()}
    special = {key: str(tokenizer.id_to_token(index)) for key, index in named.items() if index >= 0}
    tokenizer.post_processor = _framing(tokenizer, special, settings)
    return tokenizer, special


def _tokenizer(proto: Any, settings: Json) -> Tokenizer:
    rules = proto.normalizer_spec
    steps: list[Any] = [normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    if rules.remove_extra_whitespaces:
        steps += [normalizers.Replace(Regex(r"\A +| +\z"), ""), normalizers.Replace(Regex(" {2,}"), " ")]
    # Fine-tuners give spare pieces new names in tokenizer_config.json alone.
    names = [piece.piece for piece in proto.pieces]
    for index, token in settings.get("added_tokens_decoder", {}).items():
        if int(index) < len(names) and token["content"] not in names:
            names[int(index)] = token["content"]
    kinds = dict(zip(names, (piece.type for piece in proto.pieces), strict=True))
    has_prefix = rules.add_dummy_prefix and settings.get("add_prefix_space") is not False
    tokenizer = with_space_marks(_model(proto, names), has_prefix, *steps)
    # SentencePiece puts no space after a symbol of the user's, and `legacy: false` asks that of every added token.
    if has_prefix and (settings.get("legacy") is False or _Piece.USER_DEFINED in kinds.values()):
        tokenizer.normalizer = normalizers.Sequence(steps)
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE_MARK, prepend_scheme="first", split=False)
    added = [
        AddedToken(name, special=kind != _Piece.USER_DEFINED, normalized=SPACE_MARK in name and kind != _Piece.CONTROL)
        for name, kind in kinds.items()
        if kind in (_Piece.UNKNOWN, _Piece.CONTROL, _Piece.USER_DEFINED)
    ]
    tokenizer.add_tokens(added)
    return tokenizer


def _model(proto: Any, names: list[str]) -> Any:
    trainer, named = proto.trainer_spec, list(zip(names, proto.pieces, strict=True))
    unknown = next(index for index, piece in enumerate(proto.pieces) if piece.type == _Piece.UNKNOWN)
    if trainer.model_type == trainer.UNIGRAM:
        return models.Unigram([(name, piece.score) for name, piece in named], unknown, trainer.byte_fallback)
    scores = {name: piece.score for name, piece in named if piece.type in (_Piece.NORMAL, _Piece.USER_DEFINED)}
    ids = {name: index for index, name in enumerate(names)}
    return merging_by_score(ids, scores, names[unknown], trainer.byte_fallback)


def _framing(tokenizer: Tokenizer, defaults: Json, settings: Json) -> Any:
    """Return the step that adds BOS and EOS. Models with such a vocabulary begin with BOS unless they say otherwise."""
    listed = {token["content"]: int(index) for index, token in settings.get("added_tokens_decoder", {}).items()}
    template, special = "$A", []
    for end, form, by_default in (("bos", "{token} {rest}", True), ("eos", "{rest} {token}", False)):
        token = settings.get(f"{end}_token") or defaults.get(f"{end}_token")
        token = token["content"] if isinstance(token, dict) else token
        index = listed.get(token, tokenizer.token_to_id(token)) if token else None
        if index is not None and settings.get(f"add_{end}_token", by_default):
            template = form.format(token=token, rest=template)
            special.append((token, index))
    return processors.TemplateProcessing(single=template, special_tokens=special)
