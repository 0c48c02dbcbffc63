"""Writes HTML pages: one file each, with no script and nothing to fetch."""

from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path

import jinja2

from quantize.errors import QuantizeError
from quantize.report import evidence, facts, long_answers, losses, serving, verdict
from quantize.report.terminal import figure, plain, size

REPORT = "report.html"
_MARK = '<meta name="generator" content="quantize {}">'


def write_page(folder: Path, kind: str, **context: object) -> None:
    """Render the template of that `kind` into the folder's report.html."""
    write_text(folder / REPORT, _templates().get_template(f"{kind}.html").render(kind=kind, **context))


def is_page(path: Path, kind: str) -> bool:
    """Return whether `write_page` wrote this file, and so may replace it."""
    with path.open("rb") as file:
        return _MARK.format(kind).encode() in file.read(512)


def write_text(path: Path, text: str) -> None:
    """Write a file whole or not at all."""
    partial = path.with_name(path.name + ".partial")
    partial.write_text(text, encoding="utf-8", newline="")
    partial.replace(path)


def require_replaceable(folder: Path, files: Mapping[str, Callable[[Path], object]]) -> None:
    """Raise if a comparison would replace a file of the user's. `files` gives each name a test that ours passes."""
    if folder.exists() and not folder.is_dir():
        raise QuantizeError(f"out={folder} is a file. Give a folder.")
    for name, is_ours in files.items():
        if (path := folder / name).is_symlink() or (path.exists() and not (path.is_file() and is_ours(path))):
            raise QuantizeError(f"The comparison would replace {path}, which it did not write. Choose another out.")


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
    environment.globals |= {
        "evidence": evidence,
        "facts": facts,
        "long_answers": long_answers,
        "losses": losses,
        "serving": serving,
        "verdict": verdict,
    }
    return environment
