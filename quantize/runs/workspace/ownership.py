"""run.json, which tells the files that a run wrote in its folder from the user's."""

from collections.abc import Collection
from pathlib import Path

from pydantic import ValidationError

from quantize.errors import QuantizeError
from quantize.jsonfile import Json, file_sha256, read_json, write_json
from quantize.records.files import CHECKPOINT
from quantize.records.section import Section
from quantize.report.card import CARD, is_unedited
from quantize.report.pages import REPORT, is_page

RECORD, RECIPE, LOG, LOCK, WORK = "run.json", "recipe.yaml", "quantize.log", ".lock", ".quantize-work"


class RunRecord(Section):
    format_version: int
    key: str
    contents: Json = {}  # noqa: RUF012 (pydantic copies it)
    files: list[str]
    listing: str | None = None  # a hash of the manifest's list of files
    recipe_sha256: str | None = None


def read_record(run: Path) -> RunRecord | None:
    """Return the folder's record, or None if it is no run's folder."""
    try:
        return RunRecord.model_validate(read_json(run / RECORD))
    except (QuantizeError, ValidationError):
        return None


def adopt(run: Path, file: str) -> None:
    """Count `file` among those that the finished run wrote, which overwrite=true may remove."""
    if (record := read_record(run)) and file not in record.files:
        write_json(run / RECORD, record.replace(files=[*record.files, file]).as_json())


def removable_files(run: Path, inputs: Collection[Path]) -> list[str]:
    """Return the files that an earlier run wrote, unless the user has edited them or they are among `inputs`."""
    record = read_record(run)
    return [file for file in record.files if _is_removable(run, file, record, inputs)] if record else []


def _is_removable(run: Path, file: str, record: RunRecord, inputs: Collection[Path]) -> bool:
    path, real = run / file, (run / file).resolve()
    if real != run.resolve() / file or not real.is_relative_to(run.resolve()) or real in inputs:
        return False  # a run writes no links
    if not path.is_file():
        return not path.exists()
    if file == RECIPE:
        return file_sha256(path) == record.recipe_sha256
    if file == REPORT:
        return is_page(path, "run")
    return file != f"{CHECKPOINT}/{CARD}" or is_unedited(path)


def foreign_files(run: Path, inputs: Collection[Path]) -> list[str]:
    """Return the files and links that a run may not remove, and the user's empty folders in the checkpoint."""
    removable = removable_files(run, inputs)
    half_written = (f"{file}.partial" for file in (*removable, RECORD, REPORT))  # left by a kill
    ours = {*removable, *half_written, LOG, LOCK} | ({RECORD} if read_record(run) else set())
    foreign = []
    for path in sorted(run.rglob("*")):
        file = path.relative_to(run).as_posix()
        if file.startswith(f"{WORK}/"):
            continue
        is_empty = file.startswith(f"{CHECKPOINT}/") and path.is_dir() and not any(path.iterdir())
        is_users_folder = is_empty and not any(other.startswith(f"{file}/") for other in removable)
        if path.is_symlink() or (path.is_file() and file not in ours) or is_users_folder:
            foreign.append(file)
    return foreign
