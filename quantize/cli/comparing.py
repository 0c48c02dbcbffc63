"""`quantize compare`: runs side by side, or any checkpoints scored on the same tokens."""

from collections.abc import Sequence
from pathlib import Path

from quantize.cli.output import print_json
from quantize.config.settings import ScoringSettings
from quantize.errors import QuantizeError, some
from quantize.progress import log
from quantize.records.files import CHECKPOINT, METRICS, read_manifest, read_metrics
from quantize.records.integrity import require_unchanged
from quantize.report.comparison import Entry, entry, grouped
from quantize.report.comparison_files import CSV, check_destination, print_comparison, records, write_comparison
from quantize.report.pages import REPORT
from quantize.report.paired_comparison import RESULTS, earlier_results, print_result, save_result
from quantize.runs.scoring.comparing import score_together
from quantize.runs.workspace.ownership import LOG, read_record
from quantize.source.files import locate

_DEFAULT_OUT = Path("outputs/comparison")
_DEFAULT_SCORED_OUT = Path("outputs/scored")
_TO_SCORE = "To score any checkpoints together, add model=SOURCE."


def compare_checkpoints(names: list[str], settings: ScoringSettings, out: Path | None, as_json: bool) -> None:
    out = out or _DEFAULT_SCORED_OUT
    _require_no_run(out)
    earlier_results(out)
    result = score_together(names, settings)
    earlier = save_result(out, result)
    if as_json:
        print_json(result | {"earlier": earlier, "file": str(out / RESULTS), "report": str(out / REPORT)})
    else:
        print_result(out, result, earlier)


def compare_records(folders: list[Path], out: Path | None, as_json: bool) -> None:
    runs: dict[Path, Path] = {}
    left_out = []
    for folder in folders:
        for run in _runs(folder):
            if (run / CHECKPOINT).is_dir():
                runs.setdefault(run.resolve(), run)
            else:
                left_out.append(f"{run} is unfinished, and left out. Its log may say why.")
    if not runs:
        raise QuantizeError(f"No run in {', '.join(map(str, folders))} has finished. Their logs may say why.")
    is_sweep = len(folders) == 1 and all(run != folders[0] == run.parent for run in runs.values())
    out = out or (folders[0] if is_sweep else _DEFAULT_OUT)
    check_out(out)
    present(out, [_read(run) for run in runs.values()], left_out, as_json)


def check_out(folder: Path) -> None:
    _require_no_run(folder)
    check_destination(folder)


def _require_no_run(folder: Path) -> None:
    if _is_run(folder) or (folder.name == CHECKPOINT and _is_run(folder.parent)):
        raise QuantizeError(f"{folder} belongs to one run, so it cannot hold a comparison. Choose another out.")


def present(folder: Path, entries: Sequence[Entry], left_out: Sequence[str], as_json: bool = False) -> None:
    """Write the comparison into `folder`, and print it. `left_out` are sentences about runs that have no entry."""
    groups = grouped(entries)
    if groups:
        write_comparison(folder, groups, left_out)
    if as_json:
        files = {"csv": str(folder / CSV), "report": str(folder / REPORT)}
        print_json({"runs": records(groups), "left_out": list(left_out)} | files)
    else:
        print_comparison(folder, groups, left_out)


def _is_run(folder: Path) -> bool:
    """Return whether a run, finished or not, has used the folder."""
    return bool(read_record(folder)) or (folder / LOG).is_file()


def _runs(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise QuantizeError(f"{folder} is not a folder. Give runs' folders, or a sweep's. {_TO_SCORE}")
    if _is_run(folder):
        return [folder]
    if (whole := folder.resolve()).name == CHECKPOINT and read_record(whole.parent):
        return [folder.parent if folder.name == CHECKPOINT and not folder.is_symlink() else whole.parent]
    if runs := [child for child in sorted(folder.iterdir()) if _is_run(child)]:
        return runs
    if any(folder.glob("*.safetensors")):
        raise QuantizeError(
            f"{folder} is a checkpoint with no run around it, so it has no {METRICS} to compare. "
            f"Give the run's folder. {_TO_SCORE}"
        )
    raise QuantizeError(f"{folder} is not a run's folder, and holds none. Give the out of a run or of a sweep.")


def _read(run: Path) -> Entry:
    files = locate(str(run / CHECKPOINT))
    manifest = read_manifest(files)
    if manifest is None:
        raise QuantizeError(f"{run / CHECKPOINT} has no manifest. Restore the file, or leave that run out.")
    # A sweep's shards may have been deleted to make room. Its records still say what was measured.
    if absent := [file for file in manifest.files if file not in files.sizes]:
        log.warning("%s lacks %s, so only its records are compared.", files.name, some(absent))
    require_unchanged(files, manifest, manifest.files.keys() - absent, "Restore it, or leave that run out.")
    return entry(run, manifest, read_metrics(run))
