"""Where forward passes run, and in what precision."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Compute:
    device: torch.device = torch.device("cpu")  # noqa: RUF009  # immutable
    dtype: torch.dtype = torch.float32


CPU = Compute()
