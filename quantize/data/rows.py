"""A row: one document or one conversation, whatever it was read from."""

import hashlib
import json
import unicodedata
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

Message = dict[str, Any]
"""`role` and `content`: a string, or a list of {"type": "text", "text": ...} and {"type": "image"} parts."""


class BadRow(ValueError):
    """What is wrong with a row and the way out; whoever catches it knows where the row is."""


def clean(text: str) -> str:
    """Text without what depends on the system that saved it: line ends, decomposed accents, space around it."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n").strip())


@dataclass(frozen=True)
class ImageSource:
    """An image file or its bytes. `name` identifies it on any machine."""

    name: str
    source: Path | bytes


@dataclass(frozen=True)
class Row:
    """Either `text`, or `messages` with one image for each image part. `where` is for error messages."""

    where: object
    text: str = ""
    messages: tuple[Message, ...] = ()
    images: tuple[ImageSource, ...] = ()
    tools: tuple[dict[str, Any], ...] = ()

    def content(self) -> str:
        """A string that two rows share only if they say the same."""
        if not self.messages:
            return self.text
        names = [image.name for image in self.images]
        return json.dumps([self.messages, names, self.tools], ensure_ascii=False, sort_keys=True, default=str)


@dataclass(frozen=True)
class Pool:
    """The rows that a task may draw on, in the order in which to draw them."""

    rows: tuple[Row, ...]
    source: dict[str, Any]
    counts: dict[str, int] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    unused: dict[str, int] = field(default_factory=dict)
    """For each column or key whose text no row took, the rows read that had some."""


def rank(content: str, seed: int) -> int:
    """A seeded random place for `content` that depends on no machine, library or neighbouring row."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{content}".encode(errors="surrogatepass")).digest()[:16])
