"""`recipe.tune=auto`: tunes a fit of so few bits that it clearly gains, unless something stands in the way."""

from dataclasses import replace

from quantize.config.recipe import TuneOptions
from quantize.config.settings import Settings
from quantize.planning import tuning
from quantize.planning.low_bits import layer_bits
from quantize.planning.plan import Plan
from quantize.runs.preparing.tuning_text import tokens_allowed

_LOW_BITS = 3.0
_FEWEST_TOKENS = 2**14  # the fewest that have been seen to gain
# A step uses every weight, at two bytes each. Larger models do not stay in memory, and are decoded anew twice a step.
_MOST_PARAMETERS = {"cpu": 4e9, "cuda": 36e9}


def with_tuning(settings: Settings, options: TuneOptions | None) -> Settings:
    return settings.model_copy(update={"recipe": settings.recipe.model_copy(update={"tune": options})})


def would_gain(plan: Plan) -> bool:
    """Tell whether the plan fits a dense model to text, in few bits. A budget is taken to be spent.

    A model with experts gains on text like that which it is tuned on, and may lose as much on other text.
    """
    if plan.source.expert_blocks or not plan.feeds_errors_forward:
        return False
    recipe, matrices = plan.recipe, plan.source.matrices
    budget = recipe.bits or (recipe.size and 8 * recipe.size / plan.parameters)
    return (budget or layer_bits((matrices[name], choice.scheme) for name, choice in plan.choices.items())) < _LOW_BITS


def obstacle(plan: Plan, settings: Settings) -> str | None:
    """Say why a plan is not tuned after all. The `settings` are resolved, and have tuning on."""
    if any(tuning.problems(replace(plan, recipe=settings.recipe))):
        return "Nothing is tuned, since that needs a model that predicts the next token, with scales to train."
    if plan.parameters > (most := _MOST_PARAMETERS[settings.device.partition(":")[0]]):
        return (
            f"Nothing is tuned, since on this device that is slow for a model of over {most / 1e9:g} billion "
            "parameters. recipe.tune=true would lower the KL."
        )
    if not settings.data.auto and tokens_allowed(settings, plan.source.files) < _FEWEST_TOKENS:
        return "Nothing is tuned, since the data is too short. More text would lower the KL."
    return None
