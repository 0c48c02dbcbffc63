import json
import shutil

import pytest
import torch

import quantize
from quantize import data
from tests import tiny


@pytest.fixture(scope="module")
def checkpoint(model, run):
    return run("int4", model("llama")).checkpoint


@pytest.fixture
def lone(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "lone", ignore=shutil.ignore_patterns("manifest.json"))


def test_both_answers_are_greedy_and_part_at_the_first_token_that_differs(cli, checkpoint, model):
    prompt, encoder = "-1 + x=2?", data.Encoder(model("llama"))
    found = json.loads(cli("generate", checkpoint, prompt, "tokens=24", "--json")[1])
    ids, source = torch.tensor([encoder.prompt([{"role": "user", "content": prompt}])]), tiny.stock(model("llama"))
    theirs, ours = (
        one.generate(ids, do_sample=False, max_new_tokens=24)[0] for one in (source, quantize.load(checkpoint))
    )
    for who, tokens in (("source", theirs), ("checkpoint", ours)):
        assert (
            found[who]["content"] == encoder.tokenizer.decode(tokens[ids.shape[1] :], skip_special_tokens=True).strip()
        )
    at = int((theirs != ours).nonzero()[0])
    chances = source(theirs[None, :at]).logits[0, -1].softmax(-1)[torch.stack([theirs[at], ours[at]])].tolist()
    assert found["parting"]["token"] == at - ids.shape[1] + 1
    assert [found["parting"][who]["source_probability"] for who in ("source", "checkpoint")] == pytest.approx(
        chances, rel=1e-3
    )
    out = cli("generate", checkpoint, prompt, "tokens=24")[1]
    assert f"They part at token {found['parting']['token']}" in out and "checkpoint | " in out


def test_an_answer_that_the_source_finds_gibberish_is_implausible(cli, lone, own_model):
    source = own_model("llama")
    for folder, factor in ((source, 10), (lone, -10)):
        tiny.edit(folder, lambda tensors, factor=factor: tensors["lm_head.weight"].mul_(factor))
    assert "implausible" in cli("generate", lone, "Hello", f"model={source}", "tokens=4")[1]


def test_with_no_source_to_be_found_the_checkpoint_answers_alone(cli, lone):
    status, out, _ = cli("generate", lone, "Hello", "tokens=2")
    assert status == 0 and "checkpoint | " in out and "source | " not in out and "Add model=SOURCE" in out


def test_mistakes_exit_2(cli, checkpoint, model):
    for words, message in {
        (): "and then a prompt",
        ("model=x",): "and then a prompt",
        (" ",): "prompt is empty",
        ("two", "words"): "Put quotes around",
        ("q", "tokens=0"): "whole number",
        ("q", "tokens=2000"): "the model takes 1,024",
        ("q", f"model={model('llama', num_hidden_layers=1)}"): "Name its own source",
    }.items():
        status, out, error = cli("generate", checkpoint, *words)
        assert (status, out) == (2, "") and message in error
