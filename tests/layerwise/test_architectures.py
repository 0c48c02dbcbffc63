"""Every architecture streams to the logits of stock transformers, and comes back from an export."""

import pytest
import torch

import quantize
from quantize.data import Batch
from quantize.engine.compute import Compute
from quantize.engine.logits import stream_logits
from quantize.engine.model.decoding import Decoder
from quantize.engine.model.resident import load_resident
from quantize.formats.registry import open_checkpoint
from quantize.formats.sources import open_source
from tests import tiny
from tests.families.sweep import round_in_place

CPU = torch.device("cpu")
NAMES = [*tiny.ARCHITECTURES, *tiny.UNLISTED]


def batches(name):
    texts = [{"input_ids": tiny.token_ids(2, 24)}, {"input_ids": tiny.token_ids(1, 9, seed=1)}]
    return [Batch("test", inputs) for inputs in [texts[0], *tiny.image_inputs(name), texts[1]]]


def streamed_logits(weights, samples):
    """Put together from two slices of each sample."""
    for batch, logits in zip(samples, stream_logits(weights, samples, Compute()), strict=True):
        rows = range(len(batch.inputs["input_ids"]))
        yield torch.stack([torch.cat([logits(row, slice(5)), logits(row, slice(5, None))]) for row in rows])


@pytest.mark.parametrize("name", NAMES)
def test_streamed_and_resident_logits_are_those_of_the_whole_model(name, model, monkeypatch):
    monkeypatch.setattr(
        "quantize.engine.logits.LOGITS_AT_ONCE", 20 * tiny.VOCAB
    )  # the first batch has more, and the last fewer
    stock, source, samples = tiny.stock(model(name)), open_source(str(model(name))), batches(name)
    resident = load_resident(source, CPU)
    for batch, streamed in zip(samples, streamed_logits(source, samples), strict=True):
        expected = stock(**batch.inputs).logits
        torch.testing.assert_close(streamed, expected, atol=2e-5, rtol=1e-4)
        torch.testing.assert_close(resident(**batch.inputs).logits, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_an_export_decodes_back_into_the_stock_model(name, model, own_model, run):
    done = run("nvfp4_w4a16", model(name), "recipe.serve=[]")
    source, written = open_source(str(model(name))), open_checkpoint(done.checkpoint).weights
    linear = {"attention", "linear_attention", "mlp", "routed_expert", "shared_expert"}
    assert set(written.packed) == {n for n, m in source.matrices.items() if m.role in linear and m.part == "text"}
    layers = {name for name, m in source.matrices.items() if m.layer is not None and m.name != m.tensor}
    assert all(source.matrices[name].role for name in layers)

    twin = own_model(name)
    tiny.edit(twin, lambda tensors: round_in_place(tensors, source, written, most_error=0.1))
    ids = tiny.token_ids()
    expected = tiny.stock(twin)(ids).logits
    torch.testing.assert_close(quantize.load(done.checkpoint)(ids).logits, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_activations_and_kv_are_calibrated_and_simulated_alike_when_streamed_and_loaded(name, model, run):
    done = run("fp8", model(name), "recipe.serve=[]", "recipe.kv_cache=fp8")
    written = open_checkpoint(done.checkpoint).weights
    assert done.manifest["kv_amax"] and all(0 < kv["keys"] < 100 for kv in done.manifest["kv_amax"].values())
    ids = tiny.token_ids()
    (streamed,) = streamed_logits(written, [Batch("test", {"input_ids": ids})])
    loaded, exact = quantize.load(done.checkpoint)(ids).logits, tiny.stock(model(name))(ids).logits
    assert (streamed - loaded).norm() < 0.01 * exact.norm() < (loaded - exact).norm() < 0.5 * exact.norm()


@pytest.mark.parametrize("holds_experts", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_prompts_decoded_together_get_the_logits_that_each_gets_alone(name, holds_experts, model):
    stock, prompts = tiny.stock(model(name)), [tiny.token_ids(1, length)[0].tolist() for length in (5, 12)]
    decoder = Decoder(load_resident(open_source(str(model(name))), CPU, holds_experts=holds_experts))
    together = [decoder(prompts), decoder([[7], [8]])]
    for row, prompt in enumerate(prompts):
        alone = stock(torch.tensor([[*prompt, 7 + row]])).logits[0, -2:]
        torch.testing.assert_close(torch.stack([logits[row] for logits in together]), alone, atol=1e-4, rtol=0)
    decoder.keep([1])
    last = stock(torch.tensor([[*prompts[1], 8, 9]])).logits[:, -1]
    torch.testing.assert_close(decoder([[9]]), last, atol=1e-4, rtol=0)


def test_scores_in_slices_are_those_of_whole_logits_that_the_model_caps(model, run, monkeypatch):
    source = model("gemma3", final_logit_softcapping=0.5)
    options = ("eval=quick", "eval.samples=5", "eval.seq_len=40", "eval.fixtures=false")
    whole = run("int4", source, *options).metrics["eval"]["scores"]
    monkeypatch.setattr("quantize.engine.passes.head._holds_the_same", lambda *_: False)
    for module in ("engine.logits", "evaluation.scores"):
        monkeypatch.setattr(f"quantize.{module}.LOGITS_AT_ONCE", 7 * tiny.VOCAB)
    monkeypatch.setattr("quantize.engine.passes.head._WEIGHTS_AT_ONCE", 50 * tiny.BASE["hidden_size"])
    sliced = run("int4", source, *options).metrics["eval"]["scores"]
    assert sliced["tokens"] == whole["tokens"]
    assert [sliced[key] for key in ("kl", "perplexity")] == pytest.approx([whole["kl"], whole["perplexity"]], rel=1e-3)
