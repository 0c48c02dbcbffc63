"""Writes records with the hashes of the files that they name, so that damaged files are never taken over."""

import os
from collections.abc import Iterable
from pathlib import Path

from quantize.jsonfile import Json, file_sha256, write_sealed


def write_with_hashes(path: Path, content: Json, folder: Path, files: Iterable[str]) -> None:
    """Flush `files`, in `folder`, to the disk, and then write `content` with their hashes under "files"."""
    hashes = {}
    for name in sorted(files):
        with (folder / name).open("r+b") as file:
            os.fsync(file.fileno())
        hashes[name] = file_sha256(folder / name)
    write_sealed(path, content | {"files": hashes})


def are_intact(folder: Path, hashes: Iterable[tuple[str, str]]) -> bool:
    return all((folder / name).is_file() and file_sha256(folder / name) == sha for name, sha in hashes)
