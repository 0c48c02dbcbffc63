"""Composes settings with Hydra, and returns them typed. No DictConfig leaves this module."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from quantize import heap
from quantize.config.arguments import TRANSLATED_KEY, WRITTEN_KEY, normalise, own_choices
from quantize.config.base import validate
from quantize.config.descriptions import fingerprint, redescribed
from quantize.config.expansion import check_interpolations
from quantize.config.files import is_modelopt_recipe, load_recipe
from quantize.config.locations import CONF, RECIPES, shipped
from quantize.config.recipe import Recipe
from quantize.config.settings import ADVICE_KEYS, AdviceSettings, ScoringSettings, Settings
from quantize.errors import QuantizeError, brief, suggest
from quantize.jsonfile import Json


class Translation(NamedTuple):
    """What a ModelOpt recipe or `like:` comes to for one model."""

    recipe: Json
    notes: tuple[str, ...] = ()  # for the plan's warnings
    files: tuple[str, ...] = ()  # the user's, that it was made from


Translate = Callable[[str, ScoringSettings], Translation]  # from the recipe's name and the model


def run_settings(arguments: Iterable[str], translate: Translate | None = None) -> Settings:
    return typed(_compose("config", arguments), translate)


def scoring_settings(arguments: Iterable[str]) -> ScoringSettings:
    return validate(ScoringSettings, _plain(_compose("scoring", arguments)), "Settings")


def advice_settings(arguments: Sequence[str]) -> AdviceSettings:
    for key in (argument.partition("=")[0].lstrip("+") for argument in arguments):
        if key not in ADVICE_KEYS:
            known = ", ".join(ADVICE_KEYS)
            raise QuantizeError(f"`quantize advise` takes {known}, and not {brief(key)}.{suggest(key, ADVICE_KEYS)}")
    content = _plain(_compose("config", arguments)) | {"recipe": {"rules": {"none": {"scheme": "none"}}}}
    return validate(AdviceSettings, content, "Settings", quick=True)


def settings_over(base: Json, arguments: Sequence[str], origin: str) -> Settings:
    """Return `base` with the keys that `arguments` set. Hydra never sees `base`, so nothing in it is resolved."""
    keys = [argument.partition("=")[0].lstrip("+") for argument in arguments]
    if odd := next((key for key in keys if key == "recipe" or key.startswith(("~", "hydra.", "hydra/"))), None):
        raise QuantizeError(f"{odd} cannot be set here: the recipe comes from {origin}. recipe.KEY= changes its keys.")
    given = _plain(_compose("config", arguments))
    content = copy.deepcopy(given | base)
    for key in sorted(keys, key=len):
        *parents, leaf = key.split(".")
        source, target = given, content
        for parent in parents:
            if not isinstance(source.get(parent), dict):
                raise QuantizeError(f"{key} is not a key: {parent} has no keys of its own.")
            target[parent] = target[parent] if isinstance(target.get(parent), dict) else {}
            source, target = source[parent], target[parent]
        target[leaf] = source[leaf]
    settings = _validated(content, f"Settings from {origin}")
    try:
        before = _validated(copy.deepcopy(given | base), origin)
    except QuantizeError:  # the arguments mend it, so there was no recipe to describe
        return settings
    return redescribed(settings, fingerprint(before.recipe.model_copy(update={"export": before.export_name})))


def typed(config: DictConfig, translate: Translate | None = None) -> Settings:
    """Validate a composed config. `translate` gives the rules of a recipe that depends on the model."""
    content = _plain(config)
    if "recipe_name" not in content:
        raise QuantizeError(f"Name a recipe: recipe=PATH.yaml, or one of {', '.join(shipped(RECIPES))}.")
    written = content.pop(WRITTEN_KEY, None)
    translation = Translation({})
    if name := content.pop(TRANSLATED_KEY, None):
        if translate is None or content.get("custom"):
            raise QuantizeError(f"The rules of {name} depend on the model, so it needs a checkpoint as model=.")
        demo = content["recipe"].get("demo_model") or Recipe.model_fields["demo_model"].default
        model = {key: content[key] for key in ("revision", "base_model", "trust_remote_code")}
        model["model"] = content["model"] or demo
        translation = translate(name, validate(ScoringSettings, model, "Settings"))
        written = fingerprint(validate(Recipe, translation.recipe, name))
        content["recipe"] = _merged(translation.recipe, content["recipe"])
    settings = _validated(content, "Settings")
    if translation.notes or translation.files:
        files = (*settings.recipe_files, *translation.files)
        settings = settings.model_copy(update={"recipe_notes": translation.notes, "recipe_files": files})
    return redescribed(settings, written) if isinstance(written, dict) else settings


def _merged(base: Any, over: Any) -> Any:
    if not isinstance(base, dict) or not isinstance(over, dict):
        return over
    return base | {key: _merged(base.get(key), value) for key, value in over.items()}


@heap.uncollected()
def _validated(content: Json, origin: str) -> Settings:
    rules = content["recipe"].get("rules")
    if isinstance(rules, dict):  # recipe.rules.NAME=null deletes a rule, as it does in a file
        content["recipe"]["rules"] = {name: rule for name, rule in rules.items() if rule is not None}
    files = validate(Settings, content, origin, quick=True).recipe_files
    try:
        return validate(Settings, content, origin)
    except QuantizeError:
        if files and not is_modelopt_recipe(files[0]):
            load_recipe(files[0])  # if the unknown name is in the file, this raises the error that says so
        raise


@contextmanager
def hydra_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise QuantizeError(str(error).strip()) from error


def _plain(config: DictConfig) -> Any:
    with hydra_errors():
        check_interpolations(OmegaConf.to_container(config))
        return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)


def _compose(name: str, arguments: Iterable[str]) -> DictConfig:
    # The caller may be a Hydra application itself, and Hydra allows one instance at a time.
    callers = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with own_choices(), hydra_errors(), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
            return hydra.compose(name, normalise(arguments))
    finally:
        GlobalHydra.instance().hydra = callers
