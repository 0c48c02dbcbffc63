"""Records that vouch for themselves and for the files that they name, so that damaged work is never taken over."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from quantize.errors import QuantizeError
from quantize.jsonfile import Json, digest, file_sha256, read_json, write_json


def write_sealed(path: Path, content: Json, folder: Path, files: Iterable[str]) -> None:
    """Once `files`, in `folder`, are safely on the disk."""
    hashes = {}
    for name in sorted(files):
        with (folder / name).open("r+b") as file:
            os.fsync(file.fileno())
        hashes[name] = file_sha256(folder / name)
    sealed = json.loads(json.dumps(content | {"files": hashes}))  # as it will be read
    write_json(path, sealed | {"seal": digest(sealed)}, indent=None)


def read_sealed(path: Path) -> Json | None:
    """None if it is absent or damaged. Its "files" are not looked at."""
    try:
        content = read_json(path)
    except QuantizeError:
        return None
    return content if content.pop("seal", None) == digest(content) else None


def are_intact(folder: Path, hashes: Iterable[tuple[str, str]]) -> bool:
    return all((folder / name).is_file() and file_sha256(folder / name) == sha for name, sha in hashes)
