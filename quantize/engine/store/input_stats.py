"""Sums the moments of one matrix's inputs over batches and ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from calibrators.products import products_of
from calibrators.solvers.moments import Moments, MomentSums
from quantize.engine.ranks import Communicator

FEWEST_TOKENS = 32  # that anything is fitted to
_RUNS, _HELD_OUT = 64, 8  # of each batch's runs of tokens, every eighth is kept out of the fit
_MASSIVE, _MASSIVE_AMONG = 30, 64  # times the median length; at most one token in so many
_GOLDEN = 2_654_435_761  # 2**32 over the golden ratio: its multiples spread evenly, whatever the length of a sample


@dataclass
class InputStats:
    """Accumulates what a matrix's inputs show. The measurements are None until a token comes."""

    holds_out: bool = False
    peaks: Tensor | None = None  # of each channel
    by_sample: bool = False  # whole samples are held out, and not runs of each batch's tokens
    samples: int = 0
    diagonal: bool = False  # nothing else of the second moments is wanted
    keeps: int = 0  # how many tokens to keep as a sample, spread over all of them
    kept: tuple[Tensor, Tensor] | None = None  # the sample's hashed positions, on the CPU, and tokens
    is_shared: bool = field(default=False, init=False)  # several methods take it, so none may change it
    _is_pooled: bool = field(default=False, init=False)
    _sums: tuple[MomentSums, MomentSums] = field(init=False)  # of the tokens to fit on, and of those held out
    _tokens: int = field(default=0, init=False)
    _settled: tuple[Moments | None, Moments | None] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self._sums = MomentSums(self.diagonal), MomentSums()

    @staticmethod
    def settled(moments: Moments | None, held_out: Moments | None) -> "InputStats":
        """Return statistics with these moments, to which nothing can be added."""
        stats = InputStats(holds_out=held_out is not None)
        stats._settled, stats._is_pooled = (moments, held_out), True
        return stats

    @property
    def moments(self) -> Moments | None:
        return self._settled[0] if self._settled else self._sums[0].moments

    @property
    def held_out(self) -> Moments | None:
        return self._settled[1] if self._settled else self._sums[1].moments

    def add(self, x: Tensor, source: Tensor | None = None, output: Tensor | None = None) -> None:
        """Add inputs `[samples, ..., in]`, with the same tokens' inputs or outputs in the source, if those differ."""
        assert not self._settled
        rows = x.reshape(-1, x.shape[-1])
        parts: list[Any] = [part if part is None else part.reshape(-1, part.shape[-1]) for part in (x, source, output)]
        fitted, held_out = self._sums
        # A forward pass may have autocast on.
        with torch.autocast(rows.device.type, enabled=False), products_of(rows.dtype):
            if not self.holds_out:
                if self.keeps:
                    self._keep([(torch.arange(self._tokens, self._tokens + len(rows)) * _GOLDEN % 2**32, rows)])
                if self.keeps or not self.diagonal:
                    peaks = rows.abs().amax(0).float()
                    self.peaks = peaks if self.peaks is None else torch.maximum(self.peaks, peaks)
                self._tokens += len(rows)
                fitted.add(*parts)
                return
            kept_out = self._samples_kept_out(x) if self.by_sample else runs_kept_out(len(rows))
            fitted.add(*_chosen(parts, _places(~kept_out, rows)))
            held_out.add(*_chosen(parts, *_with_massive(_places(kept_out, rows), rows)))

    def blend(self, prior: Moments) -> None:
        """Count a prior among the tokens to fit on. No more can then be added."""
        assert self.moments
        self._settled = self.moments.blend(prior), self.held_out

    def _keep(self, parts: list[tuple[Tensor, Tensor]]) -> None:
        """Add tokens to the sample. Those whose positions hash lowest stay in it."""
        hashes, rows = map(torch.cat, zip(*([self.kept] if self.kept else []), *parts, strict=True))
        lowest = hashes.argsort(stable=True)[: self.keeps]
        self.kept = hashes[lowest], rows.index_select(0, lowest.to(rows.device, non_blocking=True))

    def _samples_kept_out(self, x: Tensor) -> Tensor:
        """Return a mask of every eighth sample's tokens. Until one comes, long samples lend some of their runs."""
        count, length = (len(x), x.shape[1:-1].numel()) if x.ndim > 1 else (1, 1)
        numbers = torch.arange(self.samples, self.samples + count)[:, None]
        self.samples += count
        lent = (numbers < _HELD_OUT - 2) & runs_kept_out(length) & (length >= _RUNS)
        return (lent | (numbers % _HELD_OUT == _HELD_OUT - 2)).flatten()

    def pool(self, ranks: Communicator, device: torch.device) -> None:
        """Take in what the other ranks have seen. No more can then be added."""
        if ranks.size == 1 or self._is_pooled:
            return
        self._settled = _pooled(self.moments, ranks, device), _pooled(self.held_out, ranks, device)
        peaks = [part for part in ranks.gather(None if self.peaks is None else self.peaks.cpu()) if part is not None]
        self.peaks = torch.stack(peaks).amax(0).to(device) if peaks else None
        if self.keeps:
            parts, self.kept = ranks.gather(self.kept and (self.kept[0], self.kept[1].float().cpu())), None
            if any(parts):
                self._keep([(hashes, rows.to(device)) for hashes, rows in filter(None, parts)])
        self._is_pooled = True


def runs_kept_out(tokens: int) -> Tensor:
    """Return a mask of the tokens of a batch that are held out. For some batches of under 32 it is all false."""
    return torch.arange(tokens) * _RUNS // tokens % _HELD_OUT == _HELD_OUT - 2


def _places(mask: Tensor, rows: Tensor) -> Tensor:
    """Return the places of the masked rows. The mask is on the CPU, so that a GPU is not waited for."""
    return mask.nonzero()[:, 0].to(rows.device, non_blocking=True)


def _chosen(parts: Sequence[Any], places: Tensor, factors: Tensor | None = None) -> list[Any]:
    """Select the same rows of each part that is not None, and multiply them by any `factors`."""
    chosen = [part if part is None else part.index_select(0, places) for part in parts]
    return [part if part is None or factors is None else part.mul_(factors.to(part.dtype)) for part in chosen]


def _with_massive(held: Tensor, rows: Tensor) -> tuple[Tensor, Tensor | None]:
    """Add the places of the batch's massive tokens to those `held` out, and return the factor for each.

    A few tokens, mostly a sample's first, can be hundreds of times as long as the rest, and are alike in all text. A
    fit serves them first, and no run that is held out has one, so the check would miss its main gain.
    """
    if not len(held) or len(rows) < _MASSIVE_AMONG:
        return held, None
    lengths = torch.linalg.vector_norm(rows, dim=1).float()
    longest, places = lengths.topk(len(rows) // _MASSIVE_AMONG)
    usual_weight = (longest > _MASSIVE * lengths.median()) * _HELD_OUT**-0.5
    return torch.cat([held, places]), torch.cat([lengths.new_ones(len(held)), usual_weight])[:, None]


def _pooled(local: Moments | None, ranks: Communicator, device: torch.device) -> Moments | None:
    means = {name: value for name, value in vars(local).items() if isinstance(value, Tensor)} if local else {}
    share = local.tokens if local else 0
    parts = ranks.gather((share, {name: tuple(mean.shape) for name, mean in means.items()}))
    tokens, shapes = sum(count for count, _ in parts), dict(item for _, part in parts for item in part.items())
    for name, shape in shapes.items():
        means[name] = means[name].mul_(share / (tokens or 1)) if name in means else torch.zeros(shape, device=device)
        ranks.reduce(means[name])
    return Moments(tokens, **means) if shapes else None
