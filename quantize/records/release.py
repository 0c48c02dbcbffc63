"""release.json: what `quantize publish` wrote in a folder."""

from pathlib import Path

from pydantic import PositiveInt, ValidationError

from quantize.errors import QuantizeError
from quantize.jsonfile import read_json
from quantize.records.files import require_known_version
from quantize.records.section import Section

RELEASE = "release.json"


class ReleaseRecord(Section):
    format_version: PositiveInt
    checkpoints: list[str]  # a GGUF model's first file, or another export's folder
    files: dict[str, str]  # SHA-256 by path


def read_release(folder: Path) -> ReleaseRecord | None:
    """Return the folder's record, or None if `publish` did not write one there."""
    try:
        record = ReleaseRecord.model_validate(read_json(folder / RELEASE))
    except (QuantizeError, ValidationError):
        return None
    require_known_version(record.format_version, folder / RELEASE)
    return record
