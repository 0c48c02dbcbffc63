"""Turns each task's data into batches of tokens, with no padding."""

from quantize.data.encoder import Encoder
from quantize.data.sampling.leakage import overlap
from quantize.data.sampling.mixing import calibration, scoring
from quantize.data.sampling.samples import Batch, Samples
from quantize.data.sampling.sources import check, fingerprint

__all__ = ["Batch", "Encoder", "Samples", "calibration", "check", "fingerprint", "overlap", "scoring"]
