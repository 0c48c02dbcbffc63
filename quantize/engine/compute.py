"""Says where forward passes run, and in what precision. Moments and solves are always float32."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Compute:
    device: torch.device = torch.device("cpu")  # noqa: RUF009  # immutable
    dtype: torch.dtype = torch.float32
    tf32: bool = False

    @staticmethod
    def named(device: str, name: str) -> "Compute":
        return Compute(torch.device(device), torch.bfloat16 if name == "bfloat16" else torch.float32, name == "tf32")


CPU = Compute()
