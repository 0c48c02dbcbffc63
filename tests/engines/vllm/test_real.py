"""vLLM on real models. Their depth magnifies float32 noise past any comparison of tokens, so KL is compared."""

import pytest
import torch

import quantize
from tests.engines.vllm import real

pytestmark = pytest.mark.real

MODELS = {"fp8": "HuggingFaceTB/SmolLM2-135M-Instruct", "nvfp4_moe": "ibm-granite/granite-3.1-1b-a400m-instruct"}
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
PROMPTS, PROMPT_LENGTH, DECODED = 16, 16, 32


def assert_within_noise(label, served, ours, resolution):
    """Compare two KLs sample by sample, which takes out the variance of the text.

    The noise must be too small to hide a relative difference of `resolution`.
    """
    difference = real.Estimate.of(served - ours)
    print(f"{label}: served {real.Estimate.of(served)}, ours {real.Estimate.of(ours)}, paired {difference}")
    noise = 4 * difference.error + 1e-6  # there is no error at all if float32 happens to tip no rounding
    assert abs(difference.mean) < noise < resolution * ours.mean()


@pytest.mark.parametrize("recipe", MODELS)
def test_it_generates_text_and_loses_what_our_own_model_loses(serve, shared, tmp_path, recipe):
    text = shared("data/wikitext2.test.txt")
    overrides = [*real.CALIBRATION, "eval=none", "export.state=false", "export.summary=false"]
    run = quantize.run(recipe, MODELS[recipe], out=tmp_path / "run", overrides=overrides)
    source = real.Source(MODELS[recipe], text)
    with serve(run.checkpoint, **real.ENGINE) as engine:
        served = source.served_kl(engine)
        answers = engine.answer(source.ids[:PROMPTS, :PROMPT_LENGTH], 1 + DECODED)
        question = engine.llm.get_tokenizer().apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
        (reply,) = engine.answer([question], 12)
    print(f"\n{recipe}: {reply.text!r}")
    assert "Paris" in reply.text

    model = quantize.load(run.checkpoint)
    ours = real.kl(source.logprobs, real.logprobs(model, source.ids))
    assert_within_noise("Prompts", served, ours, resolution=0.15)

    ids = torch.stack([answer.ids for answer in answers])
    expected, ours = (real.logprobs(one, ids)[:, -DECODED:] for one in (source.load(), model))
    served = [answer.logprobs[-DECODED:] for answer in answers]
    assert_within_noise("Decoding", real.kl(expected, served), real.kl(expected, ours), resolution=0.5)
