"""Whether a checkpoint's files are still the ones that its manifest lists."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from quantize.errors import CheckError, some
from quantize.jsonfile import Json, file_sha256
from quantize.progress import progress
from quantize.source.files import Files
from quantize.source.side_files import is_side_file

# Loaders find these by name, so one that was added changes the model as much as one that was edited.
_FOUND_BY_NAME = (
    "model*.safetensors",
    "model*.gguf",
    "model.safetensors.index.json",
    "config.json",
    "tied_weights.json",
)
_RESTORE = "Restore it, or delete manifest.json if the change is meant."


def changed_files(files: Files, manifest: Json, among: Iterable[str] | None = None) -> list[str]:
    """`among` are the manifest's files to look at; all by default."""
    listed = manifest["files"]
    wanted = sorted(listed if among is None else among)
    changed = [file for file in files.sizes if file not in listed and any(fnmatchcase(file, p) for p in _FOUND_BY_NAME)]
    with progress("Hashing the checkpoint", sum(files.sizes.get(file, 0) for file in wanted)) as advance:
        for file in wanted:
            if file not in files.sizes or file_sha256(files.path(file)) != listed[file]:
                changed.append(file)
            advance(files.sizes.get(file, 0))
    return changed


def require_unchanged(
    files: Files, manifest: Json | None, among: Iterable[str] | None = None, remedy: str = _RESTORE
) -> None:
    """Without a manifest nothing can be told, and nothing is raised."""
    if manifest and (changed := changed_files(files, manifest, among)):
        raise CheckError(
            f"{some(changed)} in {files.name} is missing or has changed since the manifest was written. {remedy}"
        )


def model_files(manifest: Json) -> list[str]:
    """The weights, and the configs and code that give them their meaning. Not the tokenizer or the licence."""
    return [file for file in manifest["files"] if not is_side_file(file) and not file.endswith(".txt")]
