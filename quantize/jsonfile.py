"""JSON files: read with errors that name the file, and written whole or not at all."""

import hashlib
import json
from itertools import chain
from pathlib import Path
from typing import Any

from quantize.errors import QuantizeError

Json = dict[str, Any]
DEEPEST_JSON = 100
TOO_DEEP = f"is nested more than {DEEPEST_JSON} levels deep"


class TooDeepError(ValueError):
    """The JSON is nested past `DEEPEST_JSON`."""


def is_too_deep(value: object) -> bool:
    """Return whether code that recurses over `value` might run out of stack."""
    level: list[Any] = [value]
    for _ in range(DEEPEST_JSON + 1):
        if not (nested := [item for item in level if isinstance(item, (dict, list, tuple))]):
            return False
        level = list(chain.from_iterable(item.values() if isinstance(item, dict) else item for item in nested))
    return True


def parse_json(text: str | bytes, **options: Any) -> Any:
    """Parse as `json.loads` does, but raise a ValueError for what is too deep as well."""
    try:
        if not is_too_deep(content := json.loads(text, **options)):
            return content
    except RecursionError:
        pass
    raise TooDeepError(f"it {TOO_DEEP}")


def read_json(path: Path) -> Json:
    try:
        content = parse_json(path.read_bytes())
    except OSError as error:
        raise QuantizeError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise QuantizeError(f"{path} is not valid JSON ({error}). Restore the file from its origin.") from error
    if not isinstance(content, dict):
        raise QuantizeError(f"{path} should hold a JSON object. Restore the file from its origin.")
    return content


def check_depth(path: Path) -> None:
    """Refuse a file that is nested too deeply. Its other faults are left to the library that reads it."""
    try:
        parse_json(path.read_bytes())
    except TooDeepError:
        raise QuantizeError(f"{path} {TOO_DEEP}. Restore the file from its origin.") from None
    except ValueError:
        return


def write_json(path: Path, content: Json, indent: int | None = 2) -> None:
    partial = path.with_name(path.name + ".partial")
    text = json.dumps(content, indent=indent, ensure_ascii=False) + "\n"
    # A file name that is not valid Unicode holds lone surrogates; escaped, they are valid JSON.
    partial.write_text(text, encoding="utf-8", errors="backslashreplace")
    partial.replace(path)


def digest(content: object) -> str:
    """Return a hash of JSON-like content that is the same in every process."""
    return hashlib.sha256(json.dumps(content, default=str).encode()).hexdigest()


def file_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_sealed(path: Path, content: Json) -> None:
    """Write work that a later process takes over, with a hash of the content and of the file's name."""
    write_json(path, {"sha256": digest([path.name, content]), "content": content}, indent=None)


def read_sealed(path: Path) -> Json | None:
    """Return what `write_sealed` wrote, or None if the file is absent or has changed."""
    try:
        sealed = read_json(path)
    except QuantizeError:
        return None
    return sealed.get("content") if sealed.get("sha256") == digest([path.name, sealed.get("content")]) else None
