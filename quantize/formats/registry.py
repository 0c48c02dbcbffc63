"""The formats by name, and telling which of them a folder holds."""

from pathlib import Path, PurePosixPath

from quantize.config.settings import ExportSettings
from quantize.config.text import user_path
from quantize.errors import CheckError, QuantizeError, some, suggest
from quantize.formats.awq import AwqFormat
from quantize.formats.base import Checkpoint, Format
from quantize.formats.compressed_tensors import CompressedTensorsExport
from quantize.formats.export import Export
from quantize.formats.fp8 import Fp8Export
from quantize.formats.gguf import GgufExport
from quantize.formats.gguf.files import listed_model, model_at
from quantize.formats.gptq import GptqFormat
from quantize.formats.mlx import MlxExport
from quantize.formats.modelopt import ModelOptExport
from quantize.formats.mxfp4 import Mxfp4Format
from quantize.formats.sinq import SinqExport
from quantize.formats.state_dict import StateDictExport
from quantize.jsonfile import Json
from quantize.source.files import STANDALONE_SUFFIX, Files, locate
from quantize.source.listed import MANIFEST, differing_files, listed_files
from quantize.source.weights import read_config

# The first that recognises a checkpoint reads it.
FORMATS: list[type[Format]] = [
    ModelOptExport,
    CompressedTensorsExport,
    Fp8Export,
    GgufExport,
    MlxExport,
    SinqExport,
    StateDictExport,
    GptqFormat,
    AwqFormat,
    Mxfp4Format,
]
EXPORTS: dict[str, type[Export]] = {format.name: format for format in FORMATS if issubclass(format, Export)}


def get_export(name: str, settings: ExportSettings) -> Export:
    if name not in EXPORTS:
        raise QuantizeError(f"There is no export {name!r}; choose from {', '.join(EXPORTS)}.{suggest(name, EXPORTS)}")
    for option in settings.model_dump(exclude_defaults=True).keys() - {"name", *EXPORTS[name].options}:
        raise QuantizeError(f"export.{option} does not apply to the {name} export. Leave it out.")
    return EXPORTS[name](settings)


def identify(files: Files) -> tuple[Format | None, Json]:
    """Return the format of a model's files, or None if they declare none, and the content of any config.json."""
    config = read_config(files) if "config.json" in files.sizes else {}
    return next((format() for format in FORMATS if format.recognises(files, config)), None), config


def locate_model(name: str, revision: str | None = None) -> Files:
    """List the files of a folder or a hub id, or those of a model that is named by its file in either."""
    is_file = name.endswith(STANDALONE_SUFFIX) and not user_path(name).is_dir()
    return model_at(name, revision) if is_file else locate(name, revision)


def locate_checkpoint(path: str | Path) -> Files:
    """List the files of a quantized checkpoint, which may also be named by the folder of its run.

    However it is named, the result holds the manifest that describes it, if there is one.
    """
    place = user_path(path)
    is_run = (place / "checkpoint").is_dir() and not (place / "config.json").exists()
    files = locate_model(str(place / "checkpoint" if is_run else path))
    if subfolder := _sole_checkpoint_below(files):
        files = files.within(subfolder)
    return listed_model(files)


def _sole_checkpoint_below(files: Files) -> str | None:
    """Return the subfolder that holds all the weights, if it has a manifest."""
    paths = map(PurePosixPath, files.sizes)
    homes = {str(path.parent) for path in paths if path.suffix == STANDALONE_SUFFIX or path.match("model*.safetensors")}
    return homes.pop() if len(homes) == 1 and f"{min(homes)}/{MANIFEST}" in files.sizes else None


def open_checkpoint(path: str | Path) -> Checkpoint:
    """Read a quantized checkpoint's headers. If that fails because a file has changed, it is a failed check."""
    files = locate_checkpoint(path)
    try:
        format, config = identify(files)
        if format is None:
            known = ", ".join(format.name for format in FORMATS)
            raise QuantizeError(f"{path} is not a quantized checkpoint in a known format ({known}).")
        return format.read(files, config)
    except QuantizeError as error:
        listed = listed_files(files)
        if listed and (changed := differing_files(files, listed, None, files.sha256)):
            raise CheckError(
                f"{some(changed)} in {files.name} is missing or has changed since the manifest was written. {error}"
            ) from error
        raise
