"""Measures each matrix's sensitivity: a sweep forth, the gradient of the model's own predictions, and a sweep back."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn

from calibrators.formats import Scheme
from quantize.data import Batch
from quantize.data.samples import batches as stack
from quantize.engine.loop import Swept, sweep
from quantize.engine.methods.sensitivity import Sensitivity
from quantize.engine.model.architecture import forward_replaced, model_errors
from quantize.engine.model.meta_model import MetaModel
from quantize.engine.replay.backward import TapedForwards
from quantize.engine.replay.pause import Pass, Stream
from quantize.engine.replay.streams import PlainLayer
from quantize.engine.store.activations import ActivationStore
from quantize.errors import QuantizeError, some
from quantize.progress import progress
from quantize.source.matrices import Matrix

L = TypeVar("L", bound=Swept)

_TOKENS, _LONGEST = 4096, 256


def measure(
    meta_model: MetaModel, batches: Sequence[Batch], schemes: Mapping[str, Sequence[Scheme]], folder: Path, seed: int
) -> dict[str, list[float]]:
    """By matrix, the KL under each of its `schemes`. The model is used up, and `folder` gets scratch files."""
    method, sample = Sensitivity(schemes), list(_sample(batches))
    folder.mkdir(parents=True, exist_ok=True)
    sweep_back("Measuring sensitivity", meta_model, sample, method, ActivationStore(0, folder), seed)
    count = sum(batch.tokens for batch in sample)
    return {name: (sums / (2 * count)).tolist() for name, sums in method.sums.items()}


def sweep_back(
    title: str,
    meta_model: MetaModel,
    batches: Sequence[Batch],
    method: Sensitivity,
    tape: ActivationStore,
    seed: int,
    counted: Sequence[Tensor] = (),
) -> None:
    """Fills the method's sums. `counted` has a mask for each batch, of the positions whose predictions count."""
    passes = {Pass(Stream.SOURCE, index): batch for index, batch in enumerate(batches)}
    matrices = meta_model.weights.matrices
    ends = {m.role: m for m in matrices.values() if m.name in method.sums and m.layer is None}
    is_tied = any(matrix.tied for matrix in matrices.values())
    with (
        progress(title, 5 * len(meta_model.layers)) as advance,
        torch.enable_grad(),
        closing(TapedForwards(meta_model, passes, tape, method.reads_cache)) as forwards,
        model_errors(),
    ):
        sweep(_counted((PlainLayer(forwards, *unit) for unit in forwards.units()), advance, 1))
        with _head_watched(meta_model.head, method, ends.get("lm_head", ends.get("embedding") if is_tied else None)):
            gradients = _gradients(forwards, seed, counted)
        embedded = forwards.first_inputs() if "embedding" in ends else {}
        sweep(_counted(forwards.backward(gradients), advance, 4), [method])
        for key, x in embedded.items():
            table = meta_model.weights.read(ends["embedding"])
            method.add_lookups(ends["embedding"], table, passes[key].inputs["input_ids"], x, gradients[key])
    if unsound := [name for name, sums in method.sums.items() if not sums.isfinite().all()]:
        raise QuantizeError(f"The sensitivity of {some(unsound)} is not finite. Check that the source model runs.")


def _head_watched(head: nn.Module, method: Sensitivity, matrix: Matrix | None) -> AbstractContextManager[None]:
    def forward(x: Tensor, plain: Callable[[Tensor], Tensor] = head.forward) -> Tensor:
        assert matrix and isinstance(head.weight, Tensor)
        method.watch_head(matrix, head.weight, x, logits := plain(x))
        return logits

    return forward_replaced(head, forward) if matrix else nullcontext()


def _gradients(forwards: TapedForwards, seed: int, counted: Sequence[Tensor]) -> dict[Pass, Tensor]:
    """Of the log-likelihood of tokens that are drawn from the model's own predictions."""
    draws, gradients = torch.Generator().manual_seed(seed), {}
    for key, logits in zip(forwards.batches, forwards.logits(), strict=True):
        whole = logits(slice(None), slice(None))  # type: ignore[arg-type]  # none were asked for in slices
        odds = whole.detach().float().softmax(-1).flatten(0, -2)
        if not odds.sum().isfinite():
            raise QuantizeError("The source's logits are not finite, so nothing's sensitivity is. Check that it runs.")
        tokens = torch.multinomial(odds.add_(1e-30).cpu(), 1, generator=draws).to(odds.device)
        odds.scatter_add_(1, tokens, odds.new_full(tokens.shape, -1))  # now the loss's gradient, in the same memory
        if counted:
            odds.mul_(counted[key.batch].view(-1, 1).to(odds.device))
        (gradients[key],) = torch.autograd.grad(whole, forwards.ends.pop(key), odds.view_as(whole).to(whole.dtype))
    return gradients


def _counted(layers: Iterable[L], advance: Callable[[float], None], cost: float) -> Iterator[L]:
    for layer in layers:
        yield layer
        advance(cost * (layer.index is not None))


def _sample(batches: Sequence[Batch]) -> Iterator[Batch]:
    """The beginnings of samples spread evenly through each task, one at least."""
    samples: dict[str, list[dict[str, Tensor]]] = defaultdict(list)
    for batch in batches:
        rows = batch.inputs["input_ids"][:, :_LONGEST].split(1)
        samples[batch.task] += [{"input_ids": row} for row in rows] if len(batch.inputs) == 1 else [batch.inputs]
    share = min(1.0, _TOKENS / sum(one["input_ids"].numel() for own in samples.values() for one in own))
    for task, own in samples.items():
        count = max(1, round(share * len(own)))
        yield from stack(task, (own[index * len(own) // count] for index in range(count)), None)
