"""Hydra's composition, ending in typed settings. No DictConfig leaves this module."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from quantize.config.arguments import normalise
from quantize.config.base import validate
from quantize.config.locations import CONF, RECIPES, shipped
from quantize.config.settings import ScoringSettings, Settings
from quantize.errors import QuantizeError


def run_settings(arguments: Iterable[str]) -> Settings:
    return typed(_compose("config", arguments))


def scoring_settings(arguments: Iterable[str]) -> ScoringSettings:
    return validate(ScoringSettings, _plain(_compose("scoring", arguments)), "Settings")


def typed(config: DictConfig) -> Settings:
    content = _plain(config)
    if "recipe_name" not in content:
        raise QuantizeError(f"Name a recipe: recipe=PATH.yaml, or one of {', '.join(shipped(RECIPES))}.")
    rules = content["recipe"].get("rules")
    if isinstance(rules, dict):  # recipe.rules.NAME=null deletes a rule, as it does in a file
        content["recipe"]["rules"] = {name: rule for name, rule in rules.items() if rule is not None}
    return validate(Settings, content, "Settings")


@contextmanager
def hydra_errors() -> Iterator[None]:
    try:
        yield
    except (HydraException, OmegaConfBaseException) as error:
        raise QuantizeError(str(error).strip()) from error


def _plain(config: DictConfig) -> Any:
    with hydra_errors():
        return OmegaConf.to_container(config, resolve=True, throw_on_missing=True)


def _compose(name: str, arguments: Iterable[str]) -> DictConfig:
    # The caller may be a Hydra application itself, and Hydra allows one instance at a time.
    theirs = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra_errors(), hydra.initialize_config_dir(str(CONF), version_base="1.3"):
            return hydra.compose(name, normalise(arguments))
    finally:
        GlobalHydra.instance().hydra = theirs
