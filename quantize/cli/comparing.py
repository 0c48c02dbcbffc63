"""`quantize compare`: runs side by side, or any checkpoints scored on the same tokens."""

from collections.abc import Sequence
from pathlib import Path

from quantize.cli.output import print_json
from quantize.config.settings import ScoringSettings
from quantize.errors import QuantizeError
from quantize.records.files import CHECKPOINT
from quantize.report.comparison import Entry, grouped
from quantize.report.comparison_files import CSV, check_destination, print_comparison, records, write_comparison
from quantize.report.pages import REPORT
from quantize.report.paired_comparison import RESULTS, earlier_results, print_result, save_result
from quantize.runs.scoring.comparing import score_together
from quantize.runs.scoring.finished import finished_runs, is_run, read_entry

_DEFAULT_OUT = Path("outputs/comparison")
_DEFAULT_SCORED_OUT = Path("outputs/scored")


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
    runs, left_out = finished_runs(folders)
    is_sweep = len(folders) == 1 and all(run != folders[0] == run.parent for run in runs)
    out = out or (folders[0] if is_sweep else _DEFAULT_OUT)
    check_out(out)
    present(out, [read_entry(run) for run in runs], left_out, as_json)


def check_out(folder: Path) -> None:
    _require_no_run(folder)
    check_destination(folder)


def _require_no_run(folder: Path) -> None:
    if is_run(folder) or (folder.name == CHECKPOINT and is_run(folder.parent)):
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
