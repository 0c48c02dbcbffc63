"""Measures how far a checkpoint's predictions are from its source's. Both models are streamed."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from quantize.data import Batch, Samples
from quantize.engine.compute import Compute
from quantize.engine.logits import LOGITS_AT_ONCE, ModelPass, batches_of_rank
from quantize.engine.ranks import ALONE, Communicator
from quantize.engine.store.activations import ActivationStore
from quantize.engine.store.kept_outputs import KeptOutputs
from quantize.jsonfile import Json
from quantize.progress import progress
from quantize.source.matrices import text_config
from quantize.source.weights import Weights

# The columns of a sample's [positions, 5] table. A position is the number of tokens before the one that is predicted.
_KL, _AGREES, _SOURCE_LOSS, _LOSS, _POSITION = range(5)
_FIRST_SPAN = 64  # of positions; each later one is as long as all before it
_SHORTEST_SYSTEM_PROMPT = 12  # tokens; a shorter preamble only opens the first turn

Tables = dict[str, list[Tensor]]  # by task, one for each sample


def measure(
    source: Weights,
    quantized: Weights,
    text: Samples,
    device: torch.device,
    trust_remote_code: bool = False,
    store: Callable[[], ActivationStore] = ActivationStore,
    memo: Path | None = None,
    ranks: Communicator = ALONE,
    reference: ModelPass | None = None,
    kept: KeptOutputs | None = None,
) -> Tables:
    """Return the figures of each token that counts.

    `memo` keeps the source's pass for other runs. `reference` is that pass, if it has been started already.
    `kept` gets the outputs of the checkpoint's layers that it wants.
    """
    tables: dict[int, list[Tensor]] = defaultdict(list)
    batches_here = batches_of_rank(text.batches, ranks)
    step = max(1, LOGITS_AT_ONCE // (text_config(source.config).get("vocab_size") or 1))
    head = 2 + source.layers / 3  # in layers, roughly
    done = reference.place.layer if reference else 0
    with progress("Scoring", 2 * source.layers - done + head) as advance, ExitStack() as stack:
        on_layer = partial(advance, 1)
        theirs = reference or start_pass(source, text, device, trust_remote_code, store, memo, ranks)
        stack.callback(theirs.close)
        theirs.finish(on_layer)
        ours = start_pass(quantized, text, device, trust_remote_code, store, None, ranks)
        stack.callback(ours.close)
        ours.forwards.kept_outputs = kept
        ours.finish(on_layer)
        streams = [stack.enter_context(closing(stream)) for stream in (ours.logits(), theirs.logits(beside=ours))]
        for (index, batch), logits, expected in zip(batches_here, *streams, strict=True):
            for sample, ids in enumerate(batch.inputs["input_ids"].to(device)):
                # Made first: small results between the large slices would keep the heap from shrinking.
                table = torch.empty(len(ids) - 1, 5, dtype=torch.float64)
                table[:, _POSITION] = torch.arange(1, len(ids))
                for start in range(0, len(table), step):
                    part = slice(start, min(start + step, len(table)))
                    table[part, :_POSITION] = _compare(ids[1:][part], expected(sample, part), logits(sample, part))
                counts = counted_tokens(source, text, batch, sample)
                if batch.task not in text.counted or counts[1:].any():
                    tables[index].append(table[counts[1:]])
            advance(head / len(batches_here))
    by_task: dict[str, list[Tensor]] = defaultdict(list)
    for index, samples in sorted(item for part in ranks.gather(tables) for item in part.items()):
        by_task[text.batches[index].task] += samples
    return dict(by_task)


def start_pass(
    weights: Weights,
    text: Samples,
    device: torch.device,
    trust_remote_code: bool,
    store: Callable[[], ActivationStore],
    memo: Path | None,
    ranks: Communicator,
) -> ModelPass:
    """Start a model's pass over the scoring text. It is in float32, since an 8-bit KL is as small as 0.001."""
    return ModelPass(weights, text.batches, Compute(device), trust_remote_code, store, memo, ranks)


def counted_tokens(source: Weights, text: Samples, batch: Batch, sample: int) -> Tensor:
    """Return a mask of the tokens whose prediction is scored."""
    counts = _is_text(batch.inputs["input_ids"][sample], source.config.get("image_token_id"), text.preamble)
    if batch.roles is not None and batch.task in text.counted:
        counts &= torch.isin(batch.roles[sample], batch.roles.new_tensor(text.counted[batch.task]))
    return counts


def summarise(tables: Tables) -> Json:
    """Return the scores over all tokens, by task and by position."""
    tasks = {task: _summarise(samples) for task, samples in tables.items()}
    return _summarise(_all(tables)) | {"tasks": tasks, "positions": _by_position(_all(tables))}


def kl_by_sample(tables: Tables) -> tuple[list[float], list[int]]:
    """Return each sample's sum of KL, and its count of tokens."""
    return [sample[:, _KL].sum().item() for sample in _all(tables)], [len(sample) for sample in _all(tables)]


def _all(tables: Tables) -> list[Tensor]:
    return [sample for samples in tables.values() for sample in samples]


def _by_position(samples: list[Tensor]) -> list[Json]:
    spans, first, stop = [], 1, _FIRST_SPAN
    last = max((int(sample[-1, _POSITION]) for sample in samples if len(sample)), default=0)
    while first <= last:
        parts = (table[(table[:, _POSITION] >= first) & (table[:, _POSITION] < stop)] for table in samples)
        if inside := [part for part in parts if len(part)]:
            figures, span = _summarise(inside), {"first": first, "last": min(stop - 1, last)}
            spans.append(span | {key: figures[key] for key in ("tokens", "kl", "kl_stderr")})
        first, stop = stop, 2 * stop
    return spans


def _is_text(ids: Tensor, placeholder: int | None, preamble: Sequence[int]) -> Tensor:
    """Mask out an image's placeholders and a template's default system prompt, which no model learns to predict."""
    is_text = torch.ones_like(ids, dtype=torch.bool) if placeholder is None else ids != placeholder
    if _SHORTEST_SYSTEM_PROMPT <= len(preamble) <= len(ids):
        for start in (ids.unfold(0, len(preamble), 1) == ids.new_tensor(preamble)).all(-1).nonzero():
            is_text[start : start + len(preamble)] = False
    return is_text


def _compare(following: Tensor, expected: Tensor, got: Tensor) -> Tensor:
    """Return `[positions, 4]` figures from both models' logits and the tokens that follow those positions."""
    p, q = (logits.float().log_softmax(-1) for logits in (expected, got))
    source_loss, loss = (-logs.gather(1, following[:, None])[:, 0] for logs in (p, q))
    agrees = p.max(-1).indices == q.max(-1).indices
    # A token that the source rules out (log p = -inf) adds nothing to the divergence.
    kl = torch.sub(p, q, out=q).masked_fill_(p.isneginf(), 0.0).mul_(p.exp_()).sum(-1)
    columns = (kl, agrees, source_loss, loss)
    return torch.stack([column.double() for column in columns], dim=1).cpu()


def _summarise(samples: list[Tensor]) -> Json:
    table = torch.cat(samples)
    means = table.mean(0)
    # The tokens of one sample are not independent, so the standard error is taken across samples.
    residuals = torch.stack([(sample - means).sum(0) for sample in samples])
    errors = (residuals.square().sum(0) * len(samples) / (len(samples) - 1)).sqrt() / len(table)
    figures = {
        "kl": means[_KL],
        "kl_stderr": errors[_KL],
        "kl_p99": table[:, _KL].quantile(0.99) if len(table) else torch.tensor(math.nan),
        "top1_agreement": means[_AGREES],
        "top1_agreement_stderr": errors[_AGREES],
        "source_perplexity": means[_SOURCE_LOSS].exp(),
        "source_perplexity_stderr": means[_SOURCE_LOSS].exp() * errors[_SOURCE_LOSS],
        "perplexity": means[_LOSS].exp(),
        "perplexity_stderr": means[_LOSS].exp() * errors[_LOSS],
    }
    finite = {name: value.item() if value.isfinite() else None for name, value in figures.items()}
    return finite | {"tokens": len(table), "samples": len(samples)}
