"""The number formats, by name. Importing them compiles nothing."""

from dataclasses import fields
from typing import Any

from calibrators.schemes.affine import Affine
from calibrators.schemes.base import Scheme
from calibrators.schemes.fp8 import Fp8, Fp8Block
from calibrators.schemes.integer import Int
from calibrators.schemes.mlx import MlxMxfp4, MlxMxfp8, SingleLevelNvfp4
from calibrators.schemes.mx import Mxfp4, Mxfp8
from calibrators.schemes.nvfp4 import Nvfp4, Nvfp4W4A16

__all__ = ["SCHEMES", "Scheme", "get_scheme"]

_REGISTERED: tuple[type[Scheme], ...] = (Nvfp4, Nvfp4W4A16, Fp8, Fp8Block, Mxfp8, Mxfp4, Int)
SCHEMES: dict[str, type[Scheme]] = {scheme.name: scheme for scheme in _REGISTERED}
_MLX: dict[str, type[Scheme]] = {
    "nvfp4": SingleLevelNvfp4,
    "nvfp4_w4a16": SingleLevelNvfp4,
    "mxfp8": MlxMxfp8,
    "mxfp4": MlxMxfp4,
    "int": Affine,
}


def get_scheme(name: str, **options: Any) -> Scheme:
    """The scheme called `name`, or with `variant="mlx"` MLX's form of it. A bad name or option raises ValueError."""
    if not isinstance(name, str) or name not in SCHEMES:
        raise ValueError(f"unknown scheme {name!r}; choose from {', '.join(SCHEMES)}")
    if (variant := options.get("variant")) != "mlx" and "variant" in options:
        raise ValueError(f"the only variant is 'mlx'; got {variant!r}")
    if variant and name not in _MLX:
        raise ValueError(f"MLX has no {name}; choose from {', '.join(_MLX)}")
    kind = (_MLX if variant else SCHEMES)[name]
    known = [field.name for field in fields(kind)]
    if unknown := sorted(options.keys() - known):
        raise ValueError(f"scheme {name} has no option {', '.join(unknown)}; it takes {', '.join(known) or 'none'}")
    return kind(**options)
