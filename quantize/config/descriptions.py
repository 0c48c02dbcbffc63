"""Keeps a recipe's description from being passed on to a changed recipe, of which it may not be true."""

from quantize.config.recipe import Recipe
from quantize.config.settings import Settings
from quantize.jsonfile import digest

# A description says what is stored and how, on which these have no bearing.
INCIDENTAL = frozenset({"description", "demo_model", "serve"})


def fingerprint(recipe: Recipe) -> dict[str, str]:
    """Return a short hash of each key's value."""
    return {key: digest(value)[:8] for key, value in recipe.model_dump(mode="json").items()}


def redescribed(settings: Settings, written: dict[str, str]) -> Settings:
    """Replace the description if the recipe no longer has the fingerprint `written`, unless the user set it too."""
    now = fingerprint(settings.recipe.model_copy(update={"export": settings.export_name}))
    changed = [key for key in now if now[key] != written.get(key)]
    deciding = [key for key in changed if key not in INCIDENTAL]
    if not deciding or "description" in changed or not settings.recipe.description:
        return settings
    description = f"{settings.recipe_name}, with {', '.join(deciding)} changed"
    return settings.model_copy(update={"recipe": settings.recipe.model_copy(update={"description": description})})
