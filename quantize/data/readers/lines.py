"""The lines of a text file, from its start or from blocks anywhere in it."""

import codecs
import io
import lzma
import re
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import IO, NamedTuple

from quantize.config.text import HEAD_BYTES, UNDECODABLE, decode, detect_encoding
from quantize.data.readers.compressed import Opener, Unpacked, opener_for
from quantize.data.readers.parts import ROW_LIMIT, too_long
from quantize.errors import QuantizeError

_BLOCK_BYTES = 2**18
_MAX_BLOCKS = 2**16
_LFS_POINTER = b"version https://git-lfs."

FENCE = re.compile(r"[ \t]*(?:`{3,}|~{3,})[\w+-]*[ \t]*$", re.MULTILINE)
"""The line before or after a block of Markdown, which stays in a file that was pasted from a chat or a web page."""


class Place(NamedTuple):
    """A line, counted from the byte `offset`. The lines before that are counted only if it is ever printed."""

    file: "TextFile"
    line: int
    offset: int = 0

    def __str__(self) -> str:
        return f"{self.file.path}, line {self.file.lines_before(self.offset) + self.line}"


Lines = Generator[tuple[Place, str], None, None]


@dataclass(frozen=True)
class TextFile:
    """`fallback` is the encoding of a file that does not show its own; `remedy` says how the user sets it."""

    path: Path
    fallback: str
    remedy: str

    @cached_property
    def encoding(self) -> str:
        with self._bytes() as stream:
            head = stream.read(HEAD_BYTES)
        if head.startswith(_LFS_POINTER):
            raise QuantizeError(f"{self.path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
        return detect_encoding(head, self.fallback)

    @contextmanager
    def text(self) -> Iterator[IO[str]]:
        encoding = self.encoding
        with self._bytes() as stream:
            yield decode(stream, encoding)

    def lines(self) -> Lines:
        """Every line, with its line feed."""
        with self.text() as stream:
            yield from self._numbered(stream, 0)

    def blocks(self, larger_than: int) -> list[Callable[[], Lines]]:
        """Readers that between them give every line once: one, unless the file is large and allows seeking."""
        size = self.path.stat().st_size
        if size <= larger_than or self._decompressor:
            return [self.lines]
        step = max(_BLOCK_BYTES, size // _MAX_BLOCKS // 4 * 4)
        return [partial(self._block, start, start + step) for start in range(0, size, step)]

    def check(self, text: str, place: Place) -> None:
        """Refuse `text`, which begins at `place`, if it was not text in this file's encoding."""
        if UNDECODABLE in text or "\0" in text:
            at = min(at for at in (text.find(UNDECODABLE), text.find("\0")) if at >= 0)
            place = place._replace(line=place.line + text.count("\n", 0, at))
            if text[at] == "\0":
                raise QuantizeError(
                    f"{place}: there is a NUL character, which text never holds. Remove it. "
                    f"If the file is UTF-16 with no byte-order mark, save it as UTF-8, or {self.remedy}."
                )
            raise QuantizeError(
                f"{place}: this is not {self.encoding.upper()} text. Save the file as UTF-8, or {self.remedy}."
            )

    def lines_before(self, offset: int) -> int:
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(self.encoding)("replace"), translate=True)
        with self._bytes() as stream:
            chunks = (stream.read(min(2**22, offset - start)) for start in range(0, offset, 2**22))
            return sum(decoder.decode(chunk).count("\n") for chunk in chunks) + decoder.decode(b"", True).count("\n")

    def _numbered(self, stream: IO[str], offset: int) -> Lines:
        for number, line in enumerate(iter(partial(stream.readline, ROW_LIMIT + 1), ""), 1):
            place = Place(self, number, offset)
            if len(line) > ROW_LIMIT:
                raise too_long(place)
            self.check(line, place)
            # Files that were joined have a byte-order mark at each seam; DOS tools end a file with Ctrl-Z.
            yield place, line.lstrip("\ufeff").rstrip("\x1a")

    def _block(self, start: int, stop: int) -> Lines:
        with self._bytes() as stream:
            start, stop = self._line_start(stream, start), self._line_start(stream, stop)
            stream.seek(start)
            raw = stream.read(stop - start)
        yield from self._numbered(decode(io.BytesIO(raw), self.encoding), start)

    def _line_start(self, stream: IO[bytes], offset: int) -> int:
        """The byte after the first line end at or beyond `offset`, which is a multiple of any character's width."""
        if not offset:
            return 0
        end, step = self._line_end, 2**14
        stream.seek(offset)
        for start in range(offset, offset + 4 * ROW_LIMIT, step):
            chunk = stream.read(step)
            at = chunk.find(end)
            while at >= 0 and at % len(end):
                at = chunk.find(end, at + 1)
            if at >= 0 or len(chunk) < step:
                return start + (at + len(end) if at >= 0 else len(chunk))
        raise too_long(Place(self, 1, offset))

    @cached_property
    def _line_end(self) -> bytes:
        with self._bytes() as stream:
            head = stream.read(_BLOCK_BYTES).decode(self.encoding, "replace")
        end = "\r" if "\r" in head and "\n" not in head else "\n"
        return end.encode(self.encoding).removeprefix("".encode(self.encoding))

    @cached_property
    def _decompressor(self) -> Opener | None:
        with self.path.open("rb") as stream:
            return opener_for(stream.read(8))

    @contextmanager
    def _bytes(self) -> Iterator[IO[bytes]]:
        try:
            with self.path.open("rb") as stream:
                opener = self._decompressor
                yield io.BufferedReader(Unpacked(self.path, stream, opener)) if opener else stream
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            reason = getattr(error, "strerror", None) or error
            raise QuantizeError(f"Cannot read {self.path}: {reason}. Check the file, or copy it again.") from None
