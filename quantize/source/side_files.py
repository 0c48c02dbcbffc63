"""The files that a checkpoint needs beside its weights and config.json."""

import re
from collections.abc import Callable, Collection
from fnmatch import fnmatchcase
from pathlib import Path

from quantize.jsonfile import read_json

# What serving needs beside the weights and config.json, in lower case.
SIDE_FILES = (
    "tokenizer*",
    "tekken.json",
    "vocab*",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template*",
    "*processor*.json",
    "generation_config.json",
    "licen[cs]e*",
    "copying*",
    "notice*",
    "use_policy*",
)


def is_side_file(file: str) -> bool:
    is_named = any(fnmatchcase(file.lower(), pattern) for pattern in SIDE_FILES)
    return file.startswith("additional_chat_templates/") or (is_named and "/" not in file and not file.endswith(".py"))


def side_files(files: Collection[str], path: Callable[[str], Path]) -> list[str]:
    """Pick the side files from a folder's `files`. `path` gives the place where one can be read."""
    named = list(filter(is_side_file, files))
    return named + _code(files, path, [file for file in ("config.json", *named) if file.endswith("config.json")])


def _code(files: Collection[str], path: Callable[[str], Path], configs: list[str]) -> list[str]:
    """The Python files that the configs name, and what those import. Any other script is its owner's business."""
    if not any(file.endswith(".py") for file in files):
        return []
    maps = [read_json(path(file)).get("auto_map") for file in configs if file in files]
    wanted, found = re.findall(r"(\w+)\.\w+", str(maps)), []
    while wanted:
        file = f"{wanted.pop()}.py"
        if file in files and file not in found:
            found.append(file)
            wanted += re.findall(r"(?:from \.|import \.|from \. import )(\w+)", path(file).read_text("utf-8", "replace"))
    return sorted(found)
