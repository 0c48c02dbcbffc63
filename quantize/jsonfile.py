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
    pass


def is_too_deep(value: object) -> bool:
    """Whether code that recurses over `value` might run out of stack."""
    level: list[Any] = [value]
    for _ in range(DEEPEST_JSON + 1):
        if not (nested := [one for one in level if isinstance(one, (dict, list, tuple))]):
            return False
        level = list(chain.from_iterable(one.values() if isinstance(one, dict) else one for one in nested))
    return True


def parse_json(text: str | bytes, **options: Any) -> Any:
    """`json.loads`, with a ValueError for what is too deep as well."""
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
    """For a file that another library reads, and whose other faults are that library's to judge."""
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
