"""A run's report and model card, made from the records in its folder."""

from collections.abc import Callable
from pathlib import Path

from quantize.jsonfile import read_json
from quantize.pipeline import manifest
from quantize.pipeline.folder import CHECKPOINT, METRICS, adopt
from quantize.progress import log
from quantize.report.card import CARD, is_unedited, write_card
from quantize.report.pages import REPORT, is_page
from quantize.report.run_page import write_report
from quantize.source.files import Files
from quantize.source.licence import read_licence


def write_reports(folder: Path, source: Files) -> None:
    """`folder` is a run's, or its stage, and holds metrics.json. A failure here is logged, and withholds nothing."""
    checkpoint = folder / CHECKPOINT
    records = read_json(checkpoint / manifest.FILE), read_json(folder / METRICS)
    _write(folder, f"{CHECKPOINT}/{CARD}", is_unedited, lambda: write_card(checkpoint, *records, read_licence(source)))
    validation = read_json(checkpoint / "validation.json")
    _write(folder, REPORT, lambda page: is_page(page, "run"), lambda: write_report(folder, *records, validation))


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
