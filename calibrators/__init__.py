"""Tensors in, tensors out: the number formats, and the calibrators that choose their scales and codes."""

from calibrators.api import encode
from calibrators.formats.scheme import Quantized

__all__ = ["Quantized", "encode"]
