"""Keeps a verified run's scores, and the report and model card that show them, up to date."""

from collections.abc import Callable
from pathlib import Path

from quantize.jsonfile import Json, read_json, write_json
from quantize.progress import log
from quantize.records.files import CHECKPOINT, VALIDATION, read_metrics, read_records, write_metrics
from quantize.records.metrics import Scoring
from quantize.records.public import public_manifest, public_metrics
from quantize.report.card import CARD, is_unedited, write_card
from quantize.report.facts import kl_verdict, scoring_text
from quantize.report.pages import REPORT, is_page
from quantize.report.run_page import write_report
from quantize.runs.workspace.ownership import adopt
from quantize.source.files import Files
from quantize.source.licence import read_licence

SCORING_FAILED = "Scoring failed"


def save_scores(run: Path, scoring: Scoring, generation: Json) -> None:
    """Record a scoring in a run's folder, or in its stage. `generation` is what validation.json gains."""
    metrics = read_metrics(run).with_scoring(scoring)
    # The next visit draws a report that is missing, but not one that is out of date.
    if (run / REPORT).exists() and is_page(run / REPORT, "run"):
        (run / REPORT).unlink()
    if generation:
        write_json(run / CHECKPOINT / VALIDATION, read_json(run / CHECKPOINT / VALIDATION) | generation)
    warnings = [warning for warning in metrics.warnings if not warning.startswith(SCORING_FAILED)]
    write_metrics(run, metrics.replace(warnings=warnings))
    log.info("Scored on %s. %s", scoring_text(scoring), kl_verdict(scoring))


def refresh_card(run: Path, source: Files) -> None:
    manifest, metrics = read_records(run)

    def write() -> None:
        write_card(run / CHECKPOINT, public_manifest(manifest), public_metrics(metrics), read_licence(source))

    _write(run, f"{CHECKPOINT}/{CARD}", is_unedited, write)


def write_reports(run: Path, source: Files) -> None:
    refresh_card(run, source)
    records = *read_records(run), read_json(run / CHECKPOINT / VALIDATION)
    _write(run, REPORT, lambda page: is_page(page, "run"), lambda: write_report(run, *records))


def _write(run: Path, file: str, is_ours: Callable[[Path], bool], write: Callable[[], None]) -> None:
    """Write a file unless the user has edited it. A failure is logged, and withholds nothing."""
    if (run / file).exists() and not is_ours(run / file):
        log.warning("%s is not as quantize wrote it, so it is left alone. Delete it to get a new one.", run / file)
        return
    try:
        write()
    except Exception as error:
        log.warning("%s was not written (%s: %s). `quantize eval` tries again.", file, type(error).__name__, error)
    else:
        adopt(run, file)
