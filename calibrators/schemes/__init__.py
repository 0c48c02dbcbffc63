"""The number formats, by name. Importing them compiles nothing."""

from dataclasses import fields
from typing import Any

from calibrators.schemes.base import Scheme
from calibrators.schemes.fp8 import Fp8, Fp8Block
from calibrators.schemes.integer import Int
from calibrators.schemes.mx import Mxfp4, Mxfp8
from calibrators.schemes.nvfp4 import Nvfp4, Nvfp4W4A16

__all__ = ["SCHEMES", "Scheme", "get_scheme"]

_REGISTERED: tuple[type[Scheme], ...] = (Nvfp4, Nvfp4W4A16, Fp8, Fp8Block, Mxfp8, Mxfp4, Int)
SCHEMES: dict[str, type[Scheme]] = {scheme.name: scheme for scheme in _REGISTERED}


def get_scheme(name: str, **options: Any) -> Scheme:
    """The scheme called `name`. An unknown name, an unknown option or a bad value raises ValueError."""
    if not isinstance(name, str) or name not in SCHEMES:
        raise ValueError(f"unknown scheme {name!r}; choose from {', '.join(SCHEMES)}")
    known = [field.name for field in fields(SCHEMES[name])]
    if unknown := sorted(options.keys() - known):
        raise ValueError(f"scheme {name} has no option {', '.join(unknown)}; it takes {', '.join(known) or 'none'}")
    return SCHEMES[name](**options)
