"""Finds finished runs in folders, and reads their records for a comparison."""

from collections.abc import Sequence
from pathlib import Path

from quantize.errors import QuantizeError, some
from quantize.progress import log
from quantize.records.files import CHECKPOINT, METRICS, read_manifest, read_metrics
from quantize.records.integrity import require_unchanged
from quantize.report.comparison import Entry, entry
from quantize.runs.workspace.ownership import LOG, read_record
from quantize.source.files import locate

_TO_SCORE = "To score any checkpoints together, add model=SOURCE."


def finished_runs(folders: Sequence[Path], other_checkpoints: str = _TO_SCORE) -> tuple[list[Path], list[str]]:
    """Return each finished run in the folders once, and a sentence on each unfinished one.

    `other_checkpoints` ends the message about what may be a checkpoint with no run.
    """
    runs: dict[Path, Path] = {}
    left_out = []
    for folder in folders:
        for run in _runs(folder, other_checkpoints):
            if (run / CHECKPOINT).is_dir():
                runs.setdefault(run.resolve(), run)
            else:
                left_out.append(f"{run} is unfinished, and left out. Its log may say why.")
    if not runs:
        raise QuantizeError(f"No run in {', '.join(map(str, folders))} has finished. Their logs may say why.")
    return list(runs.values()), left_out


def is_run(folder: Path) -> bool:
    """Return whether a run, finished or not, has used the folder."""
    return bool(read_record(folder)) or (folder / LOG).is_file()


def _runs(folder: Path, advice: str) -> list[Path]:
    if not folder.is_dir():
        raise QuantizeError(f"{folder} is not a folder. Give runs' folders, or a sweep's. {advice}".strip())
    if is_run(folder):
        return [folder]
    if (whole := folder.resolve()).name == CHECKPOINT and read_record(whole.parent):
        return [folder.parent if folder.name == CHECKPOINT and not folder.is_symlink() else whole.parent]
    if runs := [child for child in sorted(folder.iterdir()) if is_run(child)]:
        return runs
    if any(folder.glob("*.safetensors")):
        raise QuantizeError(
            f"{folder} is a checkpoint with no run around it, so it has no {METRICS}. "
            f"Give the run's folder. {advice}".strip()
        )
    raise QuantizeError(f"{folder} is not a run's folder, and holds none. Give the out of a run or of a sweep.")


def read_entry(run: Path) -> Entry:
    files = locate(str(run / CHECKPOINT))
    manifest = read_manifest(files)
    if manifest is None:
        raise QuantizeError(f"{run / CHECKPOINT} has no manifest. Restore the file, or leave that run out.")
    # A sweep's shards may have been deleted to make room. Its records still say what was measured.
    if absent := [file for file in manifest.files if file not in files.sizes]:
        log.warning("%s lacks %s, so only its records are compared.", files.name, some(absent))
    require_unchanged(files, manifest, manifest.files.keys() - absent, "Restore it, or leave that run out.")
    return entry(run, manifest, read_metrics(run))
