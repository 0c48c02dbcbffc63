"""The public `encode`, which checks its arguments once and then hands them to a calibrator."""

import math
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from torch import Tensor

from calibrators.formats import Scheme, get_scheme
from calibrators.formats.scheme import Quantized
from calibrators.kernels.magnitude import largest_magnitude
from calibrators.numerics import FLOATS
from calibrators.products import products_of
from calibrators.registry import AWQ, CALIBRATORS, SMOOTH, get_chain
from calibrators.solvers import awq, smooth
from calibrators.solvers.calibrator import Calibrator
from calibrators.solvers.moments import Moments

# Rounding may move a weight up; beyond this it could decode to infinity.
_LARGEST_WEIGHT = 2.0**120
# An amax that was stored in 16 bits, or recovered from a scale, may fall just short of the weight's own.
_AMAX_SLACK = 0.99


@products_of()
def encode(
    weight: Tensor,
    *,
    scheme: str | Scheme,
    calibrator: str | Sequence[str] = "max",
    inputs: Tensor | None = None,
    **options: Any,
) -> Quantized:
    """Quantize one matrix. The weight is not modified; bad arguments raise ValueError.

    Args:
        weight: `[out, in]`, in bfloat16, float16 or float32.
        scheme: the number format, such as "nvfp4".
        calibrator: how scales and codes are chosen, such as "mse"; a list such as ["awq", "mse"] is a chain.
        inputs: `[tokens, in]` activations, for calibrators that need data.
        **options: the scheme's options (`scale_floor` for NVFP4; `bits`, `group_size` and `symmetric` for "int"), the
            calibrator's, and `amax`, the largest magnitude in a fused group whose members must share a tensor scale.
    """
    shared_amax = options.pop("amax", None)
    names = calibrator if isinstance(calibrator, list | tuple) else [calibrator]
    calibrator_options = {
        name: {field.name: options.pop(field.name) for field in fields(kind) if field.name in options}
        for name, kind in CALIBRATORS.items()
        if name in names
    }
    scheme = scheme.with_options(**options) if isinstance(scheme, Scheme) else get_scheme(scheme, **options)
    chain = get_chain(calibrator, scheme, calibrator_options)
    if others := [name for name in chain.methods if name not in (AWQ, SMOOTH)]:
        raise ValueError(f"{others[0]} works on a layer of a model, not on one matrix")
    scheme = chain.last.adapt(scheme)
    if not isinstance(weight, Tensor) or weight.dtype not in FLOATS:
        given = weight.dtype if isinstance(weight, Tensor) else type(weight).__name__
        raise ValueError(f"a weight must be a bfloat16, float16 or float32 tensor; got {given}")
    scheme.weights.check_shape(weight.shape)
    if weight.is_meta:
        raise ValueError("the weight is on the meta device and has no values; load it first")
    if inputs is None and chain.needs_data:
        raise ValueError(f"calibrator {chain.label} needs inputs, [tokens, {weight.shape[1]}]")
    if inputs is not None and (inputs.ndim != 2 or inputs.shape[1] != weight.shape[1]):
        raise ValueError(f"inputs must be [tokens, {weight.shape[1]}]; got {list(inputs.shape)}")
    if inputs is not None and chain.needs_data and not (len(inputs) and inputs.isfinite().all()):
        raise ValueError("inputs must hold at least one token, and only finite values")
    weight = weight.detach()
    moments = Moments.of(inputs.to(weight.device)) if inputs is not None and chain.needs_data else None
    if moments and chain.last.needs_data and not moments.is_finite:
        raise ValueError("the inputs are so large that their squares overflow float32; scale them down")
    if not chain.folds:
        return pick(weight, scheme, chain.last, shared_amax, moments)
    assert moments is not None and inputs is not None
    if shared_amax is not None:
        raise ValueError(f"{chain.rescaler} changes the weight's range, so it cannot keep a given amax")
    _amax(weight, None)
    consumers = [awq.Consumer(weight, scheme)]
    if chain.awq:
        factors = awq.search(consumers, moments, chain.last)
    else:
        factors = smooth.search(consumers, inputs.to(weight.device), chain.last)
    if factors is None:
        return pick(weight, scheme, chain.last, None, moments)
    scaled = pick(weight * factors, scheme, chain.last, None, moments.divided(factors))
    return awq.Rescaled(**vars(scaled), factors=factors)


def pick(
    weight: Tensor, scheme: Scheme, calibrator: Calibrator, amax: float | None, moments: Moments | None
) -> Quantized:
    """Run a chain's last calibrator. A given `amax` is kept, and the weight's own gets the calibrator's headroom."""
    return calibrator.apply(weight, scheme, _amax(weight, amax) * (calibrator.headroom if amax is None else 1), moments)


def _amax(weight: Tensor, shared: Any) -> float:
    peak = largest_magnitude(weight)
    if not math.isfinite(peak):
        raise ValueError("the weight holds NaN or infinite values; only finite weights can be quantized")
    if peak > _LARGEST_WEIGHT:
        raise ValueError(f"the weight holds a value of size {peak:.3g}, too close to overflow to be quantized")
    if shared is None:
        return peak
    try:
        amax = float(shared)
    except (TypeError, ValueError):
        raise ValueError(f"amax must be a number; got {shared!r}") from None
    if not peak * _AMAX_SLACK <= amax <= _LARGEST_WEIGHT:
        raise ValueError(f"amax must be finite and at least the weight's own largest magnitude, {peak:.6g}; got {amax}")
    return amax
