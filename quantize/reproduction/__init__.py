"""Makes a checkpoint again, ours or someone else's, and reports the match."""

from collections.abc import Sequence

from quantize.inspection.reading import describe, find
from quantize.jsonfile import Json
from quantize.records.files import read_manifest
from quantize.reproduction import ours, theirs
from quantize.source.files import Files


def reproduce(name: str, overrides: Sequence[str], dry_run: bool) -> Json:
    original = find(name)
    if isinstance(original, Files) and (manifest := read_manifest(original)):
        return ours.reproduce(original, manifest, overrides, dry_run)
    return theirs.reproduce(describe(original), overrides, dry_run)
