"""Calibrate and quantize large language models, and check what was written."""

from typing import TYPE_CHECKING, Any

from quantize import heap
from quantize.errors import CheckError, QuantizeError

if TYPE_CHECKING:
    from quantize.api import Plan, Run, Validation, advise, compare, load, plan, run, verify

__all__ = [
    "CheckError",
    "Plan",
    "QuantizeError",
    "Run",
    "Validation",
    "advise",
    "compare",
    "load",
    "plan",
    "run",
    "verify",
]


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, which `quantize --help` need not wait for.
    if name not in __all__:
        raise AttributeError(f"module 'quantize' has no attribute {name!r}")
    with heap.uncollected():
        from quantize import api

    return getattr(api, name)
