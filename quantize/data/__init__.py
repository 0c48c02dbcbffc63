"""Tasks to batches of tokens, with no padding."""

from quantize.data.encoder import Encoder
from quantize.data.leakage import overlap
from quantize.data.mixing import calibration, scoring
from quantize.data.samples import Batch, Samples
from quantize.data.sources import check, fingerprint

__all__ = ["Batch", "Encoder", "Samples", "calibration", "check", "fingerprint", "overlap", "scoring"]
