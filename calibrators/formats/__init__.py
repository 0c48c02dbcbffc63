"""The number formats, and the table of schemes that pair them. Importing them compiles nothing."""

from typing import Any

from calibrators.formats import ggml
from calibrators.formats.affine import Affine
from calibrators.formats.fp8 import Fp8, Fp8Activations, Fp8Block, Fp8GroupActivations
from calibrators.formats.integer import AsymmetricInt, Int, Int4UnderRows
from calibrators.formats.mlx import MlxMxfp4, MlxMxfp8, SingleLevelNvfp4
from calibrators.formats.mx import Mxfp4, Mxfp4Activations, Mxfp8, Mxfp8Activations
from calibrators.formats.nvfp4 import Nvfp4, Nvfp4Activations
from calibrators.formats.rows import Fp8Rows, Fp8TokenActivations, Int8Rows, Int8TokenActivations
from calibrators.formats.scheme import Scheme

__all__ = ["KV_CACHE", "KV_CACHES", "SCHEMES", "Scheme", "get_scheme"]

SCHEMES = {
    row.name: row
    for row in (
        Scheme("nvfp4", Nvfp4(), Nvfp4Activations()),
        Scheme("nvfp4_w4a16", Nvfp4()),
        Scheme("fp8", Fp8(), Fp8Activations()),
        Scheme("fp8_block", Fp8Block(), Fp8GroupActivations()),
        Scheme("mxfp8", Mxfp8(), Mxfp8Activations()),
        Scheme("mxfp4", Mxfp4()),
        Scheme("int", Int()),
        Scheme("fp8_dynamic", Fp8Rows(), Fp8TokenActivations()),
        Scheme("int8", Int8Rows(), Int8TokenActivations()),
        Scheme("w4a8", Int4UnderRows(), Fp8TokenActivations()),
        Scheme("mxfp4_w4a4", Mxfp4(), Mxfp4Activations()),
        *(Scheme(name, weights()) for name, weights in ggml.FORMATS.items()),
    )
}
# MLX never rounds activations.
_MLX = {
    "nvfp4": Scheme("nvfp4", SingleLevelNvfp4()),
    "nvfp4_w4a16": Scheme("nvfp4", SingleLevelNvfp4()),
    "mxfp8": Scheme("mxfp8", MlxMxfp8()),
    "mxfp4": Scheme("mxfp4", MlxMxfp4()),
    "int": Scheme("int", Affine()),
}
# It belongs to an attention block, and not to a matrix.
KV_CACHE = Fp8Activations()
# Every format of the cache stores `KV_CACHE`'s scale, and an NVFP4 cache takes that as its tensor scale.
KV_CACHES = {"fp8": KV_CACHE, "nvfp4": Nvfp4Activations()}


def get_scheme(name: str, **options: Any) -> Scheme:
    """Return the named scheme, or with `variant="mlx"` MLX's form of it. A bad name or option raises ValueError."""
    if not isinstance(name, str) or name not in SCHEMES:
        raise ValueError(f"unknown scheme {name!r}; choose from {', '.join(SCHEMES)}")
    if (variant := options.get("variant")) != "mlx" and "variant" in options:
        raise ValueError(f"the only variant is 'mlx'; got {variant!r}")
    if variant and name not in _MLX:
        raise ValueError(f"MLX has no {name}; choose from {', '.join(_MLX)}")
    if name == "int" and not variant:
        if not isinstance(symmetric := options.pop("symmetric", True), bool):
            raise ValueError(f"symmetric must be true or false; got {symmetric!r}")
        return (SCHEMES[name] if symmetric else Scheme(name, AsymmetricInt())).with_options(**options)
    return (_MLX if variant else SCHEMES)[name].with_options(**options)
