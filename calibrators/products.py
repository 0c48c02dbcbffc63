"""Chooses the route and the precision of large matrix products. Nothing else sets torch's switches for them.

The choice goes by the kind of processor and not by a timing, which could differ between two runs, or between the ranks
of one, and change their bytes. `python -m benchmarks.limit` times every route beside the one that is chosen.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

# oneDNN compiles a kernel of half a megabyte for each shape, and by default keeps 1,024. No two experts have one shape.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")


def _has(feature: str) -> bool:
    """Tell whether oneDNN may use one of the processor's features. Its own variable can cap them."""
    is_capped = os.environ.get("ONEDNN_MAX_CPU_ISA", "DEFAULT").upper() not in ("DEFAULT", "ALL")
    return not is_capped and torch.backends.mkldnn.is_available() and bool(torch.cpu.get_capabilities().get(feature))


def fastest_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if the device multiplies it natively. Where it is emulated, it is 5 to 200 times slower."""
    is_native = device.type == "cuda" or _has("avx512_bf16") or _has("amx_bf16")
    return torch.bfloat16 if is_native else torch.float32


def prefers_onednn() -> bool:
    """Tell whether oneDNN multiplies float32 faster than MKL, which leaves AVX-512 unused on AMD's processors.

    torch takes that route only when it is allowed to round to bfloat16, which oneDNN does on AMX alone.
    """
    return _has("sse4a") and _has("avx512_f") and not _has("amx_bf16")  # only AMD has SSE4a


@contextmanager
def _precision(backend: Any, name: str) -> Iterator[None]:
    earlier, backend.fp32_precision = backend.fp32_precision, name
    try:
        yield
    finally:
        backend.fp32_precision = earlier


def tf32(is_allowed: bool) -> AbstractContextManager[None]:
    """Allow or forbid TF32 in CUDA's float32 products."""
    return _precision(torch.backends.cuda.matmul, "tf32" if is_allowed else "ieee")


@contextmanager
def products_of(dtype: torch.dtype = torch.float32) -> Iterator[None]:
    """Take the fastest route for float32 products whose operands hold values of `dtype`. Sums stay in float32.

    This overrides what the caller, or a container's environment, has allowed torch.
    """
    is_short = dtype == torch.bfloat16  # TF32 and AMX hold such values exactly
    on_cpu = "bf16" if prefers_onednn() or (is_short and _has("amx_bf16")) else "ieee"
    with tf32(is_short), _precision(torch.backends.mkldnn.matmul, on_cpu):  # type: ignore[attr-defined]
        yield


def as_rows(x: torch.Tensor) -> torch.Tensor:
    """Return a linear layer's input with the strides of one matrix.

    Given a slice of positions, torch multiplies each sample apart, and for oneDNN it copies the weight for each.
    """
    return x.reshape(-1, x.shape[-1]).contiguous().unflatten(0, x.shape[:-1]) if x.ndim > 2 else x


def is_faster_rounded(x: torch.Tensor) -> bool:
    """Tell whether a product of `x` is faster in its own dtype, which rounds the result, than by `products_of`."""
    return x.is_cpu and x.dtype == torch.bfloat16 and _has("avx512_bf16") and not _has("amx_bf16")


def roughly(x: torch.Tensor) -> torch.Tensor:
    """Return `x` in the dtype that multiplies fastest, for a product that two digits are enough for."""
    return x.to(fastest_dtype(x.device))


def rough(matrix: torch.Tensor) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    """Return a function that does `total += x @ matrix`, for steps of a search that two digits are enough for."""
    if fastest_dtype(matrix.device) == torch.float32:
        return lambda total, x: total.addmm_(x, matrix)
    # The diagonal is most of such a matrix, and costs nothing to keep exact.
    diagonal, rest = matrix.diagonal().clone(), matrix.bfloat16().fill_diagonal_(0)
    return lambda total, x: total.addcmul_(x, diagonal).add_(x.bfloat16() @ rest)
