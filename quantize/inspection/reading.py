"""Tells what a path or a hub id holds, by its content and never by its name, and describes it."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantize import jsonfile
from quantize.config.base import validate
from quantize.config.text import user_path
from quantize.data.readers.text_file import TextFile
from quantize.errors import QuantizeError, suggest
from quantize.formats import state_dict
from quantize.formats.description import Description, Storage, describe_safetensors, quant_method
from quantize.formats.modelopt.configs import Declared
from quantize.formats.modelopt.state import SUMMARY
from quantize.formats.registry import identify, locate_checkpoint
from quantize.formats.sinq import tensors as sinq
from quantize.inspection import dump
from quantize.inspection.validation_report import describe_report
from quantize.jsonfile import Json
from quantize.source.files import STANDALONE_SUFFIX, Files, HubFiles, locate
from quantize.source.listed import MANIFEST

_FILE_SUFFIXES = (".json", ".txt", ".gz")
_LARGEST = 256 * 2**20
_FENCE = re.compile(r"\A```\w*|```\Z")
# Outside JSON's strings: a table's bars and rules, and a web page's spaces.
_TABLE = re.compile(r'("(?:[^"\\]|\\.)*+"?)|\|(?:\s*:?-{3,}:?)?|\xa0')


def find(name: str) -> Path | Files:
    """Return a lone file, or a checkpoint's files. A run's folder and a manifest stand for their checkpoint."""
    path = user_path(name)
    if path.is_file() and not name.endswith(STANDALONE_SUFFIX):
        return locate(str(path.absolute().parent)) if path.name == MANIFEST else path
    if not path.exists() and path.suffix in _FILE_SUFFIXES:
        near = suggest(path.name, (other.name for other in path.parent.glob("*")))
        raise QuantizeError(f"There is no file {name}.{near}")
    return locate_checkpoint(name)


def describe(target: Path | Files) -> Description:
    """Describe what `find` has found."""
    if isinstance(target, Files):
        return _describe_checkpoint(target)
    text, origin = _read_text(target), str(target)
    if dump.MARK in text.partition("{")[0]:
        return dump.read_dump(text, origin)
    if "{" in text and (description := describe_json(parse_json(text, origin), origin)):
        return description
    raise QuantizeError(
        f"{origin} is of no known kind. Give a checkpoint's folder or hub id, ModelOpt's quant_summary.txt or "
        "hf_quant_config.json, an nvfp4_meta.json, SINQ's meta file, or a validation report."
    )


def describe_json(content: Any, origin: str) -> Description | None:
    """Describe one of the JSON files that come with checkpoints, or return None if it is of no known kind."""
    if not isinstance(content, dict):
        return None
    for section in (content.get("quantization_config"), content.get("quantization"), content):
        if isinstance(section, dict) and "quant_algo" in section:
            return validate(Declared, section, origin).describe(origin, is_flat=section is content)
    if "per_weight" in content:
        return state_dict.describe_meta(content, origin)
    if "quantized_modules" in content:
        return describe_report(content, origin)
    if any(isinstance(entry, dict) and "meta" in entry for entry in content.values()):
        return sinq.describe_meta(content, origin)
    return None


def _describe_checkpoint(files: Files) -> Description:
    format, config = identify(files)
    if format is None:
        return describe_safetensors(files, config, quant_method(config) or "unknown", _unknown_method)
    description = format.describe(files, config)
    try:
        summary = _summary(files)
    except QuantizeError as error:
        return replace(description, suspects=(*description.suspects, str(error)))
    if summary is None:
        return description
    return replace(description, ranges=summary.ranges, suspects=description.suspects + summary.suspects, dump=summary)


def _unknown_method(files: Files, config: Json, quantized: Sequence[str]) -> Description:
    return Description(files.name, "", None, {}, default=Storage(f"quant_method {quant_method(config) or 'unknown'}"))


def _summary(files: Files) -> Description | None:
    """Read ModelOpt's dump of its quantizers, if the checkpoint has one."""
    for name in (SUMMARY, f".{SUMMARY}"):  # ModelOpt hides its own, and a folder's listing leaves that out
        if name in files.sizes or (not isinstance(files, HubFiles) and files.path(name).is_file()):
            return dump.read_dump(_read_text(files.path(name)), f"{name} in {files.name}")
    return None


def _read_text(path: Path) -> str:
    """Return a file's text, unpacked and without a Markdown fence around it."""
    text = TextFile(path, remedy="Save it as UTF-8; if it is weights, give their folder").read(_LARGEST)
    return _FENCE.sub("", text.lstrip("\ufeff").strip()).strip()


def parse_json(text: str, origin: str) -> Any:
    """Parse JSON that may have been copied from a web page, with each line in a table's row."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        content = dict(pairs)
        if len(content) < len(pairs):
            ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
            raise QuantizeError(f"{origin} gives {key!r} twice. Remove one of them.")
        return content

    if text.startswith("|") or "\xa0" in text:
        text = _TABLE.sub(lambda match: match[1] or " " * len(match[0]), text)
    try:
        return jsonfile.parse_json(text, object_pairs_hook=unique)
    except ValueError as error:
        raise QuantizeError(f"{origin} is not valid JSON ({error}). Copy the whole file again.") from None
