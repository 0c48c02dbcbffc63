"""`encode`: checks its arguments once, then hands them to a calibrator."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from torch import Tensor

from calibrators.calibrator import Calibrator
from calibrators.numerics import FLOATS, largest_magnitude
from calibrators.quantized import Quantized
from calibrators.registry import CALIBRATORS
from calibrators.schemes import Scheme, get_scheme

# Rounding may move a weight up; beyond this it could decode to infinity.
_LARGEST_WEIGHT = 2.0**120
# An amax that was stored in 16 bits, or recovered from a scale, may fall just short of the weight's own.
_AMAX_SLACK = 0.99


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
        calibrator: how scales and codes are chosen: "max" or "mse".
        inputs: `[tokens, in]` activations, for calibrators that need data.
        **options: the scheme's options (`scale_floor` for NVFP4; `bits` and `group_size` for "int"), and `amax`,
            the largest magnitude in a fused group whose members must share a tensor scale.
    """
    shared_amax = options.pop("amax", None)
    if not isinstance(scheme, Scheme):
        scheme = get_scheme(scheme, **options)
    elif options:
        scheme = get_scheme(scheme.name, **asdict(scheme) | options)
    method = _calibrator(calibrator, scheme)
    if not isinstance(weight, Tensor) or weight.dtype not in FLOATS:
        found = weight.dtype if isinstance(weight, Tensor) else type(weight).__name__
        raise ValueError(f"a weight must be a bfloat16, float16 or float32 tensor; got {found}")
    scheme.check_shape(weight.shape)
    if weight.is_meta:
        raise ValueError("the weight is on the meta device and has no values; load it first")
    if inputs is None and method.needs_data:
        raise ValueError(f"calibrator {method.name} needs inputs, [tokens, {weight.shape[1]}]")
    if inputs is not None and (inputs.ndim != 2 or inputs.shape[1] != weight.shape[1]):
        raise ValueError(f"inputs must be [tokens, {weight.shape[1]}]; got {list(inputs.shape)}")
    weight = weight.detach().contiguous()
    return method.encode(weight, scheme, _amax(weight, shared_amax), inputs)


def _calibrator(chain: str | Sequence[str], scheme: Scheme) -> Calibrator:
    names = list(chain) if isinstance(chain, list | tuple) else [chain]
    for name in names:
        if not isinstance(name, str) or name not in CALIBRATORS:
            raise ValueError(f"unknown calibrator {name!r}; choose from {', '.join(CALIBRATORS)}")
    if len(names) != 1:
        raise ValueError(f"give exactly one of the calibrators {', '.join(CALIBRATORS)}; got {names}")
    method = CALIBRATORS[str(names[0])]
    if not method.supports(scheme):
        raise ValueError(f"calibrator {method.name} does not support {scheme.label}")
    return method


def _amax(weight: Tensor, shared: Any) -> float:
    own = largest_magnitude(weight)
    if not math.isfinite(own):
        raise ValueError("the weight holds NaN or infinite values; only finite weights can be quantized")
    if own > _LARGEST_WEIGHT:
        raise ValueError(f"the weight holds a value of size {own:.3g}, too close to overflow to be quantized")
    if shared is None:
        return own
    try:
        amax = float(shared)
    except (TypeError, ValueError):
        raise ValueError(f"amax must be a number; got {shared!r}") from None
    if not own * _AMAX_SLACK <= amax <= _LARGEST_WEIGHT:
        raise ValueError(f"amax must be finite and at least the weight's own largest magnitude, {own:.6g}; got {amax}")
    return amax
