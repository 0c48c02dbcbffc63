"""Turns counted operations into time, by timing each kind of them for a moment on this device."""

import hashlib
import math
import time
from collections.abc import Callable, Mapping
from functools import cache, partial

import torch
import torch.nn.functional as F

from calibrators.api import pick
from calibrators.products import fastest_dtype, products_of, tf32
from calibrators.solvers.moments import Moments
from quantize.engine.compute import Compute
from quantize.engine.cost.operations import ATTENTION, FLOAT32, FORWARD, MOMENTS, PRODUCTS, ROUGH, Counts, Kind

_SIDE = {"cpu": 768, "cuda": 4096}  # of the matrices that are timed
_SMALL_SIDE = 256  # the widest block of any scheme
_HEAD_TOKENS, _HEAD_SIZE = 256, 64
_ENOUGH = 0.05  # seconds
# The share of a timed rate that a whole run keeps up. What is timed stays in a CPU's cache, and has no small calls.
_SUSTAINED = {"cpu": 0.55, "cuda": 1.0}


def estimate_seconds(stages: Mapping[str, Counts], compute: Compute, ranks: int = 1) -> dict[str, float]:
    return {
        stage: sum(amount / throughput(kind, compute) for kind, amount in counts.items()) / ranks
        for stage, counts in stages.items()
    }


def throughput(kind: Kind, compute: Compute) -> float:
    """Estimate how many of the kind's units a run on this device does in a second."""
    return _SUSTAINED[compute.device.type] * _peak(kind, compute)


@cache
@products_of()
def _peak(kind: Kind, compute: Compute) -> float:
    side = _SIDE[compute.device.type]
    weight = torch.randn(side, side, generator=torch.Generator().manual_seed(0)).to(compute.device)
    stored, timed = weight.bfloat16(), partial(_seconds, compute.device)
    if kind == ATTENTION:
        heads = weight.to(compute.dtype).view(1, -1, _HEAD_TOKENS, _HEAD_SIZE)
        attend = partial(F.scaled_dot_product_attention, heads, heads, heads, is_causal=True)
        return 2 * _HEAD_TOKENS * side**2 / timed(attend)
    if kind in PRODUCTS:
        operand = weight.to({FORWARD: compute.dtype, ROUGH: fastest_dtype(compute.device)}.get(kind, torch.float32))
        values = compute.dtype if kind == MOMENTS else torch.float32
        with tf32(compute.tf32) if kind == FORWARD else products_of(values):
            return 2 * side**3 / timed(lambda: operand @ operand.T)
    if kind.name == "hash":
        content = bytes(2**23)
        return len(content) / timed(lambda: hashlib.sha256(content))
    if (scheme := kind.scheme) is None:
        many = stored.repeat(8, 1)  # more than a cache holds
        return many.numel() / timed(many.float)
    if kind.name == "round_input":
        scale = float(scheme.input_scale(5.0)) if scheme.activations == "static" else None
        return side**2 / timed(lambda: scheme.simulate_input(weight, scale))
    if (calibrator := kind.calibrator) is None:
        return side**2 / timed(scheme.plain(stored, 6.0).dequantize)

    def fit(size: int) -> None:
        moments = _moments(weight[:size, :size]) if calibrator.needs_data else None
        pick(stored[:size, :size].contiguous(), scheme, calibrator, None, moments)

    # A fit is slow, and on a CPU a small one builds the same kernels.
    seconds = timed(partial(fit, side), partial(fit, _SMALL_SIDE) if compute.device.type == "cpu" else None)
    # Products grow faster than the weights, so they are counted apart.
    products = calibrator.solve_operations(side, side) + calibrator.factor_operations(side)
    products /= _peak(FLOAT32, compute)
    if rough := calibrator.rough_operations(side, side):
        products += rough / _peak(ROUGH, compute)
    return side**2 / max(seconds - products, seconds / 4)


def _moments(weight: torch.Tensor) -> Moments:
    energy = weight.square().mean(0)
    return Moments(math.inf, energy.diag(), energy.sqrt(), torch.zeros_like(weight))


def _seconds(device: torch.device, action: Callable[[], object], warm_up: Callable[[], object] | None = None) -> float:
    """Return the shortest of a few timings. The first call may have to build a kernel, unless `warm_up` does."""
    times: list[float] = []
    if warm_up:
        warm_up()
        times.append(math.inf)
    while len(times) < 2 or (sum(times[1:]) < _ENOUGH and len(times) < 6):
        started = time.perf_counter()
        action()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return max(min(times), 1e-9)
