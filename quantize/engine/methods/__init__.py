"""The methods that act on layers, and the choice of those that a plan needs."""

from calibrators.registry import AWQ, SMOOTH
from quantize.engine.layers.context import Calibration, Target
from quantize.engine.methods.importance import GivenRounding, KeepEnergies
from quantize.engine.methods.method import Method
from quantize.engine.methods.rescale import Rescale
from quantize.engine.methods.rounding import Rounding
from quantize.engine.methods.scales import RequireInputs
from quantize.engine.methods.sequential import SequentialRounding

# The class for each name in `calibrators.registry.METHODS`.
METHOD_CLASSES: dict[str, type[Method]] = {AWQ: Rescale, SMOOTH: Rescale}


def methods_of(run: Calibration, target: Target) -> list[Method]:
    chains = dict.fromkeys(choice.chain for choice in target.plan.choices.values())
    names = (name for chain in chains for name in chain.methods if name not in chain.absorbed)
    rounding = SequentialRounding if any(chain.last.follows_source for chain in chains) else Rounding
    rounding = GivenRounding if target.plan.importance else rounding
    classes = [*dict.fromkeys(METHOD_CLASSES[name] for name in names), rounding, RequireInputs]
    classes += [KeepEnergies] if target.is_fed and target.plan.keeps_importance else []
    return [method(run, target) for method in classes]
