"""Tells what a path or a hub id holds, by its content and never by its name."""

from pathlib import Path

from quantize.errors import QuantizeError, suggest
from quantize.formats.gguf import GgufExport
from quantize.formats.registry import locate_checkpoint
from quantize.inspection import dump
from quantize.inspection.description import Description
from quantize.inspection.folders import read_folder
from quantize.inspection.gguf import describe_gguf
from quantize.inspection.records import read_record
from quantize.inspection.text import parse_json, read_published
from quantize.source.files import Files, locate
from quantize.source.gguf_header import SUFFIX

_FILE_SUFFIXES = (".json", ".txt", ".gz")


def find(name: str) -> Path | Files:
    """A lone file, or a checkpoint's files. A run's folder and a manifest stand for their checkpoint."""
    path = Path(name).expanduser()
    if name.endswith(SUFFIX):
        return locate_checkpoint(name)
    if path.is_file():
        return locate(str(path.absolute().parent)) if path.name == "manifest.json" else path
    if not path.exists() and path.suffix in _FILE_SUFFIXES:
        near = suggest(path.name, (other.name for other in path.parent.glob("*")))
        raise QuantizeError(f"There is no file {name}.{near}")
    is_run = (path / "checkpoint").is_dir() and not (path / "config.json").exists()
    return locate(str(path / "checkpoint") if is_run else name)


def describe(found: Path | Files) -> Description:
    if isinstance(found, Files):
        return describe_gguf(found) if GgufExport.recognises(found, {}) else read_folder(found)
    text, origin = read_published(found), str(found)
    if dump.MARK in text.partition("{")[0]:
        return dump.read_dump(text, origin)
    if "{" in text and (description := read_record(parse_json(text, origin), origin)):
        return description
    raise QuantizeError(
        f"{origin} is of no known kind. Give a checkpoint's folder or hub id, ModelOpt's quant_summary.txt or "
        "hf_quant_config.json, an nvfp4_meta.json, SINQ's meta file, or a validation report."
    )
