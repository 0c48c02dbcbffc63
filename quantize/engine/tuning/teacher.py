"""Computes the source's next-token distributions once, keeps them on disk, and measures the KL against them.

A distribution is kept as its likeliest tokens, and one more outcome that stands for all others. Each sample has a file
that is named after its tokens, so runs that share a folder share the samples that they have in common.
"""

import hashlib
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from quantize.data import Batch
from quantize.data.sampling.samples import batches, digest
from quantize.engine.compute import Compute
from quantize.engine.logits import LOGITS_AT_ONCE, ModelPass
from quantize.engine.passes.forwards import batches_of_rank
from quantize.engine.passes.head import Logits
from quantize.engine.ranks import Communicator
from quantize.engine.store.activations import ActivationStore
from quantize.engine.tuning.amounts import TOP_TOKENS
from quantize.errors import QuantizeError
from quantize.progress import progress
from quantize.source.matrices import text_config
from quantize.source.tensors import moved, raw
from quantize.source.weights import Weights

_CACHED_LOGITS = 2**20  # that a CPU goes over at a time
_TINY = 1e-30


class Distributions(NamedTuple):
    """Holds a distribution for each position."""

    tokens: Tensor  # [positions, top], the likeliest
    odds: Tensor  # [positions, top + 1]: their probabilities, and that of all others

    def kl(self, logits: Tensor, gradient: Tensor | None = None) -> Tensor:
        """Return the summed KL of `[positions, vocabulary]` logits, and write its gradient into `gradient`."""
        total = logits.new_zeros((), dtype=torch.float32)
        for rows in _slices(logits):
            tokens, wanted = self.tokens[rows].long(), self.odds[rows]
            others, odds = _split(logits[rows].softmax(-1, torch.float32), tokens)
            total += wanted.xlogy(wanted / odds.clamp_(min=_TINY)).sum()
            if gradient is not None:
                others *= 1 - wanted[:, -1:] / odds[:, -1:]
                gradient[rows] = others.scatter_(1, tokens, (odds - wanted)[:, :-1])
        return total


class Teacher:
    def __init__(
        self,
        source: Weights,
        folder: Path,
        compute: Compute,
        trust_remote_code: bool,
        store: Callable[[], ActivationStore],
        ranks: Communicator,
    ) -> None:
        """`folder` is for this source and this `compute` alone."""
        self._source, self._folder, self._compute = source, folder, compute
        self._trust_remote_code, self._store, self._ranks = trust_remote_code, store, ranks

    def learn(self, samples: Sequence[Tensor], batch_size: int | None) -> None:
        """Run the source on those of the samples, each `[length]`, that have no whole file yet. All ranks call it."""
        ranks, layers = self._ranks, self._source.layers
        self._folder.mkdir(parents=True, exist_ok=True)
        everything = list(batches("tuning", ({"input_ids": ids[None]} for ids in samples), batch_size))
        lacking = ranks.gather([i for i, batch in batches_of_rank(everything, ranks) if not self._has(batch)])
        if not (due := [everything[index] for index in sorted(index for part in lacking for index in part)]):
            return
        here, head = batches_of_rank(due, ranks), 2 + layers / 3  # in layers, roughly
        model = ModelPass(self._source, due, self._compute, self._trust_remote_code, self._store, ranks=ranks)
        with progress("Running the source on the tuning text", layers + head) as advance, closing(model):
            model.finish(lambda: advance(1))
            with closing(model.logits()) as stream:
                for (_, batch), logits in zip(here, stream, strict=True):
                    for sample, ids in enumerate(batch.inputs["input_ids"]):
                        self._write(ids, self._likeliest(logits, sample, len(ids)))
                    advance(head / len(here))
        ranks.gather(None)  # each rank goes on to read the others' files

    def read(self, batch: Tensor) -> Distributions:
        """Return the distributions after each token of a `[samples, length]` batch, on the device."""
        files = [load_file(self._path(ids)) for ids in batch]
        joined = (torch.cat([file[field] for file in files]) for field in Distributions._fields)
        return Distributions(*(moved(tensor, self._compute.device) for tensor in joined))

    def _likeliest(self, logits: Logits, sample: int, length: int) -> Distributions:
        step = max(1, LOGITS_AT_ONCE // (text_config(self._source.config).get("vocab_size") or 1))
        parts = []
        for start in range(0, length, step):
            computed = logits(sample, slice(start, start + step))
            for rows in _slices(computed):
                odds = computed[rows].softmax(-1, torch.float32)
                tokens = odds.topk(min(TOP_TOKENS, odds.shape[1]), sorted=False).indices
                parts.append((tokens.int(), _split(odds, tokens)[1]))
        found = Distributions(*(torch.cat(column).cpu() for column in zip(*parts, strict=True)))
        if not found.odds.isfinite().all():
            raise QuantizeError("The source gives NaN or infinite logits on the tuning text. Check that it runs.")
        return found

    def _path(self, ids: Tensor) -> Path:
        return self._folder / f"{digest([{'input_ids': ids}])[:32]}.safetensors"

    def _write(self, ids: Tensor, distributions: Distributions) -> None:
        partial = self._folder / f"{uuid.uuid4().hex}.partial"  # a launcher may run jobs side by side
        save_file(distributions._asdict(), partial, {"sha256": _sha256(distributions)})
        partial.replace(self._path(ids))

    def _has(self, batch: Batch) -> bool:
        return all(_is_whole(self._path(ids)) for ids in batch.inputs["input_ids"])


def _split(odds: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Zero these tokens' probabilities in place. Return what is left, and theirs beside the sum of the rest."""
    top = odds.gather(1, tokens)
    return odds.scatter_(1, tokens, 0.0), torch.cat([top, odds.sum(1, keepdim=True)], 1)


def _slices(logits: Tensor) -> Iterator[slice]:
    step = max(1, (_CACHED_LOGITS if logits.is_cpu else LOGITS_AT_ONCE) // logits.shape[1])
    return (slice(start, start + step) for start in range(0, len(logits), step))


def _sha256(distributions: Distributions) -> str:
    return hashlib.sha256(b"".join(map(raw, distributions))).hexdigest()


def _is_whole(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            stored = Distributions(*map(file.get_tensor, Distributions._fields))
            return file.metadata() == {"sha256": _sha256(stored)}
    except (FileNotFoundError, SafetensorError):
        return False
