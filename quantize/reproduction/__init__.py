"""Makes a checkpoint again, ours or someone else's, and reports the match."""

from collections.abc import Sequence

from quantize.inspection.reading import describe, find
from quantize.jsonfile import Json
from quantize.records.manifest import read_manifest
from quantize.reproduction import ours, theirs
from quantize.source.files import Files


def reproduce(name: str, overrides: Sequence[str], dry_run: bool) -> Json:
    found = find(name)
    if isinstance(found, Files) and (manifest := read_manifest(found)):
        return ours.reproduce(found, manifest, overrides, dry_run)
    return theirs.reproduce(describe(found), overrides, dry_run)
