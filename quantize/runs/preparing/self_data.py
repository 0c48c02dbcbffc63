"""`data=self`: calibration text that the source model writes."""

from functools import partial
from itertools import islice

import torch
from torch import Tensor

from quantize.config.settings import Settings
from quantize.data import Encoder
from quantize.data.builtin import seeds
from quantize.engine.model.decoding import LONGEST_ANSWER, PROMPTS_AT_ONCE
from quantize.engine.ranks import Communicator
from quantize.errors import QuantizeError
from quantize.evaluation.generation import TextGenerator
from quantize.jsonfile import Json
from quantize.progress import progress
from quantize.runs.workspace.machine import require_memory_for
from quantize.runs.workspace.shared_results import cached
from quantize.source.heads import require_next_token_head
from quantize.source.identity import identity
from quantize.source.weights import Weights

_SPARE = 1.1  # packing drops some of the template's tokens
_LEAST_ODDS = 0.02  # of a token that may be drawn, against the likeliest


def check(settings: Settings, source: Weights) -> None:
    if any(task.written_by for task in settings.data.tasks.values()):
        require_next_token_head(source, "data=self")
        require_memory_for(source, torch.device(settings.device), "data=self")


def write(settings: Settings, source: Weights, encoder: Encoder, ranks: Communicator, tokens: int) -> list[Json]:
    """Return prompts and answers of at least `tokens` tokens. They are cached, so a resumed run has the same."""
    longest = min(settings.calib.seq_len or LONGEST_ANSWER, LONGEST_ANSWER)
    basis = [identity(source), seeds.VERSION, settings.seed, tokens, longest, settings.device.partition(":")[0]]
    answers = partial(_answers, settings, source, encoder, ranks, _SPARE * tokens, longest)
    return cached("text", basis, lambda: {"rows": answers()}, ranks)["rows"]


def _answers(
    settings: Settings, source: Weights, encoder: Encoder, ranks: Communicator, tokens: float, longest: int
) -> list[Json]:
    """Each batch has a seed of its own, so the text does not depend on which rank writes it."""
    model = TextGenerator(source, encoder, torch.device(settings.device), settings.trust_remote_code)
    prompts, rows, count = seeds.prompts(settings.seed), list[Json](), 0
    with progress("The source is writing its calibration text", tokens) as advance:
        while count < tokens:
            asked = [list(islice(prompts, PROMPTS_AT_ONCE)) for _ in range(ranks.size)][ranks.rank]
            draws = torch.Generator().manual_seed(settings.seed + len(rows) + ranks.rank * PROMPTS_AT_ONCE)
            encoded = [encoder.prompt([{"role": "user", "content": text}]) for text in asked]
            answers = model.answer(encoded, longest, lambda _: None, choose=partial(_draw, draws))
            written = [{"prompt": q, "answer": a.text(encoder)} for q, a in zip(asked, answers, strict=True)]
            for batch in ranks.gather(written):
                if count < tokens:
                    rows += batch
                    count += (size := sum(len(encoder.encode(f"{row['prompt']} {row['answer']}")) for row in batch))
                    advance(size)
    return rows


def _draw(draws: torch.Generator, logits: Tensor) -> int:
    odds = (logits.float() - logits.max()).exp_()
    if not odds.isfinite().all():
        raise QuantizeError("The source gives NaN or infinite logits, so it cannot write text. Check that it runs.")
    (likely,) = (odds >= _LEAST_ODDS).nonzero(as_tuple=True)
    return int(likely[int(torch.multinomial(odds[likely].cpu(), 1, generator=draws))])
