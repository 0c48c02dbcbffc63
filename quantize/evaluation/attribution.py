"""Estimates each matrix's part in a checkpoint's KL, from one pass forth and back through the checkpoint."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from quantize.data import Batch, Samples
from quantize.engine.attribution import ATTRIBUTED_TOKENS, Attribution
from quantize.engine.model.meta_model import MetaModel
from quantize.engine.output_changes import sum_output_changes
from quantize.engine.store.activations import ActivationStore
from quantize.engine.store.kept_outputs import Excerpt, KeptOutputs
from quantize.evaluation.scores import counted_tokens
from quantize.source.naming import names_as_in
from quantize.source.weights import Weights


@dataclass(frozen=True)
class LossEstimates:
    """Losses in nats a token. They leave out how errors add up or cancel, so their sum is not quite the KL."""

    tokens: int
    matrices: dict[str, tuple[float, float]]  # of the weights, and of the rounded input
    cache: dict[str, float]  # by attention block

    @property
    def total(self) -> float:
        return sum(map(sum, self.matrices.values())) + sum(self.cache.values())


class TracedText:
    """The samples that are traced. Scoring leaves their layers' outputs in `outputs`, and both lie on `tape`."""

    def __init__(self, source: Weights, text: Samples, tape: ActivationStore) -> None:
        self.batches, self.tape = list(_sample(source, text)), tape
        self.outputs = KeptOutputs([excerpts for _, _, excerpts in self.batches], tape)


def attribute(meta_model: MetaModel, source: Weights, text: TracedText, is_rescaled: bool) -> LossEstimates:
    """Trace the loss through `meta_model`, which is the checkpoint's."""
    if not text.batches:
        raise ValueError(f"no scored token is among the first {ATTRIBUTED_TOKENS:,} of a sample")
    quantized = meta_model.weights
    former = {new: old for old, new in names_as_in(quantized.tensors, source.matrices).items()}
    source = source.renaming(names_as_in(quantized.tensors, source.tensors))
    names = [name for name in quantized.packed if name in source.matrices and source.matrices[name].part == "text"]
    method = Attribution(source, quantized, names, is_rescaled)
    batches, counted, _ = zip(*text.batches, strict=True)
    sum_output_changes("Tracing the KL to its causes", meta_model, batches, method, text.tape, 0, counted, text.outputs)
    tokens = sum(int(mask.sum()) for mask in counted)
    matrices = {former.get(name, name): tuple((sums / (2 * tokens)).tolist()) for name, sums in method.sums.items()}
    return LossEstimates(tokens, matrices, {block: total / (2 * tokens) for block, total in method.cache.items()})


def _sample(source: Weights, text: Samples) -> Iterator[tuple[Batch, Tensor, Sequence[Excerpt]]]:
    """Yield samples from all through the text, in few batches, each with its scored positions and its origins."""
    candidates = []
    for number, batch in enumerate(text.batches):
        stop = ATTRIBUTED_TOKENS if len(batch.inputs) == 1 else None  # an image cannot be cut
        for sample, ids in enumerate(batch.inputs["input_ids"][:, :stop]):
            counts = counted_tokens(source, text, batch, sample)[:stop]
            if counts[1:].any():
                mask = torch.cat([counts[1:], counts.new_zeros(1)])
                candidates.append((batch.inputs | {"input_ids": ids[None]}, mask, Excerpt(number, sample, len(ids))))
    if not candidates:
        return
    tokens = sum(len(mask) for _, mask, _ in candidates)
    count = min(len(candidates), max(1, ATTRIBUTED_TOKENS * len(candidates) // tokens))
    alike = defaultdict(list)
    for index in range(count):
        inputs, mask, _ = chosen = candidates[(2 * index + 1) * len(candidates) // (2 * count)]
        alike[len(mask) if len(inputs) == 1 else -index].append(chosen)
    for group in alike.values():
        samples, masks, excerpts = zip(*group, strict=True)
        joined = torch.cat([inputs["input_ids"] for inputs in samples])
        yield Batch("scored", samples[0] | {"input_ids": joined}), torch.stack(masks), excerpts
