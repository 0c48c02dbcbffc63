"""Renders Markdown templates, in such a way that users' text stays text."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from urllib.parse import quote

import jinja2

from quantize.report import evidence, facts, serving, verdict
from quantize.report.terminal import counted, one_line, size

# An underscore inside a word is no markup, and names are full of those.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#!@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


class Markup(str):
    """Text of this class is not escaped again."""


def render(template: str, **context: object) -> str:
    return _environment().get_template(f"{template}.md.jinja").render(context)


def table(rows: Iterable[Sequence[object]], header: Sequence[str]) -> Markup:
    lines = [header, ["---"] * len(header), *([_text(cell) for cell in row] for row in rows)]
    return Markup("\n".join(f"| {' | '.join(line)} |" for line in lines))


def link(title: str, target: str) -> Markup:
    return Markup(f"[{_text(title)}]({address(target)})")


def address(target: str) -> str:
    return quote(target, safe=":/?=&#%+", errors="replace")


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        undefined=jinja2.StrictUndefined,
        finalize=_text,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"size": size, "table": table, "fenced": _fenced, "verbatim": Markup}
    environment.globals |= {"evidence": evidence, "facts": facts, "serving": serving, "verdict": verdict}
    environment.globals |= {"link": link, "counted": counted}
    return environment


def _text(text: object) -> str:
    """Escape `text` as Markdown, for any place but the start of a line."""
    return text if isinstance(text, Markup) else _MARKUP.sub(r"\\\g<0>", one_line(text))


def _fenced(code: str, language: str) -> Markup:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return Markup(f"{fence}{language}\n{code}\n{fence}")
