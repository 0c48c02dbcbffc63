"""Kernels: numba for CPUs, and Triton for GPUs. Each gives the bytes of the torch reference in its scheme.

A module of CPU kernels imports numba, which is slow. So it is imported when it is first used, as in `kernels.tiled`.
"""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from calibrators.kernels import affine, codebook, gptq, nvfp4, product, search, sinq, tiled, trials

__all__ = ["affine", "codebook", "gptq", "nvfp4", "product", "search", "sinq", "tiled", "trials"]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(name)
    return import_module(f"{__name__}.{name}")
