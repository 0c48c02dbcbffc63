"""JSON files: read with errors that name the file, and written whole or not at all."""

import hashlib
import json
from pathlib import Path
from typing import Any

from quantize.errors import QuantizeError

Json = dict[str, Any]


def read_json(path: Path) -> Json:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise QuantizeError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise QuantizeError(f"{path} is not valid JSON ({error}). Restore the file from its origin.") from error
    if not isinstance(content, dict):
        raise QuantizeError(f"{path} should hold a JSON object. Restore the file from its origin.")
    return content


def write_json(path: Path, content: Json, indent: int | None = 2) -> None:
    partial = path.with_name(path.name + ".partial")
    text = json.dumps(content, indent=indent, ensure_ascii=False) + "\n"
    # A file name that is not valid Unicode holds lone surrogates; escaped, they are valid JSON.
    partial.write_text(text, encoding="utf-8", errors="backslashreplace")
    partial.replace(path)


def digest(content: object) -> str:
    """A hash of JSON-like content that is the same in every process."""
    return hashlib.sha256(json.dumps(content, default=str).encode()).hexdigest()


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_sealed(path: Path, content: Json) -> None:
    """For work that a later process takes over: with a hash of the content and of the file's name."""
    write_json(path, {"sha256": digest([path.name, content]), "content": content}, indent=None)


def read_sealed(path: Path) -> Json | None:
    """None if the file is absent, or is not what `write_sealed` wrote."""
    try:
        sealed = read_json(path)
    except QuantizeError:
        return None
    return sealed.get("content") if sealed.get("sha256") == digest([path.name, sealed.get("content")]) else None
