import io
import json
import sys

import pytest

from quantize.source.tensors import Stored
from tests.data.helpers import jsonl

ROW = {"system": "Be brief.", "prompt": "Why?\x1b[2J\nNote: forged", "chosen": "Because.", "rejected": "No idea."}


def test_it_shows_samples_roles_and_unused_text_and_reads_no_weight(cli, model, tmp_path, monkeypatch):
    monkeypatch.delattr(Stored, "read")
    words = ("data", f"data={jsonl(tmp_path / 'a.jsonl', [ROW])}", f"model={model('llama')}")
    status, out, _ = cli(*words)
    assert status == 0 and "assistant | Because.</s>" in out and "rejected (1 of 1 rows)" in out
    assert r"user | Why?\x1b[2J" in out and "| Note: forged" in out and "Experts" not in out
    found = json.loads(cli(*words, "--json")[1])
    roles = {"system": 9, "user": len(ROW["prompt"]), "assistant": 9, "template": len("system: user: assistant: ") + 2}
    assert found["tasks"]["data"]["roles"] == roles and sum(roles.values()) == found["tokens"]
    assert [path.name for path in tmp_path.iterdir()] == ["a.jsonl"]


def test_text_that_the_terminal_cannot_encode_is_spelled_out(cli, model, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "stdout", narrow := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert cli("data", f"data={jsonl(tmp_path / 'a.jsonl', ['café'])}", f"model={model('llama')}")[0] == 0
    assert rb"caf\xe9" in narrow.buffer.getvalue()


def test_it_draws_what_a_run_does(cli, model, run):
    keys = ("calib.samples=5", "calib.seq_len=32", "seed=3")
    found = json.loads(cli("data", f"model={model('llama')}", *keys, "show=0", "--json")[1])
    assert found["sha256"] == run("fp8", model("llama"), *keys).manifest["calibration"]["sha256"]
    assert found["shown"] == []


@pytest.mark.parametrize(("samples", "each", "enough"), [(1, 16, "no"), (2, 32, "doubtful"), (20, 320, "likely")])
def test_it_says_whether_the_tokens_can_reach_every_expert(cli, model, samples, each, enough):
    words = ("data", f"model={model('granitemoe')}", f"calib.samples={samples}", "calib.seq_len=32")
    reach = json.loads(cli(*words, "--json")[1])["experts"]
    assert (reach["tokens_for_each"], reach["enough"], reach["tokens_advised"]) == (each, enough, 640)
    assert f"4 in a layer, 2 for each token: {each} tokens each" in cli(*words)[1]


@pytest.mark.parametrize(
    ("words", "message"),
    [([], "Name the model"), (["model=x", "show=-1"], "show is a whole number"), (["model=x", "data=no"], "not known")],
)
def test_a_mistake_exits_2(cli, words, message):
    status, out, error = cli("data", *words)
    assert (status, out) == (2, "") and message in error
