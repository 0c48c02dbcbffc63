"""A score is given only where it means something, and a ruinous one fails the command."""

import ctypes
import json
import os
import shutil
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file, save_file

import quantize
from quantize.evaluation.lineage import foreign_tensors
from quantize.formats.registry import open_checkpoint
from quantize.formats.sources import open_source
from quantize.report import charts
from tests import tiny

SCORING = ("eval.samples=10", "eval.seq_len=16")
QUICK = (*SCORING, "eval.fixtures=false", "eval.losses=false")
TWO_BITS = "export: mlx\nrules: {all: {roles: [attention, mlp], scheme: int, bits: 2, group_size: 128}}"
POOLING = [
    {"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"},
    {"idx": 1, "name": "1", "path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
]


@pytest.fixture(autouse=True)
def _undrawn(monkeypatch):
    for chart in ("error_map", "run_scores", "front"):
        monkeypatch.setattr(charts, chart, lambda *_: "data:,")


@pytest.fixture
def fragile(own_model, tmp_path):
    """The settings of a run that ruins its model, whose sharp predictions do not survive two bits."""
    source = own_model("llama")
    tiny.edit(source, lambda tensors: tensors["lm_head.weight"].mul_(40))
    (tmp_path / "two_bits.yaml").write_text(TWO_BITS)
    return f"recipe={tmp_path / 'two_bits.yaml'}", f"model={source}", *QUICK


def test_a_ruined_model_exits_1_says_so_first_and_keeps_its_files(cli, fragile, tmp_path):
    for _ in ("made", "asked for again"):
        status, out, error = cli(*fragile, "out=run")
        assert status == 1 and "ruined" in out.splitlines()[0] and "Checks    passed" not in out
        assert "eval.max_kl" in error and "run/checkpoint" in error
    assert json.loads((tmp_path / "run/metrics.json").read_text())["eval"]["scores"]["kl"] > 2
    card = (tmp_path / "run/checkpoint/README.md").read_text()
    assert "ruined" in card.split("---\n")[2].strip().splitlines()[0]
    assert "ruined" in (tmp_path / "run/report.html").read_text().partition("</h2>")[0]
    status, out, _ = cli("eval", "run", *QUICK)
    assert status == 1 and "ruined" in out.splitlines()[0]
    with pytest.raises(quantize.CheckError, match="ruined"):
        quantize.run(fragile[0].partition("=")[2], out=tmp_path / "run", overrides=fragile[1:])
    assert cli(*fragile, "out=run", "eval.max_kl=1000")[0] == 0
    assert "ruined" not in (tmp_path / "run/checkpoint/README.md").read_text()


def test_a_ruined_run_fails_its_sweep_and_stays_in_the_table(cli, fragile, tmp_path):
    status, out, _ = cli("-m", *fragile, "recipe.rules.all.bits=2,8", "out=sweep")
    assert status == 1 and "ruined" in out
    assert len((tmp_path / "sweep/comparison.csv").read_text().splitlines()) == 3


def test_logits_that_are_not_finite_exit_1(cli, own_model):
    source = own_model("llama")
    tiny.edit(source, lambda tensors: [tensors[name].fill_(1e30) for name in ("model.norm.weight", "lm_head.weight")])
    status, out, _ = cli("recipe=fp8_dynamic", f"model={source}", *QUICK, "out=run")
    assert status == 1 and "not finite" in out.splitlines()[0]


@pytest.fixture(scope="module")
def ours(run, model):
    return run("fp8_dynamic", model("llama")).checkpoint


def anonymous(checkpoint, folder):
    """A copy, as another tool would have published it."""
    shutil.copytree(checkpoint, folder, ignore=shutil.ignore_patterns("manifest.json"))
    return folder


@pytest.mark.parametrize("command", ["eval", "compare"])
def test_the_right_weights_with_another_tokenizer_are_refused(cli, ours, model, tmp_path, command):
    def swap(tokenizer):
        vocabulary = tokenizer["model"]["vocab"]
        vocabulary["a"], vocabulary["e"] = vocabulary["e"], vocabulary["a"]

    theirs = anonymous(ours, tmp_path / "theirs")
    tiny.edit_json(theirs / "tokenizer.json", swap)
    status, out, error = cli(command, theirs, f"model={model('llama')}", *SCORING)
    assert (status, out) == (2, "") and "do not tokenize alike" in error


def test_a_checkpoint_of_other_weights_gets_no_verdict(cli, ours, run, model, own_model, tmp_path):
    tuned = own_model("llama")
    tiny.edit(tuned, lambda tensors: [tensor.mul_(1.02) for tensor in tensors.values()])
    theirs = anonymous(run("int4", tuned).checkpoint, tmp_path / "theirs")
    result = json.loads(cli("compare", ours, theirs, f"model={model('llama')}", *SCORING, "--json")[1])
    assert [pair["verdict"] for pair in result["pairs"]] == ["another model"]
    assert [warning for warning in result["warnings"] if f"{theirs} is another model" in warning]
    assert "is another model" in cli("eval", theirs, f"model={model('llama')}", *QUICK)[1]


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        *(("llama", recipe) for recipe in ("int4_awq", "int8", "gguf_q8_0", "mlx_4bit", "sinq_4bit")),
        ("qwen2", "int4_awq"),
        ("gemma3", "int4_awq"),
        ("gemma3", "gguf_q8_0"),
        ("qwen3_moe", "int4_awq"),
        ("qwen3_5_moe", "mlx_4bit"),
    ],
)
def test_rescaled_and_converted_checkpoints_count_as_their_sources(run, model, family, recipe):
    source = model(family, query_pre_attn_scalar=32, num_hidden_layers=6) if family == "gemma3" else model(family)
    assert foreign_tensors(open_source(str(source)), open_checkpoint(run(recipe, source).checkpoint).weights) == []


@pytest.mark.parametrize(
    "name", ["model.embed_tokens.weight", "model.norm.weight", "model.layers.1.input_layernorm.weight"]
)
def test_one_tensor_that_training_moved_shows_another_model(ours, model, tmp_path, name):
    (shard,) = anonymous(ours, tmp_path / "theirs").glob("*.safetensors")
    tensors = load_file(shard)
    noise = torch.randn(tensors[name].shape, generator=torch.Generator().manual_seed(0))
    save_file(tensors | {name: (tensors[name] * (1 + 0.01 * noise)).to(tensors[name].dtype)}, shard)
    assert foreign_tensors(open_source(str(model("llama"))), open_checkpoint(shard.parent).weights) == [name]


@pytest.mark.parametrize("kind", ["embedder", "Qwen3ForSequenceClassification", "Qwen3Model"])
def test_a_model_with_no_next_token_head_gets_no_kl(cli, own_model, tmp_path, kind):
    source = own_model("qwen3", tie_word_embeddings=True)
    if kind == "embedder":
        (source / "modules.json").write_text(json.dumps(POOLING))
    else:
        tiny.edit_json(source / "config.json", lambda config: config.update(architectures=[kind]))
    status, out, _ = cli("recipe=fp8_dynamic", f"model={source}", "out=run")
    assert status == 0 and "does not predict the next token" in out and "To score it" not in out
    assert json.loads((tmp_path / "run/metrics.json").read_text())["eval"] is None
    for command in (
        ("eval", "run"),
        ("compare", "run", f"model={source}"),
        ("generate", "run", "Hello"),
        ("recipe=fp8_dynamic", f"model={source}", "eval.max_kl=1"),
        ("recipe=int4_gptq", f"model={source}", "data=self"),
    ):
        status, _, error = cli(*command)
        assert status == 2 and "needs a model that predicts the next token" in error, command


@contextmanager
def permissions_enforced():
    """Root may write anywhere, until it sets aside that capability of Linux."""
    if os.geteuid():
        yield
        return
    libc, header, sets = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    effective, dac_override = sets[0], 1 << 1
    sets[0] = effective & ~dac_override
    assert libc.capset(header, sets) == 0
    try:
        yield
    finally:
        sets[0] = effective
        libc.capset(header, sets)


def test_a_read_only_run_is_scored_and_left_as_it_is(cli, ours, tmp_path):
    run = shutil.copytree(ours.parent, tmp_path / "run")
    before = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    for path in (run, *run.rglob("*")):
        path.chmod(0o555)
    with permissions_enforced():
        status, out, _ = cli("eval", run, *QUICK)
    assert status == 0 and "KL" in out and "read-only" in out
    assert before == {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
