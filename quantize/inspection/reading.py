"""Tells what a path or a hub id holds, by its content and never by its name, and describes it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantize.config.text import user_path
from quantize.errors import QuantizeError, suggest
from quantize.formats.config_keys import quant_method
from quantize.formats.describing import describe_safetensors
from quantize.formats.description import Description, Storage
from quantize.formats.modelopt.describing import describe_config
from quantize.formats.modelopt.state import SUMMARY
from quantize.formats.registry import identify, locate_checkpoint
from quantize.formats.sinq import describing as sinq
from quantize.formats.state_dict import describing as state_dict
from quantize.inspection import dump
from quantize.inspection.text import parse_json, read_published
from quantize.inspection.validation_report import describe_report
from quantize.jsonfile import Json
from quantize.source.files import STANDALONE_SUFFIX, Files, HubFiles, locate
from quantize.source.listed import MANIFEST

_FILE_SUFFIXES = (".json", ".txt", ".gz")


def find(name: str) -> Path | Files:
    """Return a lone file, or a checkpoint's files. A run's folder and a manifest stand for their checkpoint."""
    path = user_path(name)
    if path.is_file() and not name.endswith(STANDALONE_SUFFIX):
        return locate(str(path.absolute().parent)) if path.name == MANIFEST else path
    if not path.exists() and path.suffix in _FILE_SUFFIXES:
        near = suggest(path.name, (other.name for other in path.parent.glob("*")))
        raise QuantizeError(f"There is no file {name}.{near}")
    return locate_checkpoint(name)


def describe(found: Path | Files) -> Description:
    """Describe what `find` has found."""
    if isinstance(found, Files):
        return _describe_checkpoint(found)
    text, origin = read_published(found), str(found)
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
            return describe_config(section, origin, is_flat=section is content)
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
            return dump.read_dump(read_published(files.path(name)), f"{name} in {files.name}")
    return None
