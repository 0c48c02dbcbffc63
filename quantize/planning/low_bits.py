"""Tells whether a checkpoint has so few bits that its long answers need checking."""

import math
from collections.abc import Iterable

from calibrators.formats import Scheme
from quantize.config.settings import EvalSettings
from quantize.source.matrices import Matrix

LONG_PROMPTS = 24
_LOW_BITS = 3.5


def wants_long_answers(options: EvalSettings, quantized: Iterable[tuple[Matrix, Scheme]]) -> bool:
    """Apply `eval.long_answers`."""
    if options.long_answers != "auto":
        return options.long_answers
    return options.fixtures and layer_bits(quantized) < _LOW_BITS


def layer_bits(quantized: Iterable[tuple[Matrix, Scheme]]) -> float:
    """Return the mean bits of the layers' quantized weights. Embeddings and lookup tables would hide how few."""
    layers = [(m.shape, scheme) for m, scheme in quantized if m.layer is not None and not m.is_lookup_table]
    bits = sum(8 * scheme.weights.nbytes(shape) for shape, scheme in layers)
    return bits / sum(math.prod(shape) for shape, _ in layers) if layers else math.inf
