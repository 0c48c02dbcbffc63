"""The methods, and which of them a plan needs."""

from collections.abc import Callable

from calibrators.registry import AWQ, BEST, CALIBRATORS, METHODS, SMOOTH
from quantize.engine.methods.method import Method
from quantize.engine.methods.rescale import Rescale
from quantize.engine.methods.rounding import Rounding
from quantize.engine.methods.scales import RequireInputs
from quantize.engine.methods.sequential import SequentialRounding
from quantize.engine.replay.layer import Calibration, Layer

# By the name that a recipe's chain gives it.
_NAMED: dict[str, Callable[[Calibration], Method[Layer]]] = {AWQ: Rescale, SMOOTH: Rescale}


def register_method(name: str, method: Callable[[Calibration], Method[Layer]]) -> None:
    """A recipe can then put `name` before a calibrator. A run with any such rule makes one `method(run)`."""
    if name in (*CALIBRATORS, BEST) or _NAMED.setdefault(name, method) is not method:
        raise ValueError(f"there is already another calibrator or method called {name}")
    if name not in METHODS:
        METHODS.append(name)


def methods_of(run: Calibration) -> list[Method[Layer]]:
    chains = dict.fromkeys(choice.chain for choice in run.plan.choices.values())
    named = dict.fromkeys(_NAMED[name] for chain in chains for name in chain.methods if name not in chain.absorbed)
    rounding = SequentialRounding if any(chain.last.follows_source for chain in chains) else Rounding
    return [*(method(run) for method in named), rounding(run), RequireInputs()]
