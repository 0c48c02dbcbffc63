"""The calibrators by name, and the chains that they can form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from calibrators.formats import Scheme
from calibrators.formats.elements import E4M3
from calibrators.formats.ggml.codebook import Codebook
from calibrators.formats.sinq import SinqInt
from calibrators.solvers.admm import Admm
from calibrators.solvers.calibrator import Calibrator
from calibrators.solvers.descent import Descent
from calibrators.solvers.gptq import Gptq
from calibrators.solvers.imatrix import Hessian, Imatrix
from calibrators.solvers.max import Max
from calibrators.solvers.mse import Mse
from calibrators.solvers.sinq import Sinq

CALIBRATORS: dict[str, type[Calibrator]] = {
    calibrator.name: calibrator for calibrator in (Max, Mse, Imatrix, Hessian, Gptq, Descent, Admm, Sinq)
}
AWQ, SMOOTH = "awq", "smooth"
# What may come before a calibrator in a chain. These work on a whole layer and its data, so the engine has their code.
METHODS = [AWQ, SMOOTH]
BEST = "best"  # stands for a chain, which depends on the scheme
_DAMPING_AFTER_SMOOTH = 0.3  # smoothing flattens the Hessian, so gptq overfits at its usual damping


def names() -> list[str]:
    return [*CALIBRATORS, *METHODS, BEST]


@dataclass(frozen=True)
class Chain:
    """A chain is any methods, such as `awq`, and then the calibrator that rounds: `mse` unless another is named."""

    methods: tuple[str, ...]
    last: Calibrator

    @property
    def label(self) -> str:
        is_implied = self.methods and isinstance(self.last, Mse)
        return "+".join(self.methods if is_implied else (*self.methods, self.last.name))

    @property
    def awq(self) -> bool:
        return AWQ in self.methods

    @property
    def needs_data(self) -> bool:
        return bool(self.methods) or self.last.needs_data

    @property
    def absorbed(self) -> tuple[str, ...]:
        """Name the methods that the last calibrator carries out itself."""
        return (AWQ,) if self.awq and self.last.absorbs_awq else ()

    @property
    def reads_moments(self) -> bool:
        return self.last.needs_data or bool(self.absorbed)

    @property
    def rescaler(self) -> str | None:
        """Name the method that rescales the input, if any. The inverse factors go into whatever produces the input."""
        return next((name for name in (AWQ, SMOOTH) if name in self.methods and name not in self.absorbed), None)

    @property
    def folds(self) -> bool:
        return self.rescaler is not None


def _strongest(scheme: Scheme) -> list[str]:
    if isinstance(scheme.weights, SinqInt):
        return [AWQ, Sinq.name]
    if not Admm().supports(scheme):
        return [Max.name]
    if isinstance(element := scheme.weights.element, Codebook) and element.bits > 1:
        return [Descent.name]  # a step of ADMM costs much more in a codebook, and all of them gain only 1 to 3%
    # FP8 activations have the same relative error at any size, so they gain nothing from smoothing.
    gains = scheme.inputs is not None and not isinstance(scheme.inputs.element, E4M3)
    return [SMOOTH, Admm.name] if gains else [Admm.name]


def without_data(scheme: Scheme) -> str:
    """Name the strongest calibrator that needs no data."""
    if isinstance(scheme.weights, SinqInt):
        return Sinq.name
    return Mse.name if Mse().supports(scheme) else Max.name


def get_chain(given: Any, scheme: Scheme, options: Mapping[str, Mapping[str, Any]] | None = None) -> Chain:
    """Parse a name or a list of names, with `options` by name. A chain that cannot be used raises ValueError."""
    listed: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    for name in listed:
        if not isinstance(name, str) or name not in names():
            raise ValueError(f"unknown calibrator {name!r}; choose from {', '.join(names())}")
    if BEST in listed:
        if len(listed) > 1:
            raise ValueError(f"{BEST} is a whole chain, so it goes alone; got {list(listed)}")
        listed = _strongest(scheme)
    *methods, name = [*listed, Mse.name] if not listed or listed[-1] in METHODS else listed
    if not listed or len(set(methods) & set(METHODS)) != len(methods):
        raise ValueError(
            f"give exactly one of the calibrators {', '.join(CALIBRATORS)}, after {' or '.join(METHODS)} or alone; "
            f"got {list(listed)}"
        )
    flatter = {"damping": _DAMPING_AFTER_SMOOTH} if SMOOTH in methods and name == Gptq.name else {}
    last = CALIBRATORS[name](**flatter | dict((options or {}).get(name, {})))
    if not last.supports(scheme):
        fitting = ", ".join(name for name, other in CALIBRATORS.items() if other().supports(scheme))
        why = f". The reason: {reason}" if (reason := last.refusal(scheme)) else ""
        raise ValueError(f"calibrator {last.name} does not support {scheme.label}; {fitting} do{why}")
    if SMOOTH in methods and AWQ in methods:
        raise ValueError("awq and smooth both rescale the input, so give only one of them")
    if SMOOTH in methods and scheme.inputs is None:
        raise ValueError(f"smooth is for rounded activations, which {scheme.label} does not have; awq is for weights")
    return Chain(tuple(methods), last)
