"""Picks one GGUF model out of a folder or a repository, which may hold many."""

from dataclasses import replace
from pathlib import Path, PurePosixPath

from quantize.config.text import user_path
from quantize.errors import QuantizeError, some
from quantize.formats.gguf.container import models_in
from quantize.progress import log
from quantize.source.files import WEIGHT_SUFFIXES, Files, locate
from quantize.source.listed import MANIFEST, listed_files

_SHARED_CONFIGS = ("tokenizer_config.json", "generation_config.json")


def model_at(path: str, revision: str | None = None) -> Files:
    """Return the files of the model at a local path, or at `owner/name/file.gguf` on the hub."""
    return _one_model(*_folder_around(user_path(path), revision))


def listed_model(files: Files) -> Files:
    """Leave out all models but the one that the manifest lists, if it lists a GGUF model."""
    listed = listed_files(files)
    model = next((file for file in models_in(files) if file in listed and file in files.sizes), None)
    return _one_model(files, model) if model else files


def _folder_around(file: Path, revision: str | None) -> tuple[Files, str]:
    """Return the files beside a GGUF file, and its name among them. A link into a checkpoint is followed."""
    if len(file.parts) > 2 and not file.is_absolute() and not Path(file.parts[0]).exists():
        repository, name = locate("/".join(file.parts[:2]), revision), PurePosixPath(*file.parts[2:])
        if f"{name.parent}/{MANIFEST}" in repository.sizes:
            return repository.within(str(name.parent)), name.name
        return repository, str(name)
    if file.is_symlink() and file.resolve().with_name(MANIFEST).is_file():
        file = file.resolve()
    files = locate(str(file.parent.absolute()), revision, depth=1)
    return locate(files.name) if listed_files(files) else files, file.name


def _one_model(files: Files, file: str) -> Files:
    """Leave out the other models. The manifest goes only if all that it describes is there, and is another model."""
    models, listed = models_in(files), listed_files(files)
    parts = next((parts for parts in models.values() if file in parts and file in files.sizes), None)
    if parts is None:
        raise QuantizeError(f"{files.name} has no model in {file}. It has {some(models) or 'no GGUF file'}.")
    hidden = {name for name in files.sizes if name.endswith((*WEIGHT_SUFFIXES, "config.json"))}
    hidden -= {*parts, *_SHARED_CONFIGS}
    weights = [name for name in listed if name.endswith(WEIGHT_SUFFIXES)]
    if weights and file not in listed and all(name in files.sizes for name in weights):
        log.warning("The manifest in %s does not list %s, so no hash of that file can be checked.", files.name, file)
        hidden.add(MANIFEST)
    else:
        hidden -= listed.keys()
    return replace(files, sizes={name: size for name, size in files.sizes.items() if name not in hidden})
