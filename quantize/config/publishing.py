"""The words of `quantize publish`."""

import re
from dataclasses import dataclass
from pathlib import Path

from quantize.config.arguments import unquoted
from quantize.config.text import user_path
from quantize.errors import QuantizeError, brief, suggest

_NAME = r"(?!.*(--|\.\.))[A-Za-z0-9]([\w.-]{0,80}[A-Za-z0-9])?"  # as the hub takes them
# By key: the form of its value, and that form in words.
_FORMS = {
    "out": (r"(?s).+", "a folder"),
    "repo": (rf"{_NAME}/{_NAME}", "a hub id, as in me/Model-GGUF"),
    "name": (_NAME, "letters, digits, dots, dashes and underscores, as in Model-8B"),
    "link": (r"(?i)auto|true|false", "auto, true or false"),
    "overwrite": (r"(?i)true|false", "true or false"),
}
_KEY = re.compile(r"[a-z_][\w.]*=")


@dataclass(frozen=True)
class PublishSettings:
    runs: tuple[Path, ...]  # their folders, or their sweeps'
    out: Path
    repo: str | None = None
    name: str | None = None  # of the model, in the files' names
    link: bool | None = None  # None: where a link cannot harm the run
    overwrite: bool = False


def publish_settings(words: list[str]) -> PublishSettings:
    keys = [word for word in words if _KEY.match(word) and not Path(word).is_dir()]
    given = {key: unquoted(value) for key, _, value in (word.partition("=") for word in keys)}
    for key, value in given.items():
        if key not in _FORMS:
            raise QuantizeError(
                f"`quantize publish` has no key {key}. It takes {', '.join(_FORMS)}.{suggest(key, _FORMS)}"
            )
        if not re.fullmatch(_FORMS[key][0], value, re.ASCII):
            raise QuantizeError(f"{key} takes {_FORMS[key][1]}, not {brief(value)!r}.")
    if not (runs := tuple(user_path(word) for word in words if word not in keys)) or "out" not in given:
        raise QuantizeError("Name the runs or their sweep, and a new folder: quantize publish RUN_OR_SWEEP... out=DIR")
    link, overwrite = ({"true": True, "false": False}.get(given.get(key, "").lower()) for key in ("link", "overwrite"))
    return PublishSettings(runs, user_path(given["out"]), given.get("repo"), given.get("name"), link, bool(overwrite))
