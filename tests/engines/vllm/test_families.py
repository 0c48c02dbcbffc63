"""A tiny model of every family is refused by `plan`, or is quantized rightly and served as it is scored."""

import pytest
import torch

import quantize
from tests import tiny
from tests.engines.vllm.environment import stock_configs
from tests.families import configs, sweep, table

PROMPTS = list(tiny.token_ids(6, 12))
EQUAL = 1e-3  # in log-probability, at the first quartile of positions, since noise sometimes flips a rounding
SAME_SOURCE = 2e-5  # a larger gap is no float32 noise: the two compute differently, which 4-bit inputs magnify
# Words of the plan's refusal, and the row of the table that they belong to.
REFUSALS = {
    "an encoder and a decoder": "Refused: it has an encoder",
    "from text alone": "Refused: it cannot run on text alone",
    "no role is known": "Refused: over a tenth of it has no role",
    "quantizes nothing": "Refused: over a tenth of it has no role",
    "one by one": "Refused: its experts are laid out in a way of their own",
    "experts of": "Refused: its experts are laid out in a way of their own",
    "do not fit its config.json": "Refused: its layers are laid out in a way of their own",
}


@pytest.mark.parametrize("family", configs.FAMILIES)
def test_a_family_does_what_the_docs_say(serve, family, tmp_path):
    table.require("Result", family, outcome(serve, family, tmp_path))


def outcome(serve, family, folder):
    try:
        source = sweep.save(folder / "source", family)
    except Exception:  # the table says which families this may happen to
        return "Not tried: transformers needs timm for it, or cannot build it from its defaults"
    recipes = sweep.recipes(source)
    if refusal := next(filter(None, (sweep.refusal(source, recipe) for recipe in recipes)), None):
        return next((cell for words, cell in REFUSALS.items() if words in refusal), refusal)
    runs = [sweep.check(family, source, recipe, folder) for recipe in recipes]
    if any(done.metrics["serving"]["vllm"]["status"] == "no" for done in runs):
        return "Works, and `plan` says that vLLM cannot serve it"
    try:
        control = gap(serve, source, configs.auto_class(family).from_pretrained(source, dtype=torch.float32))
    except Exception:
        return "Works; CPU vLLM does not run the tiny source"
    if not control < SAME_SOURCE:
        return "Works; CPU vLLM differs from transformers on the tiny source"
    assert gap(serve, runs[0].checkpoint, quantize.load(runs[0].checkpoint)) < EQUAL
    return "Works, and vLLM serves the same logits"


@torch.no_grad()
def gap(serve, folder, model):
    with stock_configs(), serve(folder, language_model_only=True) as engine:
        answers = engine.answer(PROMPTS, 2, score_prompts=True)
    ours = torch.cat([model(input_ids=answer.ids[None, :-1], use_cache=False).logits[0] for answer in answers])
    theirs = torch.cat([part for answer in answers for part in (answer.prompt_logprobs, answer.logprobs)])
    return (theirs - ours.log_softmax(-1)).abs().amax(-1).quantile(0.25).item()
