"""A tensor that a custom module holds under several names."""

import json

import pytest
import torch
from torch import nn

import quantize
from quantize import CheckError, QuantizeError
from tests import tiny

NO_DATA = ["recipe.calibrator=mse"]
IDS = torch.arange(12).view(2, 6)


class Tied(nn.Module):
    def __init__(self, tie="parameter", seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.source, self.target = nn.Embedding(48, 32), nn.Embedding(48, 32)
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)
        self.head = nn.Linear(32, 48, bias=False)
        self.register_buffer("gain", torch.rand(32))
        self.register_buffer("same_gain", self.gain if tie else torch.rand(32))
        for module, other in ((self.target, self.source), (self.head, self.source), (self.second, self.first)):
            if tie == "parameter":
                module.weight = other.weight
            elif tie == "memory":
                module.weight.data = other.weight.data

    def forward(self, ids):
        return self.head(self.second(self.first(self.source(ids) * self.gain) + self.target(ids) * self.same_gain))


def on_meta(tie):
    with torch.device("meta"):
        return Tied(tie)


def close(loaded, model):
    return (loaded(IDS) - model(IDS)).norm() < 0.2 * model(IDS).norm()


@pytest.mark.parametrize("tie", ["parameter", "memory"])
def test_it_is_stored_once_and_tied_again_in_any_module(tmp_path, tie):
    model = Tied(tie)
    checkpoint = quantize.run("nvfp4_w4a16", model, out=tmp_path, overrides=NO_DATA).checkpoint
    packed = {f"first.{leaf}" for leaf in ("qweight", "scales_fp8", "scales_bf16")}
    assert set(tiny.tensors(checkpoint)) == {"source.weight", "gain", "first.bias", "second.bias", *packed}
    assert quantize.verify(checkpoint).ok
    for fresh in (Tied("parameter", seed=1), Tied(None, seed=1), on_meta("parameter"), on_meta(None)):
        loaded = quantize.load(checkpoint, into=fresh)
        assert loaded.head.weight is loaded.source.weight is loaded.target.weight and loaded.gain is loaded.same_gain
        assert loaded.first.parametrizations.weight[0] is loaded.second.parametrizations.weight[0]
        assert torch.equal(loaded.head.weight, model.head.weight) and close(loaded, model)


def test_a_quantized_head_leaves_its_table_exact(tmp_path):
    model, rule = Tied(), ["recipe.rules.head={roles:[lm_head],scheme:nvfp4_w4a16}"]
    checkpoint = quantize.run("nvfp4_w4a16", model, out=tmp_path, overrides=[*rule, *NO_DATA]).checkpoint
    assert {"head.qweight", "source.weight"} <= set(tiny.tensors(checkpoint))
    loaded = quantize.load(checkpoint, into=Tied(seed=1))
    assert loaded.source.weight is loaded.target.weight and torch.equal(loaded.source.weight, model.source.weight)
    assert not torch.equal(loaded.head.weight, model.head.weight) and close(loaded, model)


def test_a_module_that_ties_what_differs_is_refused(tmp_path):
    checkpoint = quantize.run("nvfp4_w4a16", Tied(None), out=tmp_path, overrides=NO_DATA).checkpoint
    assert not (checkpoint / "tied_weights.json").exists()
    with pytest.raises(QuantizeError, match=r"target.weight is tied to source.weight in the module"):
        quantize.load(checkpoint, into=Tied())


def test_a_tie_to_nothing_is_an_error(tmp_path):
    checkpoint = quantize.run("nvfp4_w4a16", Tied(), out=tmp_path, overrides=NO_DATA).checkpoint
    (checkpoint / "tied_weights.json").write_text(json.dumps({"head.weight": ["absent"]}))
    with pytest.raises(CheckError, match=r"tied_weights.json"):
        quantize.load(checkpoint, into=Tied())


def test_a_head_that_only_the_module_names_gets_its_quantized_table(model, run):
    rule = "recipe.rules.table={roles:[embedding],scheme:nvfp4_w4a16}"
    checkpoint = run("nvfp4_w4a16", model("llama", tie_word_embeddings=True), "export=state_dict", rule).checkpoint
    loaded = quantize.load(checkpoint, into=tiny.build("llama", tie_word_embeddings=True))
    assert torch.equal(loaded.lm_head.weight, loaded.model.embed_tokens.weight)
