"""A published file's text, as it may have been compressed, saved or pasted."""

import gzip
import io
import re
import zlib
from collections import Counter
from pathlib import Path
from typing import Any

from quantize import jsonfile
from quantize.config.text import HEAD_BYTES, UNDECODABLE, decode, detect_encoding
from quantize.errors import QuantizeError

_LARGEST = 256 * 2**20
_ALWAYS_UNPACKED, _MOST_EXPANSION = 16 * 2**20, 400  # the most repetitive of real files expands 100 times
_FENCE = re.compile(r"\A```\w*|```\Z")
# Outside JSON's strings: a table's bars and rules, and a web page's spaces.
_TABLE = re.compile(r'("(?:[^"\\]|\\.)*+"?)|\|(?:\s*:?-{3,}:?)?|\xa0')


def read_published(path: Path) -> str:
    limit = min(_LARGEST, max(_ALWAYS_UNPACKED, _MOST_EXPANSION * path.stat().st_size))
    with path.open("rb") as stream:
        is_gzip = stream.peek(2).startswith(b"\x1f\x8b")
        try:
            raw = (gzip.GzipFile(fileobj=stream) if is_gzip else stream).read(limit + 1)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise QuantizeError(f"{path} is a damaged gzip file ({error}). Download it again.") from None
    if len(raw) > _LARGEST:
        raise QuantizeError(f"{path} holds over {_LARGEST // 2**20} MiB. If it is weights, give their folder.")
    if len(raw) > limit:
        raise QuantizeError(
            f"{path} unpacks to over {_MOST_EXPANSION} times its size. If that is right, unpack it first."
        )
    text = decode(io.BytesIO(raw), detect_encoding(raw[:HEAD_BYTES])).read()
    if UNDECODABLE in text or "\0" in text:
        raise QuantizeError(f"{path} is not Unicode text. Save it as UTF-8; if it is weights, give their folder.")
    return _FENCE.sub("", text.lstrip("\ufeff").strip()).strip()


def parse_json(text: str, origin: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        content = dict(pairs)
        if len(content) < len(pairs):
            ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
            raise QuantizeError(f"{origin} gives {key!r} twice. Remove one of them.")
        return content

    if text.startswith("|") or "\xa0" in text:
        text = _TABLE.sub(lambda match: match[1] or " " * len(match[0]), text)
    try:
        return jsonfile.parse_json(text, object_pairs_hook=unique)
    except ValueError as error:
        raise QuantizeError(f"{origin} is not valid JSON ({error}). Copy the whole file again.") from None
