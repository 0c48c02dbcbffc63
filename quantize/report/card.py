"""checkpoint/README.md: a model card that is fit to upload."""

import hashlib
import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from urllib.parse import quote

import jinja2

from quantize.jsonfile import Json
from quantize.records.manifest import Manifest
from quantize.records.metrics import Metrics
from quantize.report import evidence, facts, serving, verdict
from quantize.report.pages import write_text
from quantize.report.terminal import one_line, size
from quantize.source.licence import Licence

CARD = "README.md"
_SEAL = "\n<!-- Written by quantize. `quantize eval` refreshes this card until it is edited. {} -->\n"
_IDENTIFIER = re.compile(r"[\w.+-]+")
# An underscore inside a word is no markup, and names are full of those.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#!@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def write_card(checkpoint: Path, manifest: Manifest, metrics: Metrics, licence: Licence) -> None:
    links = [(file, quote(file, errors="replace")) for file in licence.files]
    if licence.link and licence.link not in licence.files:
        links.append((licence.link, _address(licence.link)))
    context = {"manifest": manifest, "metrics": metrics, "licence": licence, "links": links}
    text = _sealed(_template().render(context, front_matter=_front_matter(manifest, licence)))
    if not (card := checkpoint / CARD).exists() or card.read_bytes() != text.encode():
        write_text(card, text)


def is_unedited(card: Path) -> bool:
    text = card.read_text("utf-8", "replace")
    return text == _sealed(text[: -len(_sealed(""))])


def _sealed(body: str) -> str:
    return body + _SEAL.format(hashlib.sha256(body.encode()).hexdigest()[:16])


def _front_matter(manifest: Manifest, licence: Licence) -> str:
    from huggingface_hub import ModelCardData

    ids = list(filter(_IDENTIFIER.fullmatch, licence.ids))
    keys: Json = {
        "license": ids[0] if len(ids) == 1 else ids or None,
        "license_name": licence.name if _IDENTIFIER.fullmatch(licence.name or "") else None,
        "license_link": licence.link and _address(licence.link),
        "tags": ["quantized", manifest.export],
    }
    if manifest.source.revision:
        repository = "/".join(manifest.source.model.split("/")[:2])  # the source may be one file in it
        keys |= {"base_model": repository, "base_model_relation": "quantized"}
    return ModelCardData(**keys).to_yaml()


class _Markdown(str):
    """Text of this class is not escaped again."""


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: value if isinstance(value, _Markdown) else _text(value),
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters |= {"size": size, "table": _table, "fenced": _fenced, "verbatim": _Markdown}
    environment.globals |= {"evidence": evidence, "facts": facts, "serving": serving, "verdict": verdict}
    return environment.get_template("card.md.jinja")


def _address(link: str) -> str:
    return quote(link, safe=":/?=&#%+", errors="replace")


def _text(text: object) -> str:
    """Escape `text` as Markdown, for any place but the start of a line."""
    return _MARKUP.sub(r"\\\g<0>", one_line(text))


def _table(rows: Iterable[Sequence[object]], header: Sequence[str]) -> _Markdown:
    lines = [header, ["---"] * len(header), *([_text(cell) for cell in row] for row in rows)]
    return _Markdown("\n".join(f"| {' | '.join(line)} |" for line in lines))


def _fenced(code: str, language: str) -> _Markdown:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return _Markdown(f"{fence}{language}\n{code}\n{fence}")
