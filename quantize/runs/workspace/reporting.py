"""A run's records once its checkpoint is verified: its scores, and the report and model card that show them."""

from collections.abc import Callable
from pathlib import Path

from quantize.jsonfile import Json, read_json, write_json
from quantize.progress import log
from quantize.records import manifest
from quantize.records.public import public_manifest, public_metrics
from quantize.report.card import CARD, is_unedited, write_card
from quantize.report.pages import REPORT, is_page
from quantize.report.run_page import write_report
from quantize.runs.workspace.folder import CHECKPOINT, METRICS, adopt
from quantize.source.files import Files
from quantize.source.licence import read_licence

VALIDATION = "validation.json"
SCORING_FAILED = "Scoring failed"


def save_scores(folder: Path, result: Json, generation: Json) -> None:
    """`folder` is a run's, or its stage. Earlier scores stay, unless they are of the same tokens."""
    metrics = read_json(folder / METRICS)
    earlier = list(filter(None, [*metrics.get("earlier_evals", ()), metrics["eval"]]))
    for one in earlier:  # Tasks and prompts are slow, and do not depend on the scoring text.
        if _tokens(one) == _tokens(result):
            result = {key: one[key] for key in ("prompts", "task_scores") if key in one} | result
    changes = {
        "warnings": [warning for warning in metrics["warnings"] if not warning.startswith(SCORING_FAILED)],
        "eval": result,
        "earlier_evals": [one for one in earlier if _tokens(one) != _tokens(result)],
    }
    # A report that is missing is drawn by the next visit, and one that is out of date would not be.
    if (folder / REPORT).exists() and is_page(folder / REPORT, "run"):
        (folder / REPORT).unlink()
    if generation:
        write_json(folder / CHECKPOINT / VALIDATION, read_json(folder / CHECKPOINT / VALIDATION) | generation)
    write_json(folder / METRICS, metrics | changes)


def _tokens(result: Json) -> tuple[str, int]:
    return result["data"]["sha256"], result["scores"]["tokens"]


def refresh_card(folder: Path, source: Files) -> None:
    """`folder` is a run's, or its stage, and holds metrics.json. A failure here is logged, and withholds nothing."""
    full, metrics = _records(folder)

    def write() -> None:
        write_card(folder / CHECKPOINT, public_manifest(full), public_metrics(metrics), read_licence(source))

    _write(folder, f"{CHECKPOINT}/{CARD}", is_unedited, write)


def write_reports(folder: Path, source: Files) -> None:
    """The card, and then the report."""
    refresh_card(folder, source)
    records = *_records(folder), read_json(folder / CHECKPOINT / VALIDATION)
    _write(folder, REPORT, lambda page: is_page(page, "run"), lambda: write_report(folder, *records))


def _records(folder: Path) -> tuple[Json, Json]:
    return manifest.manifest_of(folder / CHECKPOINT), read_json(folder / METRICS)


def _write(folder: Path, file: str, is_ours: Callable[[Path], bool], write: Callable[[], None]) -> None:
    if (folder / file).exists() and not is_ours(folder / file):
        log.warning("%s is not as quantize wrote it, so it is left alone. Delete it to get a new one.", folder / file)
        return
    try:
        write()
    except Exception as error:
        log.warning("%s was not written (%s: %s). `quantize eval` tries again.", file, type(error).__name__, error)
    else:
        adopt(folder, file)
