"""data=self."""

from itertools import islice
from unittest import mock

import pytest

from quantize import QuantizeError
from quantize.cli import main
from quantize.data.builtin import seeds
from quantize.runs.preparing import self_data as own_text

OWN = ("data=self", "recipe.calibrator=imatrix", "calib.samples=8")


def test_the_prompts_are_varied_and_follow_the_seed():
    first = list(islice(seeds.prompts(0), 2500))  # about what a million tokens take
    assert len(set(first)) > 1500 and not any("{" in prompt or "  " in prompt for prompt in first)
    assert first[:9] == list(islice(seeds.prompts(0), 9)) != list(islice(seeds.prompts(1), 9))


def test_the_source_writes_the_text_once_and_the_same_each_time(model, run, monkeypatch, tmp_path):
    def tokens(*more):
        return run("nvfp4_w4a16", model("llama"), *OWN, "calib.seq_len=96", *more).manifest["calibration"]

    first = tokens()
    task = first["tasks"]["self"]
    assert first["tokens"] == 8 * 96 and task["source"]["written_by"] == "source" and task["roles"]["assistant"] > 50
    with mock.patch.object(own_text, "TextGenerator", side_effect=AssertionError):
        assert tokens()["sha256"] == first["sha256"]
    monkeypatch.setenv("QUANTIZE_CACHE", str(tmp_path))
    assert tokens()["sha256"] == first["sha256"]


def test_a_source_that_does_not_fit_is_refused_by_the_plan(model, plan):
    with (
        mock.patch("quantize.runs.workspace.machine.bytes_to_hold", return_value=10**15),
        pytest.raises(QuantizeError, match="data=self holds the whole"),
    ):
        plan("nvfp4_w4a16", model("llama"), *OWN)


def test_it_cannot_be_shown_without_a_run(model, capsys):
    assert main(["data", "data=self", f"model={model('llama')}"]) == 2
    assert "only in a run" in capsys.readouterr().err


def test_the_plan_says_that_the_built_in_text_falls_short(model, plan):
    def notes(samples):
        keys = "data=builtin", f"calib.samples={samples}", "calib.seq_len=64"
        return " ".join(plan("nvfp4", model("llama"), *keys).warnings)

    assert "not the 1,048,576" in notes(16384) and "built-in" not in notes(32)
