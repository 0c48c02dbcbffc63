"""Tells whether a checkpoint has so few bits that its long answers need checking."""

import math
from collections.abc import Iterable

from calibrators.formats import Scheme
from quantize.config.settings import EvalSettings
from quantize.source.matrices import Matrix

LONG_PROMPTS = 24
_LOW_BITS = 3.5


def wants_long_answers(options: EvalSettings, quantized: Iterable[tuple[Matrix, Scheme]]) -> bool:
    """Apply `eval.long_answers`. Only the layers' bits count, since a small model's embeddings would hide them."""
    if options.long_answers != "auto":
        return options.long_answers
    layers = [(matrix.shape, scheme) for matrix, scheme in quantized if matrix.layer is not None]
    bits = sum(8 * scheme.weights.nbytes(shape) for shape, scheme in layers)
    return options.fixtures and bits < _LOW_BITS * sum(math.prod(shape) for shape, _ in layers)
