"""The exports by name, and telling which of them a folder holds."""

from pathlib import Path

from quantize.config.settings import ExportSettings
from quantize.errors import QuantizeError, suggest
from quantize.export.base import Checkpoint, Export
from quantize.export.compressed_tensors import CompressedTensorsExport
from quantize.export.foreign import READERS
from quantize.export.fp8 import Fp8Export
from quantize.export.gguf import GgufExport
from quantize.export.gguf.container import only
from quantize.export.mlx import MlxExport
from quantize.export.modelopt import ModelOptExport
from quantize.export.sinq import SinqExport
from quantize.export.state_dict import StateDictExport
from quantize.source.files import Files, locate
from quantize.source.gguf_header import SUFFIX
from quantize.source.weights import read_config

EXPORTS: dict[str, type[Export]] = {
    export.name: export
    for export in (
        ModelOptExport,
        CompressedTensorsExport,
        Fp8Export,
        GgufExport,
        MlxExport,
        SinqExport,
        StateDictExport,
    )
}


def get_export(name: str, settings: ExportSettings) -> Export:
    if name not in EXPORTS:
        raise QuantizeError(f"There is no export {name!r}; choose from {', '.join(EXPORTS)}.{suggest(name, EXPORTS)}")
    for option in settings.model_dump(exclude_defaults=True).keys() - {"name", *EXPORTS[name].options}:
        raise QuantizeError(f"export.{option} does not apply to the {name} export. Leave it out.")
    return EXPORTS[name](settings)


def locate_checkpoint(path: str | Path) -> Files:
    """`path` is a quantized checkpoint's folder or hub id, the folder of a run, or a GGUF file in either."""
    if str(path).endswith(SUFFIX) and not (file := Path(path).expanduser()).is_dir():
        on_hub = len(file.parts) > 2 and not file.is_absolute() and not Path(file.parts[0]).exists()
        home = Path(*file.parts[:2]) if on_hub else file.parent
        return only(
            locate(str(home) if on_hub else str(home.absolute()), depth=None if on_hub else 1),
            file.relative_to(home).as_posix(),
        )
    inner = Path(path).expanduser() / "checkpoint"
    return locate(str(inner if inner.is_dir() and not (inner.parent / "config.json").exists() else path))


def open_checkpoint(path: str | Path) -> Checkpoint:
    """No weight is read until it is used."""
    files = locate_checkpoint(path)
    config = read_config(files) if "config.json" in files.sizes else {}
    formats: tuple[type[Export], ...] = (*EXPORTS.values(), *READERS)
    for export in formats:
        if export.recognises(files, config):
            return export(ExportSettings()).read(files, config)
    known = ", ".join(export.name for export in formats)
    raise QuantizeError(f"{path} is not a quantized checkpoint in a known format ({known}).")
