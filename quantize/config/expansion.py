"""Limits on settings that are short as written, and deep or huge once aliases and interpolations are filled in."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

from quantize.config.text import is_unicode
from quantize.errors import QuantizeError, brief

DEEPEST = 32
MOST_COPIED = 50_000  # values that aliases, or interpolations, may add

_CHARACTERS_IN_A_VALUE = 200
_LONG_NUMBER = re.compile(r"[-+]?\d[\w:]{200,}")
_ESCAPE = re.compile(r"\\\\|\\\$\{")
_INNERMOST = re.compile(r"\$\{([^${}]*)\}")
_UNKNOWN = "\0"
_Path = tuple[str, ...]


def _size(text: str) -> int:
    return 1 + len(text) // _CHARACTERS_IN_A_VALUE


def check_yaml(text: str, origin: object) -> None:
    """Refuse YAML that is past a limit, from the parser's events alone. Raises yaml.YAMLError if it is not YAML."""
    anchors: dict[str | None, tuple[int, int]] = {}  # each one's values and levels
    unclosed: list[list[Any]] = [[None, 0, 0]]  # each collection's anchor, and its values and levels so far
    copied = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        anchor, values, levels = None, 0, 0
        if isinstance(event, yaml.CollectionStartEvent):
            anchors.pop(event.anchor, None)
            unclosed.append([event.anchor, 1, 0])
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values, levels = unclosed.pop()
            levels += 1
        elif isinstance(event, yaml.ScalarEvent):
            anchor, values = event.anchor, _size(event.value)
        elif isinstance(event, yaml.AliasEvent):
            values, levels = anchors.get(event.anchor, (0, 0))
            copied += values
        if fault := _fault(event, len(unclosed) - 1 + levels, copied, [entry[0] for entry in unclosed]):
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise QuantizeError(f"{origin}, line {line}: {fault}")
        anchors[anchor] = values, levels
        unclosed[-1][1:] = unclosed[-1][1] + values, max(unclosed[-1][2], levels)


def _fault(event: yaml.Event, depth: int, copied: int, enclosing: list[str | None]) -> str | None:
    if depth > DEEPEST:
        return f"this is nested more than {DEEPEST} levels deep. Flatten it."
    if copied > MOST_COPIED:
        return f"the aliases so far stand for over {MOST_COPIED:,} values. Use fewer."
    if isinstance(event, yaml.AliasEvent) and event.anchor in enclosing:
        return f"*{brief(event.anchor or '')} is inside what it stands for. Remove it."
    if isinstance(event, yaml.ScalarEvent):
        if not is_unicode(event.value):
            return "this value has half of a character, such as \\ud83d. Write the character itself."
        if event.value.count("${") > DEEPEST:
            return f"this value has over {DEEPEST} interpolations. Use fewer."
        if (not event.style or event.tag) and _LONG_NUMBER.fullmatch(event.value):
            return "this number has over 200 digits. Quote it if it is text."
    return None


def check_argument(argument: str) -> None:
    """Refuse a `key=value` of the command line that is past a limit, before Hydra's parser recurses into it."""
    key, _, value = argument.partition("=")
    depth = deepest = 0
    for bracket in re.findall(r"[][(){}]", value):
        depth = depth + 1 if bracket in "[({" else max(depth - 1, 0)
        deepest = max(deepest, depth)
    if deepest + len(re.findall(r"[.[]", key)) > DEEPEST:
        raise QuantizeError(f"{brief(key)} is nested more than {DEEPEST} levels deep. Flatten it.")
    if re.search(r"\d[\d_]{200}", value):
        raise QuantizeError(f"{brief(key)} has a number of over 200 digits. Correct it.")
    if value.count("${") > DEEPEST:
        raise QuantizeError(f"{brief(key)} has over {DEEPEST} interpolations. Use fewer.")


def check_interpolations(settings: Any) -> None:
    """Refuse interpolations that stand for too much. `settings` are plain containers, with `${key}` as text."""
    sizes, copied = _Sizes(settings), 0
    for path in _leaves(settings, ()):
        copied += sizes.copied(path, (path,))
        if copied > MOST_COPIED:
            raise _refusal(path, f"the interpolations stand for over {MOST_COPIED:,} values. Use fewer.")


def _refusal(path: _Path, reason: str) -> QuantizeError:
    return QuantizeError(f"{brief('.'.join(path))}: {reason}")


def _children(value: Any) -> dict[str, Any]:
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return {str(key): child for key, child in items}


def _leaves(value: Any, path: _Path) -> Iterator[_Path]:
    if isinstance(value, str) and "${" in value:
        yield path
    for key, child in _children(value).items():
        yield from _leaves(child, (*path, key))


class _Sizes:
    """Counts the values that each key comes to. A missing or circular key is left for OmegaConf to report."""

    def __init__(self, settings: Any) -> None:
        self._values: dict[_Path, Any] = {(): settings}
        paths: list[_Path] = [()]
        for path in paths:
            children = {(*path, key): child for key, child in _children(self._values[path]).items()}
            self._values |= children
            paths += children
        self._known: dict[_Path, int] = {}

    def copied(self, path: _Path, trail: tuple[_Path, ...]) -> int:
        """Count the values that the interpolations at `path` bring in. `trail` is the keys that led there."""
        value, targets = self._values[path], []

        def note(match: re.Match[str]) -> str:
            if _UNKNOWN in match[1] and ":" not in match[1]:
                raise _refusal(path, "a key is built from what is no plain value. Write it out.")
            if ":" in match[1]:  # a resolver, which only the command line may call
                return "resolved"
            targets.append(target := self._find(path, match[1].strip()))
            inner = self._values[target]
            return _UNKNOWN if isinstance(inner, dict | list) or "$" in str(inner) else str(inner)[:100]

        text, count = _ESCAPE.sub("", value) if isinstance(value, str) else "", 1
        while count:
            text, count = _INNERMOST.subn(note, text)
        return sum(1 + self._whole(target, trail) for target in targets)

    def _whole(self, path: _Path, trail: tuple[_Path, ...]) -> int:
        if path in trail:
            return 1
        if len(trail) > DEEPEST:
            raise _refusal(trail[0], f"its interpolations go over {DEEPEST} levels deep. Use fewer.")
        if path not in self._known:
            value, trail = self._values[path], (*trail, path)
            inside = sum(self._whole((*path, key), trail) for key in _children(value))
            self._known[path] = _size(value if isinstance(value, str) else "") + inside + self.copied(path, trail)
        return self._known[path]

    def _find(self, origin: _Path, key: str) -> _Path:
        """Return the path of the value that `key` names, or of the last one on the way to it."""
        dots = len(key) - len(key.lstrip("."))
        path = origin[:-dots] if dots else ()
        for part in re.findall(r"[^.[\]]+", key):
            if isinstance(value := self._values[path], list) and re.fullmatch(r"[-+]?\d{1,9}", part):
                part = str(int(part) % max(len(value), 1))
            if (*path, part) not in self._values:
                return origin if isinstance(value, dict) else path
            path = (*path, part)
        return path
