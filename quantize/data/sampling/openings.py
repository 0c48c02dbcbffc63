"""Samples of one token, which show a fit how a model treats the start of a text.

Most models turn their first token into an attention sink, which every later token depends on. If the tokenizer puts no
special token first, any token may have to become one. Ordinary samples show a fit only a few that do, and at two bits
many others then fail to, which ruins all that follows them.
"""

from collections.abc import Sequence

import torch

from quantize.data.sampling.samples import Batch

_TOKENS_FOR_ONE, _FEWEST, _MOST = 8, 64, 4096


def most_openings(tokens: int) -> int:
    """Return how many openings a text of so many tokens may get."""
    return min(tokens // _TOKENS_FOR_ONE, _MOST) if tokens >= _FEWEST * _TOKENS_FOR_ONE else 0


def openings_of(batches: Sequence[Batch]) -> tuple[Batch, ...]:
    """Return evenly spread tokens of the text, each as a sample. There are none if all samples begin with one token.

    A common token comes many times, and so weighs more. Rare tokens become sinks with little help, but digits and
    punctuation only just do.
    """
    texts = [batch for batch in batches if len(batch.inputs) == 1]
    count, ids = most_openings(sum(batch.tokens for batch in texts)), [batch.inputs["input_ids"] for batch in texts]
    if not count or len(torch.cat([rows[:, 0] for rows in ids]).unique()) == 1:
        return ()
    tokens = torch.cat([rows.flatten() for rows in ids])
    picked = tokens[torch.arange(count) * len(tokens) // count, None]
    # No batch is larger than the others, by which the run's memory was planned.
    parts = picked.split(max(batch.tokens for batch in texts))
    return tuple(Batch(texts[0].task, {"input_ids": part}) for part in parts)
