"""Sums the moments of one matrix's inputs over batches and ranks."""

from dataclasses import dataclass

import torch

from calibrators.solvers.moments import Moments
from quantize.engine.compute import tf32
from quantize.engine.ranks import Communicator

FEWEST_TOKENS = 32  # that anything is fitted to
_RUNS, _HELD_OUT = 64, 8  # of each batch's runs of tokens, every eighth is kept out of the fit
_MASSIVE, _MASSIVE_AMONG = 30, 64  # times the median length; at most one token in so many
_GOLDEN = 2_654_435_761  # 2**32 over the golden ratio: its multiples spread evenly, whatever the length of a sample


@dataclass
class InputStats:
    """Accumulates what a matrix's inputs show. The measurements are None until a token comes."""

    holds_out: bool = False
    moments: Moments | None = None
    held_out: Moments | None = None
    peaks: torch.Tensor | None = None  # of each channel
    by_sample: bool = False  # whole samples are held out, and not runs of each batch's tokens
    samples: int = 0
    diagonal: bool = False  # nothing else of the second moments is wanted
    keeps: int = 0  # how many tokens to keep as a sample, spread over all of them
    kept: tuple[torch.Tensor, torch.Tensor] | None = None  # the sample's hashed positions, on the CPU, and tokens

    def add(self, x: torch.Tensor, source: torch.Tensor | None = None) -> None:
        """Add inputs `[samples, ..., in]`. `source` has the same tokens in the source model, if those differ."""
        rows, source = x.reshape(-1, x.shape[-1]), None if source is None else source.reshape(-1, x.shape[-1])
        # A forward pass may have either on. TF32 holds every bfloat16 exactly, and adds up in float32.
        with torch.autocast(rows.device.type, enabled=False), tf32(rows.dtype == torch.bfloat16):
            if not self.holds_out:
                if self.keeps:
                    first = int(self.moments.tokens) if self.moments else 0
                    self._keep([(torch.arange(first, first + len(rows)) * _GOLDEN % 2**32, rows)])
                if self.keeps or not self.diagonal:
                    peaks = rows.abs().amax(0).float()
                    self.peaks = peaks if self.peaks is None else torch.maximum(self.peaks, peaks)
                self.moments = _plus(self.moments, rows, source, self.diagonal)
                return
            kept_out = self._samples_kept_out(x) if self.by_sample else runs_kept_out(len(rows))
            self.moments = _plus(self.moments, *_chosen(~kept_out, rows, source))
            self.held_out = _plus(self.held_out, *_with_massive(*_chosen(kept_out, rows, source), rows, source))

    def _keep(self, parts: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Add tokens to the sample. Those whose positions hash lowest stay in it."""
        hashes, rows = map(torch.cat, zip(*([self.kept] if self.kept else []), *parts, strict=True))
        lowest = hashes.argsort(stable=True)[: self.keeps]
        self.kept = hashes[lowest], rows.index_select(0, lowest.to(rows.device, non_blocking=True))

    def _samples_kept_out(self, x: torch.Tensor) -> torch.Tensor:
        """Return a mask of every eighth sample's tokens. Until one comes, long samples lend some of their runs."""
        count, length = (len(x), x.shape[1:-1].numel()) if x.ndim > 1 else (1, 1)
        numbers = torch.arange(self.samples, self.samples + count)[:, None]
        self.samples += count
        lent = (numbers < _HELD_OUT - 2) & runs_kept_out(length) & (length >= _RUNS)
        return (lent | (numbers % _HELD_OUT == _HELD_OUT - 2)).flatten()

    def pool(self, ranks: Communicator, device: torch.device) -> None:
        """Take in what the other ranks have seen."""
        if ranks.size == 1:
            return
        self.moments, self.held_out = (_pooled(part, ranks, device) for part in (self.moments, self.held_out))
        peaks = [part for part in ranks.gather(None if self.peaks is None else self.peaks.cpu()) if part is not None]
        self.peaks = torch.stack(peaks).amax(0).to(device) if peaks else None
        if self.keeps:
            parts, self.kept = ranks.gather(self.kept and (self.kept[0], self.kept[1].float().cpu())), None
            if any(parts):
                self._keep([(hashes, rows.to(device)) for hashes, rows in filter(None, parts)])


def runs_kept_out(tokens: int) -> torch.Tensor:
    """Return a mask of the tokens of a batch that are held out. For some batches of under 32 it is all false."""
    return torch.arange(tokens) * _RUNS // tokens % _HELD_OUT == _HELD_OUT - 2


def _chosen(
    mask: torch.Tensor, rows: torch.Tensor, source: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Select the masked rows. The mask is on the CPU, so that a GPU is not waited for."""
    picks = mask.nonzero()[:, 0].to(rows.device, non_blocking=True)
    return rows.index_select(0, picks), None if source is None else source.index_select(0, picks)


def _with_massive(
    held: torch.Tensor, held_source: torch.Tensor | None, rows: torch.Tensor, source: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Add the batch's massive tokens to those held out, at their usual weight.

    A few tokens, mostly a sample's first, can be hundreds of times as long as the rest, and are alike in all text. A
    fit serves them first, and no run that is held out has one, so the check would miss its main gain.
    """
    if not len(held) or len(rows) < _MASSIVE_AMONG:
        return held, held_source
    lengths = torch.linalg.vector_norm(rows, dim=1).float()
    longest, picks = lengths.topk(len(rows) // _MASSIVE_AMONG)
    emphasis = ((longest > _MASSIVE * lengths.median()) * _HELD_OUT**-0.5)[:, None]

    def joined(part: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
        return torch.cat([part, whole.index_select(0, picks) * emphasis.to(whole.dtype)])

    return joined(held, rows), None if held_source is None or source is None else joined(held_source, source)


def _plus(total: Moments | None, rows: torch.Tensor, source: torch.Tensor | None, diagonal: bool = False) -> Moments:
    return Moments.of(rows, source, diagonal) if total is None else total.absorb(rows, source)


def _pooled(local: Moments | None, ranks: Communicator, device: torch.device) -> Moments | None:
    summary = local and (local.tokens, tuple(local.second.shape), local.drift is not None)
    if not (sizes := [size for size in ranks.gather(summary) if size]):
        return None
    tokens, square = sum(size[0] for size in sizes), sizes[0][1]

    def mean(field: str, *shape: int) -> torch.Tensor:
        if local is None or (values := getattr(local, field)) is None:
            total = torch.zeros(shape, device=device)
        else:
            total = values.mul_(local.tokens / (tokens or 1))
        ranks.reduce(total)
        return total

    drift = mean("drift", *square) if any(size[2] for size in sizes) else None
    return Moments(tokens, mean("second", *square), mean("mean_abs", square[0]), drift)
