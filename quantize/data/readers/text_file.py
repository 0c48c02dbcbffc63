"""Reads a text file that may be compressed: whole, line by line, or in blocks of lines from anywhere in it."""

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

from quantize.config.text import HEAD_BYTES, decode, detect_encoding, find_flaw
from quantize.data.readers.compressed import Opener, Unpacked, opener_for
from quantize.data.readers.parts import ROW_LIMIT, Entries, Part, too_long
from quantize.errors import QuantizeError

_BLOCK_BYTES = 2**18
_MAX_BLOCKS = 2**16
_LFS_POINTER = b"version https://git-lfs."

# The line before or after a block of Markdown, which stays in a file that was pasted from a chat or a web page.
FENCE = re.compile(r"[ \t]*(?:`{3,}|~{3,})[\w+-]*[ \t]*$", re.MULTILINE)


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
    path: Path
    default_encoding: str = "utf-8"  # for a file that does not show its own
    remedy: str = "Save the file as UTF-8"  # for a file that cannot be decoded

    @cached_property
    def encoding(self) -> str:
        with self._bytes() as stream:
            head = stream.read(HEAD_BYTES)
        if head.startswith(_LFS_POINTER):
            raise QuantizeError(f"{self.path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
        return detect_encoding(head, self.default_encoding)

    @contextmanager
    def text(self) -> Iterator[IO[str]]:
        encoding = self.encoding
        with self._bytes() as stream:
            yield decode(stream, encoding)

    def read(self, limit: int) -> str:
        """Return the whole text without its byte-order mark, and refuse one of over `limit` characters."""
        with self.text() as stream:
            text = stream.read(limit + 1)
        self.check(text, Place(self, 1))
        if len(text) > limit:
            raise QuantizeError(f"{self.path} holds over {limit:,} characters, which is too many. Check the path.")
        return text.lstrip("\ufeff")

    def lines(self) -> Lines:
        """Yield every line with its place and its line feed."""
        with self.text() as stream:
            yield from self._numbered(stream, 0)

    def blocks(self, larger_than: int) -> list[Callable[[], Lines]]:
        """Return readers that between them give every line once: one, unless the file is large and allows seeking."""
        size = self.path.stat().st_size
        if size <= larger_than or self._decompressor:
            return [self.lines]
        step = max(_BLOCK_BYTES, size // _MAX_BLOCKS // 4 * 4)
        return [partial(self._block, start, start + step) for start in range(0, size, step)]

    def parts(self, name: str, larger_than: int, entries: Callable[..., Entries], is_text: bool = False) -> list[Part]:
        """Return a part for each of `blocks`, which `entries` reads. `is_text` says that it is running text."""
        readers = [partial(entries, block) for block in self.blocks(larger_than)]
        return [Part(f"{name}:{at}", read, self.path, is_text, len(readers) == 1) for at, read in enumerate(readers)]

    def check(self, text: str, place: Place) -> None:
        """Refuse `text`, which begins at `place`, if it was not text in this file's encoding."""
        if flaw := find_flaw(text, self.encoding):
            raise QuantizeError(f"{place._replace(line=place.line + flaw[0])}: {flaw[1]}. {self.remedy}.")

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
            raw = (self._mark if start else b"") + stream.read(stop - start)
        yield from self._numbered(decode(io.BytesIO(raw), self.encoding), start)

    def _line_start(self, stream: IO[bytes], offset: int) -> int:
        """Return the byte after the first line end from `offset`, which is a multiple of any character's width."""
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
        native_mark = "".encode(self.encoding)
        encoded = end.encode(self.encoding).removeprefix(native_mark)
        return encoded if self._mark in (native_mark, b"") else encoded[::-1]

    @cached_property
    def _mark(self) -> bytes:
        """The file's byte-order mark, if its codec expects one. A block from the middle needs it too."""
        with self._bytes() as stream:
            head = stream.read(len("".encode(self.encoding)))
        return b"" if head.decode(self.encoding, "replace") else head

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
        except (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError) as error:
            reason = getattr(error, "strerror", None) or error
            raise QuantizeError(f"Cannot read {self.path}: {reason}. Check the file, or copy it again.") from None
