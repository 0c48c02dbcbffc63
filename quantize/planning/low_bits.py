"""Tells whether a checkpoint has so few bits that its long answers need checking."""

import math
from collections.abc import Iterable

from calibrators.formats import Scheme
from quantize.config.settings import EvalSettings
from quantize.source.matrices import Matrix

LONG_PROMPTS = 24
_LOW_BITS = 3.5


def wants_long_answers(options: EvalSettings, quantized: Iterable[tuple[Matrix, Scheme]]) -> bool:
    """Apply `eval.long_answers`. Only the layers' bits count, since embeddings and lookup tables would hide them."""
    if options.long_answers != "auto":
        return options.long_answers
    layers = [(m.shape, scheme) for m, scheme in quantized if m.layer is not None and not m.is_lookup_table]
    bits = sum(8 * scheme.weights.nbytes(shape) for shape, scheme in layers)
    return options.fixtures and bits < _LOW_BITS * sum(math.prod(shape) for shape, _ in layers)
