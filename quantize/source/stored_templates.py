"""The places in a model's folder that can hold a chat template."""

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from quantize.jsonfile import read_json

KEY = "chat_template"
CONFIGS_WITH_TEMPLATE = ("tokenizer_config.json", "processor_config.json")
_DEFAULT_FILE = "chat_template.jinja"
_PROCESSOR_FILE = "chat_template.json"
_FOLDER = "additional_chat_templates"
_JINJA_FILE = re.compile(rf"chat_template\.jinja|{_FOLDER}/[^/]+\.jinja")


def is_template_file(file: str) -> bool:
    return file == _PROCESSOR_FILE or bool(_JINJA_FILE.fullmatch(file))


def templates_as_files(files: Collection[str], path: Callable[[str], Path]) -> dict[str, bytes]:
    """Return a folder's templates as the Jinja files that transformers would save. Those win over any in JSON."""
    if jinja_files := [file for file in files if _JINJA_FILE.fullmatch(file)]:
        return {file: path(file).read_bytes() for file in jinja_files}
    embedded = (read_json(path(file)).get(KEY) for file in (*CONFIGS_WITH_TEMPLATE, _PROCESSOR_FILE) if file in files)
    templates = by_name(next(filter(None, embedded), None))
    named = {f"{_FOLDER}/{name}.jinja": text for name, text in templates.items() if name != "default"}
    named[_DEFAULT_FILE] = templates.get("default")
    return {file: text.encode() for file, text in named.items() if is_template_file(file) and isinstance(text, str)}


def by_name(setting: Any) -> dict[Any, Any]:
    """Return by name the templates of a `chat_template` setting: one text, a mapping, or a list of named ones."""
    if isinstance(setting, list) and all(isinstance(entry, dict) for entry in setting):
        return {entry.get("name"): entry.get("template") for entry in setting}
    return setting if isinstance(setting, dict) else {"default": setting} if setting else {}
