"""The part of verification that reads every byte. Ranks share it."""

import math
from dataclasses import dataclass

from quantize.source.scan import Scan, scan
from quantize.source.tensors import peak
from quantize.source.weights import Packed, Weights
from quantize.workers import ONE_PROCESS, Advance, Workers


@dataclass(frozen=True)
class Values:
    stored: Scan
    faults: dict[str, str | None]  # by quantized module


def read_values(weights: Weights, workers: Workers = ONE_PROCESS) -> Values:
    stored, modules = scan(weights, "Hashing the checkpoint", workers), list(weights.packed.values())
    faults = workers.map("Decoding every module", _fault, modules, lambda module: math.prod(module.shape))
    return Values(stored, dict(zip(weights.packed, faults, strict=True)))


def _fault(module: Packed, advance: Advance) -> str | None:
    advance(math.prod(module.shape))
    try:
        quantized = module.load()
        if quantized.tensor_scale is not None and not quantized.tensor_scale > 0:
            return "its tensor scale is not positive"
        return None if math.isfinite(peak(quantized.dequantize())) else "it decodes to NaN or infinite values"
    except ValueError as error:
        return f"it cannot be decoded: {error.__cause__ or error}"
