"""Translates a ModelOpt recipe. Only a command that names one waits for the imports which that needs."""

from quantize.config.settings import ScoringSettings
from quantize.jsonfile import Json


def translate(name: str, settings: ScoringSettings) -> Json:
    from quantize.inspection import modelopt_recipes

    return modelopt_recipes.translate(name, settings)
