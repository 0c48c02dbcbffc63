"""The moments of one matrix's inputs, summed over batches and ranks."""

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
    """The fields are None until a token comes."""

    holds_out: bool = False
    moments: Moments | None = None
    held_out: Moments | None = None
    peaks: torch.Tensor | None = None  # of each channel
    by_sample: bool = False  # whole samples are held out, and not runs of each batch's tokens
    samples: int = 0
    diagonal: bool = False  # nothing else of the second moments is wanted
    keeps: int = 0  # so many of the tokens, spread over all of them
    kept: tuple[torch.Tensor, torch.Tensor] | None = None  # their lots, on the CPU, and the tokens

    def add(self, x: torch.Tensor, source: torch.Tensor | None = None) -> None:
        """`[samples, ..., in]`, and the same tokens in the source model if those differ."""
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
        """The tokens with the lowest lots stay."""
        lots, rows = map(torch.cat, zip(*([self.kept] if self.kept else []), *parts, strict=True))
        lowest = lots.argsort(stable=True)[: self.keeps]
        self.kept = lots[lowest], rows.index_select(0, lowest.to(rows.device, non_blocking=True))

    def _samples_kept_out(self, x: torch.Tensor) -> torch.Tensor:
        """Every eighth sample. Until the first of those comes, a long sample lends some of its runs instead."""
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
        peaks = [one for one in ranks.gather(None if self.peaks is None else self.peaks.cpu()) if one is not None]
        self.peaks = torch.stack(peaks).amax(0).to(device) if peaks else None
        if self.keeps:
            parts, self.kept = ranks.gather(self.kept and (self.kept[0], self.kept[1].float().cpu())), None
            if any(parts):
                self._keep([(lots, rows.to(device)) for lots, rows in filter(None, parts)])


def runs_kept_out(tokens: int) -> torch.Tensor:
    """A mask over a batch's tokens. For some batches of under 32 it is empty."""
    return torch.arange(tokens) * _RUNS // tokens % _HELD_OUT == _HELD_OUT - 2


def _chosen(
    mask: torch.Tensor, rows: torch.Tensor, source: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The mask is on the CPU, so that a GPU is not waited for."""
    picks = mask.nonzero()[:, 0].to(rows.device, non_blocking=True)
    return rows.index_select(0, picks), None if source is None else source.index_select(0, picks)


def _with_massive(
    held: torch.Tensor, held_source: torch.Tensor | None, rows: torch.Tensor, source: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """A few tokens, mostly a sample's first, can be hundreds of times as long as the rest, and are alike in all text.

    A fit serves them first, and no run that is kept out holds one. So the check gets them too, at their usual share.
    """
    if not len(held) or len(rows) < _MASSIVE_AMONG:
        return held, held_source
    lengths = torch.linalg.vector_norm(rows, dim=1).float()
    longest, picks = lengths.topk(len(rows) // _MASSIVE_AMONG)
    shares = ((longest > _MASSIVE * lengths.median()) * _HELD_OUT**-0.5)[:, None]

    def joined(part: torch.Tensor, whole: torch.Tensor) -> torch.Tensor:
        return torch.cat([part, whole.index_select(0, picks) * shares.to(whole.dtype)])

    return joined(held, rows), None if held_source is None or source is None else joined(held_source, source)


def _plus(total: Moments | None, rows: torch.Tensor, source: torch.Tensor | None, diagonal: bool = False) -> Moments:
    return Moments.of(rows, source, diagonal) if total is None else total.absorb(rows, source)


def _pooled(own: Moments | None, ranks: Communicator, device: torch.device) -> Moments | None:
    sizes = [
        size for size in ranks.gather(own and (own.tokens, tuple(own.second.shape), own.drift is not None)) if size
    ]
    if not sizes:
        return None
    tokens, square = sum(size[0] for size in sizes), sizes[0][1]

    def mean(field: str, *shape: int) -> torch.Tensor:
        values = getattr(own, field, None)
        share = (
            torch.zeros(shape, device=device)
            if own is None or values is None
            else values.mul_(own.tokens / (tokens or 1))
        )
        ranks.reduce(share)
        return share

    drift = mean("drift", *square) if any(size[2] for size in sizes) else None
    return Moments(tokens, mean("second", *square), mean("mean_abs", square[0]), drift)
