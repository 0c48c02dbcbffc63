"""Arithmetic that gives the same bits on every device, and the choice between a kernel and its torch reference."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

FLOATS = (torch.bfloat16, torch.float16, torch.float32)

# Keeps a scale's reciprocal finite, and its product with the smallest E4M3 value a normal float32.
SMALLEST_SCALE = 2.0**-100

# For kernels: mantissa bits, then the smallest normal, lowest and highest values. Integers are a float's subnormals.
Grid = tuple[int, float, float, float]
# llama.cpp's IQ4 grid, which is no float's. Kernels know it by its negative mantissa bits.
IQ4_VALUES = (-127.0, -104.0, -83.0, -65.0, -49.0, -35.0, -22.0, -10.0, 1.0, 13.0, 25.0, 38.0, 53.0, 69.0, 89.0, 113.0)
IQ4_GRID: Grid = (-1, 0.0, IQ4_VALUES[0], IQ4_VALUES[-1])
# Codes whose weighted variance is below this are all alike, and say nothing about their step.
LEAST_SPREAD = 2.0**-10

_references_only: ContextVar[bool] = ContextVar("references_only", default=False)


@contextmanager
def references_only() -> Iterator[None]:
    """Run the torch references where there are kernels too."""
    token = _references_only.set(True)
    try:
        yield
    finally:
        _references_only.reset(token)


def has_kernels(x: Tensor) -> bool:
    """Tell whether the CPU kernels can read or write this tensor of weights or activations."""
    return x.is_cpu and x.dtype in FLOATS and not _references_only.get()


def has_gpu_kernels(x: Tensor) -> bool:
    """Tell whether the Triton kernels can read this tensor of weights or activations."""
    return x.is_cuda and x.dtype in FLOATS and not _references_only.get()


def constant(values: Sequence[float], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Put a small table on a device. `torch.tensor` on a GPU would wait for everything that is queued there."""
    return torch.tensor(values, dtype=dtype, device="cpu").to(device, non_blocking=True)


def divide(x: Tensor, divisor: float) -> Tensor:
    """Divide truly, in float32. Given a Python number, CUDA multiplies by its rounded reciprocal instead."""
    return x / torch.full((), divisor, dtype=torch.float32, device=x.device)


def scale_for(amax: float, largest: float) -> Tensor:
    """Return the positive float32 0-d scale, on the CPU, that maps `amax` to `largest`."""
    return torch.from_numpy(np.asarray(max(np.float32(amax) / np.float32(largest), np.float32(SMALLEST_SCALE))))


def split_padded(x: Tensor, size: int) -> Tensor:
    """Split `[..., n]` into `[..., ceil(n / size), size]`, padding with zeros."""
    short = -x.shape[-1] % size
    return (torch.nn.functional.pad(x, (0, short)) if short else x).unflatten(-1, (-1, size))


def diagonal_blocks(square: Tensor, size: int) -> Tensor:
    """Return a view of the diagonal blocks, `[blocks, size, size]`."""
    return square.unflatten(0, (-1, size)).unflatten(2, (-1, size)).diagonal(0, 0, 2).permute(2, 0, 1)


def ordered_sum(x: Tensor) -> Tensor:
    """Sum the last axis by halving. The order of `torch.sum` varies with threads, vector width and device."""
    while (n := x.shape[-1]) > 1:
        half = n // 2
        folded = x[..., :half] + x[..., half : 2 * half]
        if n % 2:
            folded[..., 0] += x[..., -1]
        x = folded
    return x[..., 0]


def straight_through(exact: Tensor, rounded: Tensor) -> Tensor:
    """Return the values of `rounded` with the gradient of `exact`."""
    if not exact.requires_grad:
        return rounded
    result = exact.clone(memory_format=torch.contiguous_format)
    result.detach().copy_(rounded)
    return result
