"""The samples and batches that the data stage hands on."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from quantize.data.roles import Role

TOKENS_PER_BATCH = 2048

Inputs = dict[str, Tensor]


class Sample(NamedTuple):
    inputs: Inputs  # `input_ids` is [1, length]
    roles: bytes  # a `Role` for each token


@dataclass(frozen=True)
class Batch:
    """Samples of one task and one length, as keyword arguments for the model: `input_ids` is [batch, length]."""

    task: str
    inputs: dict[str, Tensor]
    roles: Tensor | None = None  # a `Role` for each of `input_ids`, if they were drawn from rows

    @property
    def tokens(self) -> int:
        return self.inputs["input_ids"].numel()


@dataclass(frozen=True)
class Samples:
    """Batches, their description for the manifest, and whatever fell short of the request."""

    batches: tuple[Batch, ...]
    record: dict[str, Any]
    warnings: tuple[str, ...]
    preamble: tuple[int, ...] = ()  # the tokens that the chat template puts before a conversation
    counted: Mapping[str, tuple[Role, ...]] = field(default_factory=dict)  # by task, if only some roles are scored


def batches(task: str, samples: Iterable[Inputs], batch_size: int | None) -> Iterator[Batch]:
    """Stack text samples [1, length] of equal length. A sample with any other input is a batch of its own."""
    by_length: dict[int, list[Tensor]] = {}
    for sample in samples:
        if sample.keys() == {"input_ids"}:
            by_length.setdefault(sample["input_ids"].shape[1], []).append(sample["input_ids"])
        else:
            yield Batch(task, sample)
    for length, rows in by_length.items():
        size = batch_size or max(1, TOKENS_PER_BATCH // length)
        for start in range(0, len(rows), size):
            yield Batch(task, {"input_ids": torch.cat(rows[start : start + size])})


def batches_with_roles(task: str, samples: Sequence[Sample], batch_size: int | None) -> Iterator[Batch]:
    roles = {tuple(sample.inputs["input_ids"][0].tolist()): list(sample.roles) for sample in samples}
    for batch in batches(task, (sample.inputs for sample in samples), batch_size):
        rows = [roles[tuple(ids)] for ids in batch.inputs["input_ids"].tolist()]
        yield replace(batch, roles=torch.tensor(rows, dtype=torch.uint8))


def digest(samples: Iterable[Inputs]) -> str:
    """Return a SHA-256 over the names, shapes and values of every input, pixels included."""
    sha = hashlib.sha256()
    for sample in samples:
        for name, tensor in sorted(sample.items()):
            sha.update(f"{name}{list(tensor.shape)}".encode())
            sha.update(tensor.reshape(-1).contiguous().view(torch.uint8).numpy().tobytes())
    return sha.hexdigest()
