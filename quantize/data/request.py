"""How much data is wanted, and what for."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

# Has the source model write at least so many tokens, and returns them as rows of a `prompt` and an `answer`.
Author = Callable[[int], Sequence[Mapping[str, str]]]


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
