"""HTML pages: one file each, with no script and nothing to fetch."""

from functools import cache
from pathlib import Path

import jinja2

from quantize.report import evidence, facts
from quantize.report.terminal import figure, plain, size

REPORT = "report.html"
_MARK = '<meta name="generator" content="quantize {}">'


def write_page(folder: Path, kind: str, **context: object) -> None:
    """`kind` is `run`, `comparison` or `contest`."""
    facts.write_text(folder / REPORT, _templates().get_template(f"{kind}.html").render(kind=kind, **context))


def is_page(path: Path, kind: str) -> bool:
    """Whether `write_page` wrote this file, and so may replace it."""
    with path.open("rb") as file:
        return _MARK.format(kind).encode() in file.read(512)


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: plain(value) if type(value) is str else value,  # a macro's Markup stays as it is
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"size": size, "figure": figure, "duration": facts.duration}
    environment.globals["evidence"] = evidence
    return environment
