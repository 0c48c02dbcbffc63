"""Scores an embedder or a reranker by how far its embeddings and its rankings agree with its source's.

The opening of each sample of the scoring text is a query, and the rest is a passage. No labels are needed.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from quantize.data import Batch, Encoder, Samples
from quantize.data.sampling.samples import batches
from quantize.engine.logits import ModelPass, batches_of_rank
from quantize.engine.ranks import Communicator
from quantize.errors import QuantizeError
from quantize.jsonfile import Json
from quantize.progress import progress
from quantize.source.readout import Question, Readout
from quantize.source.weights import Weights

_QUERY_TOKENS = 16
_CANDIDATES = 4  # that a reranker gets for a query: its own passage, and the next ones

Start = Callable[[Weights, Sequence[Batch]], ModelPass]


@dataclass(frozen=True)
class Retrieval:
    """What both models are asked."""

    readout: Readout
    tasks: list[str]  # of each query
    questions: list[Question]  # an embedder's queries and then its passages; a reranker's pairs, query by query

    @staticmethod
    def of(readout: Readout, text: Samples, encoder: Encoder) -> "Retrieval":
        samples = [(batch.task, ids) for batch in text.batches for ids in batch.inputs["input_ids"].tolist()]
        cuts = ((task, ids, min(_QUERY_TOKENS, len(ids) // 2)) for task, ids in samples)
        parts = [(task, encoder.words(ids[:cut]), encoder.words(ids[cut:])) for task, ids, cut in cuts]
        if len(parts := [part for part in parts if all(part)]) < 2:
            raise QuantizeError("Ranking needs two samples of the scoring text. Give more, or lower eval.seq_len.")
        tasks, queries, passages = zip(*parts, strict=True)
        ask, count = partial(readout.ask, encoder.tokenizer), len(parts)
        if readout.kind == "embedder":
            return Retrieval(readout, list(tasks), [*map(ask, queries), *(ask(None, text) for text in passages)])
        steps = range(min(_CANDIDATES, count))
        pairs = [ask(query, passages[(at + step) % count]) for at, query in enumerate(queries) for step in steps]
        return Retrieval(readout, list(tasks), pairs)

    @property
    def tokens(self) -> int:
        return sum(len(question.tokens) for question in self.questions)

    def answers(self, weights: Weights, start: Start, ranks: Communicator, on_layer: Callable[[], None]) -> Tensor:
        """Return the model's embedding or relevance for each question."""
        by_tokens = defaultdict(list)
        for question in self.questions:
            by_tokens[question.tokens].append(question)
        asked = list(batches("", ({"input_ids": torch.tensor([tokens])} for tokens in by_tokens), None))
        finish, found = self.readout.finish_for(weights), dict[Question, Tensor]()
        with closing(start(weights, asked)) as model:
            model.finish(on_layer)
            for (_, batch), states in zip(batches_of_rank(asked, ranks), model.hidden_states(), strict=True):
                for ids, sample in zip(batch.inputs["input_ids"].tolist(), states.float().cpu(), strict=True):
                    found |= {question: finish(question, sample) for question in by_tokens[tuple(ids)]}
        found = {question: answer for part in ranks.gather(found) for question, answer in part.items()}
        return torch.stack([found[question] for question in self.questions])

    def measure(self, source: Weights, quantized: Weights, start: Start, ranks: Communicator) -> Json:
        """Return the content of an `Agreement`."""
        with progress("Scoring", 2 * source.layers) as advance:
            theirs, ours = (self.answers(model, start, ranks, partial(advance, 1)) for model in (source, quantized))
        count, cosines = len(self.tasks), None
        if self.readout.kind == "embedder":
            theirs, ours = F.normalize(theirs.double(), dim=1), F.normalize(ours.double(), dim=1)
            cosines = (theirs * ours).sum(1).view(2, count).T
            theirs, ours = (vectors[:count] @ vectors[count:].T for vectors in (theirs, ours))
        theirs, ours = theirs.view(count, -1), ours.view(count, -1)

        def figures(task: str | None) -> Json:
            rows = [at for at, name in enumerate(self.tasks) if task in (None, name)]
            return _figures(theirs[rows], ours[rows], None if cosines is None else cosines[rows])

        tasks = {task: figures(task) for task in dict.fromkeys(self.tasks)}
        return figures(None) | {"kind": self.readout.kind, "passages": ours.shape[1], "tasks": tasks}


def _figures(theirs: Tensor, ours: Tensor, cosines: Tensor | None) -> Json:
    """Compare two models' relevances, `[queries, passages]`. `cosines` are those between their embeddings."""
    figures: Json = dict.fromkeys(("cosine", "lowest_cosine", "pair_agreement", "top1_agreement"))
    if theirs.isfinite().all() and ours.isfinite().all():
        first, second = torch.triu_indices(ours.shape[1], ours.shape[1], 1)
        alike = [
            (a[first] - a[second]).sign() == (b[first] - b[second]).sign() for a, b in zip(theirs, ours, strict=True)
        ]
        figures["pair_agreement"] = sum(row.double().mean().item() for row in alike) / len(alike)
        figures["top1_agreement"] = (theirs.argmax(1) == ours.argmax(1)).double().mean().item()
        if cosines is not None:
            figures |= {"cosine": cosines.mean().item(), "lowest_cosine": cosines.min().item()}
    return {"queries": len(ours)} | figures
