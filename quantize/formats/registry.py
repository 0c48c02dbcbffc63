"""The exports by name, and telling which of them a folder holds."""

from dataclasses import replace
from pathlib import Path, PurePosixPath

from quantize.config.settings import ExportSettings
from quantize.errors import CheckError, QuantizeError, some, suggest
from quantize.formats.base import Checkpoint, Export
from quantize.formats.compressed_tensors import CompressedTensorsExport
from quantize.formats.foreign import READERS
from quantize.formats.fp8 import Fp8Export
from quantize.formats.gguf import GgufExport
from quantize.formats.gguf.container import models_in, only
from quantize.formats.mlx import MlxExport
from quantize.formats.modelopt import ModelOptExport
from quantize.formats.sinq import SinqExport
from quantize.formats.state_dict import StateDictExport
from quantize.progress import log
from quantize.source.files import Files, locate
from quantize.source.gguf_header import SUFFIX
from quantize.source.listed import MANIFEST, differing_files, listed_files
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
    """`path` is a quantized checkpoint's folder or hub id, the folder of a run, or a GGUF file in either.

    However it is named, the result holds the manifest that describes it, if there is one.
    """
    place = Path(path).expanduser()
    if str(path).endswith(SUFFIX) and not place.is_dir():
        return _one_model(*_folder_around(place))
    inner = place / "checkpoint"
    files = locate(str(inner if inner.is_dir() and not (place / "config.json").exists() else path))
    if subfolder := _sole_checkpoint_below(files):
        files = files.within(subfolder)
    listed = listed_files(files)
    own_model = next((file for file in models_in(files) if file in listed and file in files.sizes), None)
    return _one_model(files, own_model) if own_model else files


def _folder_around(file: Path) -> tuple[Files, str]:
    """The files beside a GGUF file, and its name among them. A link into a checkpoint is followed."""
    if len(file.parts) > 2 and not file.is_absolute() and not Path(file.parts[0]).exists():
        repository, name = locate("/".join(file.parts[:2])), PurePosixPath(*file.parts[2:])
        if f"{name.parent}/{MANIFEST}" in repository.sizes:
            return repository.within(str(name.parent)), name.name
        return repository, str(name)
    if file.is_symlink() and file.resolve().with_name(MANIFEST).is_file():
        file = file.resolve()
    files = locate(str(file.parent.absolute()), depth=1)
    return locate(files.name) if listed_files(files) else files, file.name


def _sole_checkpoint_below(files: Files) -> str | None:
    """The subfolder that holds all the weights, if it has a manifest."""
    paths = map(PurePosixPath, files.sizes)
    homes = {str(path.parent) for path in paths if path.suffix == SUFFIX or path.match("model*.safetensors")}
    return homes.pop() if len(homes) == 1 and f"{min(homes)}/{MANIFEST}" in files.sizes else None


def _one_model(files: Files, file: str) -> Files:
    """Leave out the other models. The manifest goes only if all that it describes is there, and is another model."""
    model, listed = only(files, file), listed_files(files)
    weights = [name for name in listed if name.endswith((SUFFIX, ".safetensors"))]
    if weights and file not in listed and all(name in files.sizes for name in weights):
        log.warning("The manifest in %s does not list %s, so no hash of that file can be checked.", files.name, file)
        shown = model.sizes.keys() - {MANIFEST}
    else:
        shown = {*model.sizes, *listed, MANIFEST}
    return replace(files, sizes={name: size for name, size in files.sizes.items() if name in shown})


def open_checkpoint(path: str | Path) -> Checkpoint:
    """No weight is read until it is used. One that cannot be opened since a file has changed is a failed check."""
    files = locate_checkpoint(path)
    try:
        return _open(files, path)
    except QuantizeError as error:
        listed = listed_files(files)
        if listed and (changed := differing_files(files, listed, None, files.sha256)):
            raise CheckError(
                f"{some(changed)} in {files.name} is missing or has changed since the manifest was written. {error}"
            ) from error
        raise


def _open(files: Files, path: str | Path) -> Checkpoint:
    config = read_config(files) if "config.json" in files.sizes else {}
    formats: tuple[type[Export], ...] = (*EXPORTS.values(), *READERS)
    for export in formats:
        if export.recognises(files, config):
            return export(ExportSettings()).read(files, config)
    known = ", ".join(export.name for export in formats)
    raise QuantizeError(f"{path} is not a quantized checkpoint in a known format ({known}).")
