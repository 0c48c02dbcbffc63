"""How much data is wanted, and what for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

Author = Callable[[int], Sequence[Mapping[str, str]]]
"""Has the source model write at least so many tokens, as rows of a `prompt` and an `answer`."""


@dataclass(frozen=True)
class Request:
    purpose: Literal["calibration", "scoring"]
    samples: int
    seq_len: int
    seed: int
    author: Author | None = None

    @property
    def tokens(self) -> int:
        return self.samples * self.seq_len
