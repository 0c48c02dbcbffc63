"""What a source says of its licence: in its model card's front matter, and in licence files."""

import re
from dataclasses import dataclass

import yaml

from quantize.config.expansion import check_yaml
from quantize.config.text import read_text
from quantize.errors import QuantizeError
from quantize.progress import log
from quantize.source.files import Files
from quantize.source.side_files import is_licence_file

_WEB_ADDRESS = re.compile(r"https?://[^\s<>]+")


@dataclass(frozen=True)
class Licence:
    ids: tuple[str, ...] = ()  # the hub's identifiers, such as apache-2.0 or other
    name: str | None = None  # of a licence for which the hub has no identifier
    link: str | None = None  # a web address, or one of `files`
    files: tuple[str, ...] = ()  # a run copies them into the checkpoint


def read_licence(files: Files) -> Licence:
    copied = tuple(file for file in files.sizes if is_licence_file(file, files.path))
    # An adapter's card and its base's both apply. A card that was made from a model's own file is in no origin.
    holders = [origin for origin in files.origins if origin is not files]
    cards = [_front_matter(holder) for holder in (*holders, files)]
    stated = {key: value for card in reversed(cards) for key, value in card.items() if value}
    link = next(iter(_texts(stated.get("license_link"))), "")
    return Licence(
        ids=tuple(dict.fromkeys(text for card in cards for text in _texts(card.get("license")))),
        name=next(iter(_texts(stated.get("license_name"))), None),
        link=link if link in copied or _WEB_ADDRESS.fullmatch(link) else None,
        files=copied,
    )


def _front_matter(files: Files) -> dict[str, object]:
    from huggingface_hub.repocard import RepoCard

    card = next((file for file in files.sizes if file.lower() == "readme.md"), None)
    try:
        if not (text := read_text(files.path(card)).lstrip() if card else "").startswith("---"):
            return {}
        check_yaml(text.partition("\n---")[0], card)
        return RepoCard(text).data.to_dict()
    except (QuantizeError, yaml.YAMLError, ValueError, TypeError) as error:  # the last two: it is no mapping of names
        log.warning(
            "The licence in %s of %s could not be read, so the model card lacks it: %s", card, files.name, error
        )
        return {}


def _texts(value: object) -> tuple[str, ...]:
    values = value if isinstance(value, list) else [value]
    return tuple(text.strip() for text in values if isinstance(text, str) and text.strip())
