"""How often a model that is held in memory decodes its matrices, and what it gives token by token."""

from unittest import mock

import pytest
import torch

import quantize
from calibrators import Quantized
from quantize.config.compose import scoring_settings
from quantize.engine.model.decoding import Decoder
from quantize.engine.model.resident import load_resident
from quantize.formats.sources import open_source
from quantize.runs.scoring.generating import generate
from tests import tiny

MATRICES = 14


@pytest.fixture(scope="module")
def checkpoint(model, run):
    return run("nvfp4_w4a16", model("llama")).checkpoint


@pytest.fixture
def decodes():
    with mock.patch.object(Quantized, "dequantize", autospec=True, side_effect=Quantized.dequantize) as dequantize:
        yield dequantize


def test_a_loaded_model_decodes_each_matrix_once_if_there_is_room(checkpoint, decodes, monkeypatch, caplog):
    def logits_and_decodes():
        loaded = quantize.load(checkpoint)
        decodes.reset_mock()
        return [loaded(tiny.token_ids()).logits for _ in range(3)][-1], decodes.call_count

    kept, once = logits_and_decodes()
    monkeypatch.setattr("quantize.runs.workspace.machine.free_memory", lambda device: 1000)
    afresh, every_time = logits_and_decodes()
    assert (once, every_time) == (MATRICES, 3 * MATRICES) and torch.equal(kept, afresh)
    assert caplog.text.count("decoded at each use") == 1


def test_kept_matrices_follow_the_models_dtype_and_pass_gradients(checkpoint):
    loaded, ids = quantize.load(checkpoint), tiny.token_ids()
    with torch.inference_mode():
        logits = loaded(ids).logits
    embedded = loaded.get_input_embeddings()(ids).requires_grad_()
    loaded(inputs_embeds=embedded).logits.sum().backward()
    assert embedded.grad.any()
    torch.testing.assert_close(loaded.double()(ids).logits, logits.double(), atol=1e-4, rtol=0)


def test_generate_decodes_each_matrix_once(checkpoint, decodes):
    entry = generate(str(checkpoint), "Hello", scoring_settings([]), 6)
    assert entry["checkpoint"]["tokens"] > 1 and decodes.call_count == MATRICES


@pytest.mark.parametrize("family", ["llama", "gemma3", "deepseek_v3"])
def test_a_padded_batch_with_a_cache_gives_the_logits_of_whole_sequences(model, family):
    stock, (ids,) = tiny.stock(model(family)), tiny.token_ids(1, 14).tolist()
    step = Decoder(load_resident(open_source(str(model(family))), torch.device("cpu")))
    step([ids[:12], ids[:3]])
    step([ids[12:13], ids[3:4]])
    expected = stock(torch.tensor([ids])).logits[0, [13, 4]]
    torch.testing.assert_close(step([ids[13:], ids[4:5]]), expected, atol=1e-4, rtol=1e-4)
