"""How far a checkpoint's predictions are from its source's. Both models are streamed."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from quantize.data import Batch
from quantize.engine.stream import stream_logits
from quantize.jsonfile import Json
from quantize.progress import progress
from quantize.source.weights import Weights

# The columns of a sample's [positions, 4] table.
_KL, _AGREES, _SOURCE_LOSS, _LOSS = range(4)


def score(
    source: Weights, quantized: Weights, batches: Sequence[Batch], device: torch.device, trust_remote_code: bool = False
) -> Json:
    """The figures over all tokens, and under "tasks" for each task."""
    by_task: dict[str, list[Tensor]] = defaultdict(list)
    placeholder = source.config.get("image_token_id")
    with progress("Scoring", 2 * source.layers + len(batches)) as advance:
        streams = [
            stream_logits(w, batches, device, trust_remote_code, lambda: advance(1)) for w in (source, quantized)
        ]
        for batch, reference, logits in zip(batches, *streams, strict=True):
            by_task[batch.task] += _compare(batch.inputs["input_ids"].to(device), reference, logits, placeholder)
            advance(1)
    everything = [sample for samples in by_task.values() for sample in samples]
    return _summarise(everything) | {"tasks": {task: _summarise(samples) for task, samples in by_task.items()}}


def _compare(ids: Tensor, reference: Tensor, logits: Tensor, placeholder: int | None) -> Iterator[Tensor]:
    for row, expected, got in zip(ids, reference, logits, strict=True):
        scored = torch.ones_like(row[1:], dtype=torch.bool) if placeholder is None else row[1:] != placeholder
        p, q = (side[:-1][scored].float().log_softmax(-1) for side in (expected, got))
        targets = row[1:][scored, None]
        # A token that the source rules out (log p = -inf) adds nothing to the divergence.
        kl = torch.where(p.isneginf(), 0.0, p.exp() * (p - q)).sum(-1)
        columns = (kl, p.argmax(-1) == q.argmax(-1), -p.gather(1, targets)[:, 0], -q.gather(1, targets)[:, 0])
        yield torch.stack([column.double() for column in columns], dim=1).cpu()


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
