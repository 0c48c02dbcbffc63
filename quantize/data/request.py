"""How much data is wanted, and what for."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Request:
    purpose: Literal["calibration", "scoring"]
    samples: int
    seq_len: int
    seed: int

    @property
    def tokens(self) -> int:
        return self.samples * self.seq_len
