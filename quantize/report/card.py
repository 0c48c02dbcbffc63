"""checkpoint/README.md: a model card that is fit to upload."""

import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from quantize.jsonfile import Json
from quantize.records.manifest import Manifest
from quantize.records.metrics import Metrics
from quantize.report import facts, markdown
from quantize.report.pages import write_text
from quantize.source.licence import Licence

CARD = "README.md"
_SEAL = "\n<!-- Written by quantize. `quantize eval` refreshes this card until it is edited. {} -->\n"
_IDENTIFIER = re.compile(r"[\w.+-]+")


def write_card(checkpoint: Path, manifest: Manifest, metrics: Metrics, licence: Licence) -> None:
    context = {"manifest": manifest, "metrics": metrics, "licence": licence, "links": licence_links(licence)}
    text = _sealed(markdown.render("card", **context, front_matter=front_matter(manifest, licence, [manifest.export])))
    if not (card := checkpoint / CARD).exists() or card.read_bytes() != text.encode():
        write_text(card, text)


def is_unedited(card: Path) -> bool:
    text = card.read_text("utf-8", "replace")
    return text == _sealed(text[: -len(_sealed(""))])


def _sealed(body: str) -> str:
    return body + _SEAL.format(hashlib.sha256(body.encode()).hexdigest()[:16])


def licence_links(licence: Licence) -> list[markdown.Markup]:
    links = [markdown.link(file, quote(file, errors="replace")) for file in licence.files]
    if licence.link and licence.link not in licence.files:
        links.append(markdown.link(licence.link, licence.link))
    return links


def front_matter(manifest: Manifest, licence: Licence, tags: Sequence[str]) -> markdown.Markup:
    from huggingface_hub import ModelCardData

    ids = list(filter(_IDENTIFIER.fullmatch, licence.ids))
    keys: Json = {
        "license": ids[0] if len(ids) == 1 else ids or None,
        "license_name": licence.name if _IDENTIFIER.fullmatch(licence.name or "") else None,
        "license_link": licence.link and markdown.address(licence.link),
        "tags": ["quantized", *tags],
    }
    if repository := facts.hub_repository(manifest):
        keys |= {"base_model": repository, "base_model_relation": "quantized"}
    return markdown.Markup(ModelCardData(**keys).to_yaml())
