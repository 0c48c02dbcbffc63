"""How a run shows itself in Python: in a line, and in a notebook's cell."""

import html
import io
from contextlib import redirect_stdout
from pathlib import Path

from rich.text import Text

from quantize.records.files import Records
from quantize.report.summary import print_run
from quantize.report.terminal import figure, one_line, size


def in_a_line(checkpoint: Path, records: Records) -> str:
    manifest, metrics = records
    score = f"KL {figure(metrics.eval.scores.kl, '.4f')}" if metrics.eval else "not scored"
    if metrics.eval and (agreement := metrics.eval.agreement):
        score = f"{figure(agreement.pair_agreement, '.1%')} of pairs in the source's order"
    facts = f"{manifest.recipe_name}, {manifest.export}, {size(metrics.output_bytes)}, {score}"
    return one_line(f"<Run {facts}: {checkpoint}>")


def in_a_cell(checkpoint: Path, records: Records) -> dict[str, str]:
    """Return the summary that the command line prints, by MIME type."""
    with redirect_stdout(io.StringIO()) as printed:
        print_run(checkpoint, *records)
    text = Text.from_ansi(printed.getvalue()).plain.strip("\n")  # a kernel sets FORCE_COLOR
    return {"text/plain": text, "text/html": f'<pre style="white-space: pre-wrap">{html.escape(text)}</pre>'}
