"""Plain text files."""

from collections.abc import Callable
from functools import partial

from quantize.data.readers.parts import Entries, Entry, Part
from quantize.data.readers.text_file import Lines, TextFile


def parts(file: TextFile, name: str, scan: int) -> list[Part]:
    blocks = file.blocks(scan)
    return [
        Part(f"{name}:{index}", partial(_entries, block), file.path, running_text=True, is_whole_file=len(blocks) == 1)
        for index, block in enumerate(blocks)
    ]


def _entries(lines: Callable[[], Lines]) -> Entries:
    for place, line in lines():
        yield Entry(place, line, len(line))
