"""Whether a checkpoint's files are still the ones that its manifest lists."""

from collections.abc import Iterable

from quantize.errors import CheckError, some
from quantize.jsonfile import Json
from quantize.progress import progress
from quantize.source.files import Files
from quantize.source.listed import differing_files
from quantize.source.side_files import is_side_file

_RESTORE = "Restore it, or delete manifest.json if the change is meant."


def changed_files(files: Files, manifest: Json, among: Iterable[str] | None = None) -> list[str]:
    """`among` are the manifest's files to look at; all by default."""
    listed = manifest["files"]
    wanted = None if among is None else list(among)
    total = sum(files.sizes.get(file, 0) for file in (listed if wanted is None else wanted))
    with progress("Hashing the checkpoint", total) as advance:

        def sha256(file: str) -> str:
            sha = files.sha256(file)
            advance(files.sizes[file])
            return sha

        return differing_files(files, listed, wanted, sha256)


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
