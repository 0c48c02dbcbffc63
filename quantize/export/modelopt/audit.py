"""Mistakes in a ModelOpt-format checkpoint that an engine would load without an error."""

from collections.abc import Iterator

from quantize.export.reading import unequal_tensor_scales
from quantize.source.weights import Weights


def mistakes(weights: Weights) -> Iterator[str]:
    yield from unequal_tensor_scales(weights, "weight_scale_2")
