import json
import math
import random
import re
import shutil

import pytest

from quantize.evaluation.paired import difference
from quantize.runs.scoring.comparing import judge
from tests import tiny
from tests.formats.test_foreign import pack

SMALL = ("eval.samples=10", "eval.seq_len=16")


@pytest.fixture(scope="module")
def runs(model, run):
    return [run(recipe, model("llama")).checkpoint.parent for recipe in ("mxfp8", "int4")]


def test_the_interval_is_students():
    found = difference([3, 5, 4, 8, 6, 7, 2, 5], [1] * 8, [1] * 8)
    reach = 2.3646 * 2 / math.sqrt(8)  # t for 7 degrees of freedom, and a standard deviation of 2
    assert found == pytest.approx({"mean": 4, "low": 4 - reach, "high": 4 + reach}, abs=1e-3)


def test_equally_good_checkpoints_get_a_verdict_one_time_in_twenty():
    draws, sizes = random.Random(0), [5, 50, 20] * 8
    sums = ([(size + draws.gauss(0, size**0.5)) for size in sizes] for _ in range(4000))
    verdicts = [judge((ours, sizes), (next(sums), sizes))["verdict"] for ours in sums]
    assert 0.03 < 1 - verdicts.count("too few tokens") / len(verdicts) < 0.08


def test_verdicts():
    def verdict(ours, theirs):
        return judge((ours, [1] * len(ours)), (theirs, [1] * len(ours)))["verdict"]

    spread = [float(at) for at in range(10)]
    worse = [value + 0.1 + 0.01 * (value % 2) for value in spread]  # far less than the spread, but on every sample
    assert [verdict(spread, other) for other in (worse, spread, spread[::-1], [math.nan] * 10)] == [
        *("yes", "no", "too few tokens", "yes")
    ]
    assert (verdict(worse, spread), verdict(spread[:7], worse[:7])) == ("no", "too few tokens")


def test_any_checkpoints_get_evals_scores_and_a_verdict(cli, runs, model, own_model, tmp_path):
    pack(theirs := own_model("llama"), "awq")
    before = (runs[0] / "metrics.json").read_bytes()
    status, out, _ = cli("compare", *runs, theirs, runs[0] / "checkpoint", f"model={model('llama')}", *SMALL, "--json")
    found = json.loads(out)
    assert status == 0 and [pair["verdict"] for pair in found["pairs"]] == ["yes", "yes", "no"]
    alone = json.loads(cli("eval", theirs, f"model={model('llama')}", *SMALL, "eval.fixtures=false", "--json")[1])
    ours, _, awq, _ = found["checkpoints"]
    assert (awq["format"], awq["scores"]) == ("awq", alone["scores"])
    assert found["pairs"][1]["kl_difference"]["mean"] == pytest.approx(ours["scores"]["kl"] - alone["scores"]["kl"])
    assert (runs[0] / "metrics.json").read_bytes() == before and not found["warnings"]


def test_each_texts_result_is_kept_and_names_stay_text(cli, runs, model, tmp_path):
    name = "<b>[red]\x1b"
    shutil.copytree(runs[1] / "checkpoint", tmp_path / name)
    (tmp_path / "mine.txt").write_text(" ".join(str(number**3) for number in range(60)))
    for text in ([], ["eval.data=mine.txt"], ["eval.data=mine.txt"]):
        status, out, _ = cli("compare", name, runs[0], f"model={model('llama')}", *SMALL, *text)
    assert status == 0 and r"Is <b>[red]\x1b closer" in out and "% smaller" in out
    (figures,) = re.findall(r": no\. Its KL minus the other's is (\S+) nats \(95% interval (\S+) to (\S+)\)", out)
    assert 0 < float(figures[1]) < float(figures[0]) < float(figures[2])
    assert out.count("(no)") == 2 and "of the built-in scoring text" in out
    page = (tmp_path / "outputs/scored/report.html").read_text()
    assert "<b>" not in page and page.count("Earlier, on") == 1


def test_tensors_that_the_scores_ignore_are_named(cli, model, own_model):
    pack(theirs := own_model("llama"), "gptq")
    biases = {"model.layers.0.mlp.up_proj.bias": 0, "model.layers.1.mlp.down_proj.bias": 1}
    tiny.edit(theirs, lambda t: t.update({name: t["model.norm.weight"] * factor for name, factor in biases.items()}))
    (warning,) = json.loads(cli("compare", theirs, f"model={model('llama')}", *SMALL, "--json")[1])["warnings"]
    assert "down_proj.bias" in warning and "up_proj" not in warning


def test_mistakes_exit_2_before_any_scoring(cli, runs, model, tmp_path, monkeypatch):
    monkeypatch.delattr("quantize.runs.scoring.comparing.measure")
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/scores.json").write_text("{}")
    for words, message in {
        (f"model={model('llama', num_hidden_layers=1)}",): "Name its own source",
        (model("llama"), "eval=quick"): "not a quantized checkpoint",
        ("eval.data=absent.txt",): "does not exist",
        ("eval.max_kl=1",): "does not take eval.max_kl",
        ("modle=x",): "Did you mean model",
        ("eval=quick", "out=taken"): "would replace",
        ("eval=quick", f"out={runs[0]}"): "belongs to one run",
    }.items():
        status, out, error = cli("compare", *runs, *words)
        assert (status, out) == (2, "") and message in error
