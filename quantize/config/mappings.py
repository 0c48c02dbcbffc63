"""Turns the mappings that a Python caller gives into the command line's words and a recipe file's text."""

import os
from collections.abc import Iterator, Mapping
from numbers import Integral, Real
from typing import Any

import yaml

from quantize.config.arguments import quoted, takes_text
from quantize.config.expansion import DEEPEST
from quantize.errors import QuantizeError


def as_arguments(settings: Mapping[str, Any]) -> list[str]:
    """Return a `key=value` for each setting. Keys may be dotted or nested, and a string is never more than text."""
    return list(_arguments(_plain(settings, "overrides"), ""))


def as_yaml(recipe: Mapping[str, Any]) -> str:
    return yaml.safe_dump(_plain(recipe, "recipe"), sort_keys=False, allow_unicode=True)


def _arguments(settings: Mapping[str, Any], prefix: str) -> Iterator[str]:
    for name, value in settings.items():
        key = prefix + name
        if isinstance(value, dict):
            yield from _arguments(value, f"{key}.")
        else:
            yield f"{key}='{value}'" if isinstance(value, str) and takes_text(key) else f"{key}={_spelled(value)}"


def _spelled(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{','.join(f'{key}:{_spelled(item)}' for key, item in value.items())}}}"
    if isinstance(value, list):
        return f"[{','.join(map(_spelled, value))}]"
    return quoted(value) if isinstance(value, str) else "null" if value is None else str(value).lower()


def _plain(value: Any, key: str, depth: int = 0) -> Any:
    """Return `value` in JSON's types, or raise an error that names its `key`."""
    if depth > DEEPEST:
        raise QuantizeError(f"{key} is nested more than {DEEPEST} levels deep. Flatten it.")
    if isinstance(value, Mapping):
        return {str(name): _plain(item, f"{key}[{name!r}]", depth + 1) for name, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item, key, depth + 1) for item in value]
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Real):
        return int(value) if isinstance(value, Integral) else float(value)
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    raise QuantizeError(
        f"{key} takes text, a path, a number, a bool, None, a list or a mapping, not {type(value).__name__}."
    )
