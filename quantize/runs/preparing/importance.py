"""`calib.imatrix`: a run that takes an importance matrix in place of calibration text."""

from dataclasses import replace

from calibrators.registry import BEST, CALIBRATORS, METHODS
from calibrators.solvers.imatrix import Imatrix
from quantize.config.recipe import Recipe
from quantize.config.settings import Settings
from quantize.config.text import user_path
from quantize.errors import QuantizeError, matrix_count, some
from quantize.formats.gguf.imatrix.matching import match
from quantize.module_names import condense
from quantize.planning.plan import Plan

_READ_TEXT = {BEST, *METHODS, *(name for name, calibrator in CALIBRATORS.items() if calibrator.needs_data)}
_ONLY = "calib.imatrix gives only the size of each input"


def for_imatrix(settings: Settings) -> tuple[Settings, tuple[str, ...]]:
    """Return settings whose recipe reads no more than an importance matrix holds, and notes on what has changed."""
    recipe, calib = settings.recipe, settings.calib
    if not calib.imatrix:
        return settings, ()
    if recipe.has_budget or recipe.calibrates_kv:
        what = "A budget" if recipe.has_budget else "A calibrated KV cache"
        raise QuantizeError(f"{what} has to run the model, and {_ONLY}. Leave that out, or take another recipe.")
    chains = {rule.calibrator or recipe.calibrator for rule in recipe.rules.values() if rule.scheme != "none"}
    replaced = sorted("+".join(chain) for chain in chains if _READ_TEXT.intersection(chain) - {Imatrix.name})
    changes = [f"imatrix stands in for {' and '.join(replaced)}"] * bool(replaced)
    changes += ["nothing is tuned"] * bool(recipe.tune)
    notes = (f"Since {_ONLY}, {', and '.join(changes)}. Calibration text would give less error.",) if changes else ()
    calib = calib.model_copy(update={"imatrix": str(user_path(calib.imatrix).absolute())})
    return settings.model_copy(update={"recipe": _reading_energies(recipe), "calib": calib}), notes


def with_imatrix(plan: Plan, settings: Settings) -> Plan:
    """Return the plan with the file's entries matched to its matrices, or raise if they do not serve it."""
    if not settings.calib.imatrix:
        return plan
    if static := [name for name, choice in plan.choices.items() if choice.calibrates_input]:
        raise QuantizeError(
            f"{some(condense(static), 3)} need calibrated input scales, and {_ONLY}. Leave that out, or take a recipe "
            "that rounds only weights."
        )
    importance = match(user_path(settings.calib.imatrix), plan.source)
    if not (readers := [name for name, choice in plan.choices.items() if choice.needs_data]):
        if all(choice.scheme.bits >= 8 for choice in plan.choices.values()):  # such as the largest size of a sweep
            return plan.noting("calib.imatrix is not used: with eight bits or more it would gain nothing.")
        raise QuantizeError("No calibrator of this recipe reads calib.imatrix. Add recipe.calibrator=imatrix.")
    groups = ((name, plan.groups[plan.source.matrices[name].group]) for name in readers)
    if missing := [name for name, group in groups if not any(map(importance.has, group))]:
        plan = plan.noting(
            f"The importance matrix has no entry for {matrix_count(len(missing))}: {some(condense(missing), 8)}"
        )
    return replace(plan, importance=importance)


def _reading_energies(recipe: Recipe) -> Recipe:
    def changes(chain: tuple[str, ...] | None) -> dict[str, object]:
        return {"calibrator": (Imatrix.name,)} if _READ_TEXT.intersection(chain or ()) else {}

    rules = {name: rule.model_copy(update=changes(rule.calibrator)) for name, rule in recipe.rules.items()}
    return recipe.model_copy(update={"rules": rules, "tune": None} | changes(recipe.calibrator))
