"""Splits samples into those that a tuning trains on, and those that judge it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from quantize.data.sampling.leakage import runs_shared_with
from quantize.data.sampling.samples import Samples
from quantize.errors import QuantizeError

_MOST_HELD_OUT = 1 / 4  # of the samples


@dataclass(frozen=True)
class TuningText:
    samples: Samples  # as they were drawn
    training: Tensor  # [samples, length]
    held_out: Tensor  # likewise

    @property
    def length(self) -> int:
        return self.training.shape[1]

    @property
    def sha256(self) -> str:
        return self.samples.record["sha256"]


def hold_out(samples: Samples, count: int, calibration: Samples | None, seed: int) -> TuningText:
    """Hold out `count` samples that have least in common with the calibration's, on which a fit looks too good.

    Samples with images are left out, and so are the short ones in which a task ran out of text.
    """
    texts = [batch.inputs["input_ids"] for batch in samples.batches if batch.inputs.keys() == {"input_ids"}]
    length = max((ids.shape[1] for ids in texts), default=0)
    rows = [row for ids in texts if ids.shape[1] == length for row in ids]
    if len(rows) < 2:
        raise QuantizeError(
            f"recipe.tune needs two whole samples of text without images, and the data gave {len(rows)}. "
            "Give it more text, lower calib.seq_len, or set recipe.tune=false."
        )
    shuffled = torch.stack(rows)[torch.randperm(len(rows), generator=torch.Generator().manual_seed(seed % 2**63))]
    if calibration:
        shuffled = shuffled[torch.tensor(runs_shared_with(calibration, shuffled.tolist())).argsort(stable=True)]
    count = max(1, min(count, int(_MOST_HELD_OUT * len(rows))))
    return TuningText(samples, shuffled[count:], shuffled[:count])
