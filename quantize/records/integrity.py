"""Checks that a checkpoint's files are still the ones that its manifest lists."""

from collections.abc import Collection

from quantize.errors import CheckError, some
from quantize.formats.base import Checkpoint
from quantize.formats.registry import open_checkpoint
from quantize.progress import progress
from quantize.records.files import read_manifest
from quantize.records.manifest import Manifest
from quantize.source.files import Files
from quantize.source.listed import differing_files

_RESTORE = "Restore it, or delete manifest.json if the change is meant."


def open_intact(path: str) -> tuple[Checkpoint, Manifest | None]:
    """Open a checkpoint and its manifest, if it has one. Raise if its weights or configs are changed or unreadable."""
    checkpoint = open_checkpoint(path)
    if manifest := read_manifest(checkpoint.weights.files):
        require_unchanged(checkpoint.weights.files, manifest, manifest.model_files)
    if checkpoint.problems:
        raise CheckError("\n".join([f"{path} cannot be read:", *checkpoint.problems]))
    return checkpoint, manifest


def changed_files(files: Files, manifest: Manifest, among: Collection[str] | None = None) -> list[str]:
    """Return the files that were added, and those of `among` (by default all) that are missing or have changed."""
    total = sum(files.sizes.get(file, 0) for file in (manifest.files if among is None else among))
    with progress("Checking that no file has changed", total) as advance:

        def sha256(file: str) -> str:
            sha = files.sha256(file)
            advance(files.sizes[file])
            return sha

        return differing_files(files, manifest.files, among, sha256)


def require_unchanged(
    files: Files, manifest: Manifest | None, among: Collection[str] | None = None, remedy: str = _RESTORE
) -> None:
    if manifest and (changed := changed_files(files, manifest, among)):
        raise CheckError(
            f"{some(changed)} in {files.name} is missing or has changed since the manifest was written. {remedy}"
        )
