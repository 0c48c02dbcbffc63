"""The calibrators by name, and the chains that they can form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from calibrators.calibrator import Calibrator
from calibrators.gptq import Gptq
from calibrators.hessian import Hessian
from calibrators.max import Max
from calibrators.mse import Mse
from calibrators.schemes import Scheme
from calibrators.sinq import Sinq

CALIBRATORS: dict[str, type[Calibrator]] = {
    calibrator.name: calibrator for calibrator in (Max, Mse, Hessian, Gptq, Sinq)
}
AWQ = "awq"
NAMES = (*CALIBRATORS, AWQ)


@dataclass(frozen=True)
class Chain:
    """Optionally `awq`, which rescales the input channels, and then one calibrator: `mse` unless it is named."""

    awq: bool
    last: Calibrator

    @property
    def label(self) -> str:
        if not self.awq:
            return self.last.name
        return AWQ if isinstance(self.last, Mse) else f"{AWQ}+{self.last.name}"

    @property
    def needs_data(self) -> bool:
        return self.awq or self.last.needs_data

    @property
    def reads_moments(self) -> bool:
        return self.last.needs_data or (self.awq and self.last.absorbs_awq)

    @property
    def folds(self) -> bool:
        """The inverse of the rescaling has to go into whatever produces the input."""
        return self.awq and not self.last.absorbs_awq


def get_chain(names: Any, scheme: Scheme, options: Mapping[str, Mapping[str, Any]] | None = None) -> Chain:
    """`names` is a name or a list of them, and `options` are by name. A chain that cannot work raises ValueError."""
    listed: Sequence[Any] = names if isinstance(names, list | tuple) else [names]
    for name in listed:
        if not isinstance(name, str) or name not in NAMES:
            raise ValueError(f"unknown calibrator {name!r}; choose from {', '.join(NAMES)}")
    awq = list(listed[:1]) == [AWQ]
    rest = list(listed[1:]) or [Mse.name] if awq else list(listed)
    if len(rest) != 1 or rest[0] == AWQ:
        raise ValueError(
            f"give exactly one of the calibrators {', '.join(CALIBRATORS)}, after awq or alone; got {list(listed)}"
        )
    last = CALIBRATORS[rest[0]](**(options or {}).get(rest[0], {}))
    if not last.supports(scheme):
        fitting = ", ".join(name for name, other in CALIBRATORS.items() if other().supports(scheme))
        raise ValueError(f"calibrator {last.name} does not support {scheme.label}; {fitting} do")
    return Chain(awq, last)
