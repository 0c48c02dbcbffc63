"""A row is one document or conversation, whatever it was read from. A task answers a request with a pool of them."""

import hashlib
import json
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from quantize.errors import QuantizeError

# Has a `role` and a `content`: a string, or a list of {"type": "text", "text": ...} and {"type": "image"} parts.
Message = dict[str, Any]


class BadRow(ValueError):
    """Says what is wrong with a row and the way out. `reporting_row` adds where the row is."""


@contextmanager
def reporting_row(where: object) -> Iterator[None]:
    try:
        yield
    except BadRow as error:
        raise QuantizeError(f"{where}: {error}.") from None


def clean(text: str) -> str:
    """Return `text` with line feeds, composed accents and no space around it, whatever system saved it."""
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n").strip())


@dataclass(frozen=True)
class ImageSource:
    """An image file or its bytes. `name` identifies it on any machine."""

    name: str
    content: Path | bytes


@dataclass(frozen=True)
class Row:
    """Holds either `text`, or `messages` with an image for each image part. `where` is for error messages."""

    where: object
    text: str = ""
    messages: tuple[Message, ...] = ()
    images: tuple[ImageSource, ...] = ()
    tools: tuple[dict[str, Any], ...] = ()

    def content(self) -> str:
        """Return a string that two rows share only if they say the same."""
        if not self.messages:
            return self.text
        names = [image.name for image in self.images]
        return json.dumps([self.messages, names, self.tools], ensure_ascii=False, sort_keys=True, default=str)


# Has the source model write at least so many tokens, and returns them as rows of a `prompt` and an `answer`.
Author = Callable[[int], Sequence[Mapping[str, str]]]


@dataclass(frozen=True)
class Request:
    """A request says how much data is wanted, and what for."""

    purpose: Literal["calibration", "scoring"]
    samples: int
    seq_len: int
    seed: int
    author: Author | None = None

    @property
    def tokens(self) -> int:
        return self.samples * self.seq_len


@dataclass(frozen=True)
class Pool:
    """The rows that a task may draw on, in the order in which to draw them."""

    rows: tuple[Row, ...]
    source: dict[str, Any]
    counts: dict[str, int] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    unused: dict[str, int] = field(default_factory=dict)  # by column or key, how many rows had unused text there


def rank(content: str, seed: int) -> int:
    """Return a seeded random place for `content`, which depends on no machine, library or neighbouring row."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{content}".encode(errors="surrogatepass")).digest()[:16])
