"""Turns changes in matrices' outputs into KL, to second order.

With g the gradient of the log-likelihood of a token drawn from the model's own prediction, and d the change in a
matrix's output, the KL is about half the mean of (g·d)².
"""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from quantize.data import Batch
from quantize.engine.backward import GradientObserver, sweep_backward
from quantize.engine.model.meta_model import MetaModel
from quantize.engine.store.activations import ActivationStore
from quantize.engine.store.kept_outputs import KeptOutputs
from quantize.errors import QuantizeError, some
from quantize.source.matrices import Matrix

_DRAWN_AT_ONCE = 64


class OutputChanges(GradientObserver):
    """Sums (g·d)² for some changes to each matrix. Squaring each output's term alone gives that with less noise."""

    def __init__(self, changes: Mapping[str, int]) -> None:
        self.matrices = changes
        self.sums = {name: torch.zeros(count, dtype=torch.float64) for name, count in changes.items()}

    def add_lookups(self, matrix: Matrix, table: Tensor, ids: Tensor, embedded: Tensor, gradient: Tensor) -> None:
        used, places = ids.to(table.device).unique(return_inverse=True)
        rows = table[used].to(gradient.device, torch.float32)
        streams = (*ids.shape, -1, table.shape[1])  # with hyper-connections there are several, which start as copies
        scale = embedded.reshape(streams)[..., 0, :].float().norm() / rows[places].norm()
        gradient = gradient.float().reshape(streams).sum(-2) * scale
        for index, miss in enumerate(self._row_changes(matrix, rows, used)):
            self.sums[matrix.name][index] += miss[places].mul_(gradient).square_().sum().item()

    def _row_changes(self, matrix: Matrix, rows: Tensor, used: Tensor) -> Iterator[Tensor]:
        """Yield each change in the `rows` of a table, which lie at `used`."""
        raise NotImplementedError


def draw(odds: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Pick up to `count` items, evenly by their odds. Return them, and how many items each stands for in a sum."""
    shares = odds.double() / odds.sum()
    marks = (torch.arange(count, dtype=shares.dtype, device=shares.device) + 0.5) / count
    picked, times = torch.searchsorted(shares.cumsum(0), marks).unique(return_counts=True)
    return picked, (times / (count * shares[picked])).float()


def sum_output_changes(
    title: str,
    meta_model: MetaModel,
    batches: Sequence[Batch],
    observer: OutputChanges,
    tape: ActivationStore,
    seed: int,
    counted: Sequence[Tensor] = (),
    known: KeptOutputs | None = None,
) -> None:
    """Fill the observer's sums. `counted` has a mask for each batch, of the positions whose predictions count."""
    draws = torch.Generator().manual_seed(seed)

    def sampled_likelihood(batch: int, logits: Tensor) -> Tensor:
        odds = logits.detach().float().softmax(-1).flatten(0, -2)
        if not odds.sum().isfinite():
            raise QuantizeError("The source's logits are not finite, so nothing's sensitivity is. Check that it runs.")
        parts = odds.add_(1e-30).split(_DRAWN_AT_ONCE)  # a draw makes a copy of its odds
        tokens = torch.cat([torch.multinomial(part.cpu(), 1, generator=draws) for part in parts]).to(odds.device)
        odds.scatter_add_(1, tokens, odds.new_full(tokens.shape, -1))  # now the loss's gradient, in the same memory
        if counted:
            odds.mul_(counted[batch].view(-1, 1).to(odds.device))
        return odds.view_as(logits).to(logits.dtype)

    sweep_backward(title, meta_model, batches, sampled_likelihood, observer, tape, known)
    if unsound := [name for name, sums in observer.sums.items() if not sums.isfinite().all()]:
        raise QuantizeError(f"The sensitivity of {some(unsound)} is not finite. Check that the source model runs.")
