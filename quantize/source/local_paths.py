"""Takes out the paths that trainers and `save_pretrained` leave in a model's configs and SentencePiece file."""

import copy
import json
import re
from typing import Any

from quantize.jsonfile import parse_json

# Loaders set these anew from the place that they load from.
_PLACE_KEY = re.compile(r"(_|base_model_)?name_or_path|(\w+_)?(dir|directory|folder)|_\w*(file|path)")
_FILE_KEY = re.compile(r"(\w+_)?(file|path)s?")
# A token or a template may begin with a slash.
_TEXT_KEY = re.compile(r"content|\w*(tokens?|template|prompts?|strings)")
_PATH = re.compile(r"(~|\.\.?|[A-Za-z]:)[/\\]\S.*|/[^\s/]+/.+|\\\\\w.+|(s3|gs|file|hdfs|dbfs):/.+")
_SENTENCEPIECE_PATHS = ("input", "model_prefix", "seed_sentencepieces_file", "normalization_rule_tsv")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def without_paths(content: Any) -> Any:
    """Return a copy of a config without the keys, at any depth, whose values are places on someone's machine."""
    if isinstance(content, list):
        return [without_paths(item) for item in content]
    if not isinstance(content, dict):
        return content
    return {key: _value_without_paths(key, value) for key, value in content.items() if not _holds_path(key, value)}


def _value_without_paths(key: str, value: Any) -> Any:
    if key == "auto_map":  # "/a/folder--file.Class" names a class that was loaded from that folder
        return json.loads(re.sub(r'"[/~.][^"]*--', '"', json.dumps(value)))
    return copy.deepcopy(value) if _TEXT_KEY.fullmatch(key) else without_paths(value)


def _holds_path(key: str, value: Any) -> bool:
    if isinstance(value, list):
        return any(_holds_path(key, item) for item in value)
    if not isinstance(value, str) or not value or _TEXT_KEY.fullmatch(key):
        return False
    names_a_model = key.endswith("path") and _HUB_ID.fullmatch(value)
    is_relative_path = _FILE_KEY.fullmatch(key) and re.search(r"[/\\]", value) and not names_a_model
    return bool(_PLACE_KEY.fullmatch(key) or _PATH.fullmatch(value) or is_relative_path)


def may_hold_paths(file: str) -> bool:
    return file.endswith("config.json") or bool(re.search(r"\.(model|spm)(\.v\w+)?$", file))


def file_without_paths(file: str, content: bytes) -> bytes:
    """Return the bytes of a side file for the checkpoint. They are the source's, unless those hold a path."""
    if not may_hold_paths(file):
        return content
    return _config_without_paths(content) if file.endswith(".json") else _sentencepiece_without_paths(content)


def _config_without_paths(content: bytes) -> bytes:
    try:
        config = parse_json(content)
    except ValueError:  # its loader reports that
        return content
    if (cleaned := without_paths(config)) == config:
        return content
    # A plan counts the source's size, so the file must not grow.
    indented = (json.dumps(cleaned, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace")
    compact = json.dumps(cleaned, separators=(",", ":"), ensure_ascii=False).encode(errors="backslashreplace")
    return indented if len(indented) <= len(content) else compact


def _sentencepiece_without_paths(content: bytes) -> bytes:
    """Remove the record of the files that a SentencePiece model was trained on, which encoding does not use."""
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    try:
        model = ModelProto.FromString(content)
    except DecodeError:  # tiktoken's files have the same names
        return content
    size = model.ByteSize()
    for section in (model.trainer_spec, model.normalizer_spec, model.denormalizer_spec):
        for field, value in section.ListFields():
            if field.name in _SENTENCEPIECE_PATHS and value:
                section.ClearField(field.name)
    return content if model.ByteSize() == size else model.SerializeToString()
