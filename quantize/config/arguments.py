"""Rewrites `key=value` arguments into ones that Hydra reads as the user meant them.

Hydra alone rejects a path as a group's value, cannot lex `out=données`, reads `revision=12e4567` as a number and wants
a `+` before any key that a YAML file did not spell out.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path

from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Override, Quote, QuotedString, RangeSweep
from hydra.errors import HydraException

from quantize.config import files
from quantize.config.descriptions import fingerprint
from quantize.config.expansion import check_argument
from quantize.config.files import literal
from quantize.config.locations import CONF, shipped
from quantize.config.text import require_unicode, user_path
from quantize.errors import QuantizeError, suggest
from quantize.jsonfile import Json, digest

GROUPS = ("recipe", "data", "eval", "export")
TRANSLATED_KEY = "recipe_to_translate"
WRITTEN_KEY = "recipe_as_written"
_MOST_RUNS = 10_000
_MOE_DEMO = "ibm-granite/granite-3.1-1b-a400m-instruct"
_TEXT_KEY = re.compile(
    r"(base_)?model|out|eval\.(data|prompts)|calib\.imatrix|recipe\.(description|demo_model)|(.*\.)?(revision|path)"
)


def normalise(arguments: Iterable[str], *, sweep: bool = False) -> list[str]:
    """Return the arguments as Hydra must get them. In a sweep commas separate values, and otherwise they are text."""
    normalised = [_normalise(argument, sweep) for argument in arguments]
    if sweep:
        _check_size(normalised)
    return normalised


@contextmanager
def own_choices() -> Iterator[None]:
    """Drop afterwards the files that `normalise` stores with Hydra, which copies its whole store for every config."""
    store = ConfigStore.instance().repo
    before = {group: dict(store.get(group, {})) for group in GROUPS}
    try:
        yield
    finally:
        for group, choices in before.items():
            store.pop(group, None)
            store |= {group: choices} if choices else {}


def quoted(text: str) -> str:
    return QuotedString(literal(text), Quote.single).with_quotes()


def takes_text(key: str) -> bool:
    """Tell whether the key's value is taken as it is written, whatever characters it holds."""
    return key in (*GROUPS, "eval.tasks") or bool(_TEXT_KEY.fullmatch(key))


def unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _normalise(argument: str, sweep: bool) -> str:
    require_unicode(argument)
    key, equals, value = argument.partition("=")
    bare = key.lstrip("+")
    check_argument(key if _TEXT_KEY.fullmatch(bare) else argument)
    if key.startswith("~") or bare.startswith(("hydra.", "hydra/")):
        return argument
    if not equals or not bare:
        raise QuantizeError(f"{argument!r} is not of the form key=value. See `quantize --help`.")
    values = value.split(",") if sweep else [value]
    if bare in GROUPS:
        return f"{bare}={','.join(_choice(bare, unquoted(item)) for item in values)}"
    is_text = _TEXT_KEY.fullmatch(bare) and value != "null"
    is_text = is_text or (bare == "eval.tasks" and value != "null" and not value.startswith("["))
    if is_text and not value:
        raise QuantizeError(f"{bare}= is empty. Give it a value, or leave it out.")
    if is_text or not _hydra_reads(value, sweep):
        value = ",".join(quoted(unquoted(item)) for item in values)
    return f"++{bare}={value}"


def _check_size(sweep: list[str]) -> None:
    runs = 1
    for key, _, value in (argument.partition("=") for argument in sweep):
        span = (override := _parsed(value)) and override.value()
        if isinstance(span, RangeSweep):
            runs *= len(list(islice(span.range(), _MOST_RUNS + 1)))
        elif isinstance(span, ChoiceSweep):
            runs *= len(span.list)
        if runs > _MOST_RUNS:
            raise QuantizeError(f"{key.lstrip('+')} takes the sweep past {_MOST_RUNS:,} runs. Give fewer values.")


def _parsed(value: str) -> Override | None:
    try:
        return OverridesParser.create().parse_overrides([f"key={value}"])[0]
    except HydraException:
        return None


def _hydra_reads(value: str, sweep: bool) -> bool:
    if (override := _parsed(value)) is None:
        return False
    return sweep or not override.is_sweep_override() or "," in value  # Hydra explains a sweep without -m well


def _choice(group: str, value: str) -> str:
    """Return the name under which Hydra finds `value` in `group`, having stored it there if it is a file."""
    if group == "recipe":
        name = Path(value).stem if Path(value).suffix.lower() in files.YAML_SUFFIXES else Path(value).name
        if value.startswith(files.LIKE):
            name = f"like_{Path(value.removeprefix(files.LIKE)).name}"
        recipe = _recipe(value)
        origin = {"recipe_name": literal(name), "recipe_files": [literal(file) for file in files.recipe_files(value)]}
        return _store(group, name, recipe | origin)
    known = shipped(CONF / group)
    if value in known:
        return value
    if group == "data" and value and (path := user_path(value)).exists():
        return _store(group, path.stem, {"data": files.read_data_config(value) or {"path": literal(str(path))}})
    paths = "the path of a file or folder that exists, or " if group == "data" else ""
    raise QuantizeError(f"{group}={value} is not known: give {paths}one of {', '.join(known)}.{suggest(value, known)}")


def _recipe(name: str) -> Json:
    if name == files.LIKE:
        raise QuantizeError("Name a published file, a folder or a hub id after it: recipe=like:FILE_OR_ID")
    if name.startswith(files.LIKE):
        return {"recipe": {}, TRANSLATED_KEY: literal(name)}
    if not files.is_modelopt_recipe(name):
        recipe = files.load_recipe(name, quick=True)  # the composed settings get the whole check
        return {"recipe": recipe.model_dump(mode="json"), WRITTEN_KEY: fingerprint(recipe)}
    # Its rules depend on the model, so they are filled in once the settings are composed.
    demo = {"demo_model": _MOE_DEMO} if "expert" in files.find_modelopt_recipe(name).stem else {}
    return {"recipe": demo, TRANSLATED_KEY: literal(name)}


def _store(group: str, name: str, node: Json) -> str:
    key = f"{re.sub(r'[^A-Za-z0-9_]', '_', name)}_{digest(node)[:6]}_"
    ConfigStore.instance().store(group=group, name=key, node=node, package="_global_")
    return key
