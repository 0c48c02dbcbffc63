"""Makes the recipes whose rules depend on the model. Only a command that names one waits for the imports."""

from quantize.config.compose import Translation
from quantize.config.files import LIKE
from quantize.config.settings import ScoringSettings


def translate(name: str, settings: ScoringSettings) -> Translation:
    if name.startswith(LIKE):
        from quantize.inspection.like import recipe

        return recipe.translate(name.removeprefix(LIKE), settings)
    from quantize.inspection import modelopt_recipes

    return Translation(modelopt_recipes.translate(name, settings))
