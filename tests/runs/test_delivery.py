"""A verified checkpoint outlives whatever befalls its scoring, and every score and verdict is kept."""

import json
import os
import subprocess
import sys

import pytest

import quantize
from quantize import CheckError
from quantize.cli import main
from quantize.report import charts
from tests.conftest import NO_STATE, SMALL

SCORING = ("eval=quick", "eval.samples=2", "eval.seq_len=16", "eval.fixtures=false")
STAGES = ["quantize.runs.scoring.scorer.measure", "quantize.runs.scoring.scorer.answer_fixtures"]
DRAWING = "quantize.runs.workspace.reporting.write_report"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def again(model, out, monkeypatch):
    for chart in ("error_map", "run_scores"):
        monkeypatch.setattr(charts, chart, lambda *_: "data:,")
    options = [*SMALL, *NO_STATE, *SCORING]
    return lambda *more: quantize.run("nvfp4_w4a16", model("llama"), out=out, overrides=[*options, *more])


def fail(monkeypatch, target, error):
    def raising(*args, **kwargs):
        raise error

    monkeypatch.setattr(target, raising)


def metrics(folder):
    return json.loads((folder / "metrics.json").read_text())


@pytest.mark.slow
def test_a_kill_at_any_time_after_verification_costs_only_the_scoring(model, tmp_path):
    case = {"recipe": "nvfp4_w4a16", "model": str(model("llama")), "overrides": [*SMALL, *NO_STATE, *SCORING]}
    command = [sys.executable, "-m", "tests.runs.late_killer", json.dumps(case), tmp_path]
    output = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=subprocess.PIPE, check=True)
    results = json.loads(output.stdout)
    assert [result for result in results if not all(result["checks"].values())] == []
    assert {result["was_scored"] for result in results} == {False, True}


@pytest.mark.parametrize("stage", [*STAGES, DRAWING])
def test_running_out_of_memory_leaves_a_whole_folder_that_the_same_command_completes(again, out, monkeypatch, stage):
    with monkeypatch.context() as patch:
        fail(patch, stage, MemoryError())
        first = again("eval.fixtures=true")
    assert quantize.verify(out).ok and (out / "checkpoint/README.md").is_file()
    assert any("Scoring failed (MemoryError" in note for note in first.metrics["warnings"]) == (stage != DRAWING)
    fail(monkeypatch, "quantize.runs.running.quantize", AssertionError("quantized again"))
    done = again("eval.fixtures=true")
    assert len(done.metrics["eval"]["fixtures"]) == 8 and (out / "report.html").is_file()
    assert not any("Scoring failed" in note for note in done.metrics["warnings"])


def test_overwrite_goes_on_with_a_run_that_was_cut_short_and_redoes_a_whole_one(again, out, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        fail(patch, STAGES[0], KeyboardInterrupt())
        again("overwrite=true")
    fail(monkeypatch, "quantize.runs.running.quantize", AssertionError("quantized again"))
    assert again("overwrite=true").metrics["eval"]["scores"]["kl"] > 0
    with pytest.raises(AssertionError, match="quantized again"):
        again("overwrite=true")


@pytest.mark.parametrize(("error", "raised"), [(KeyboardInterrupt, KeyboardInterrupt), (MemoryError, CheckError)])
def test_with_a_limit_an_unscored_checkpoint_is_withheld_and_its_layers_kept(again, out, monkeypatch, error, raised):
    with monkeypatch.context() as patch, pytest.raises(raised):
        fail(patch, STAGES[0], error())
        again("eval.max_kl=10")
    assert not (out / "checkpoint").exists()
    done = again("eval.max_kl=10")
    assert done.manifest["resumed_layers"] == 2 and done.metrics["eval"]["max_kl"] == {"limit": 10, "passed": True}


def assert_records_the_failure(out):
    assert metrics(out)["eval"]["max_kl"] == {"limit": 1e-9, "passed": False}
    for file in ("quantize.log", "report.html"):
        assert "above eval.max_kl=1e-09" in (out / file).read_text(), file


def test_a_run_over_its_limit_says_so_in_its_log_metrics_and_report(again, out):
    with pytest.raises(CheckError, match=r"above eval.max_kl=1e-09. The checkpoint is withheld"):
        again("eval.max_kl=1e-9")
    assert not (out / "checkpoint").exists()
    assert_records_the_failure(out)
    done = again()
    assert done.manifest["resumed_layers"] == 2 and "max_kl" not in done.metrics["eval"]


@pytest.mark.parametrize("command", ["eval", "run"])
def test_so_does_a_later_check_against_a_limit(again, out, command):
    again()
    if command == "eval":
        assert main(["eval", str(out), *SCORING, "eval.max_kl=1e-9"]) == 1
    else:
        with pytest.raises(CheckError, match=r"above eval.max_kl"):
            again("eval.max_kl=1e-9")
    assert_records_the_failure(out)


def test_scores_on_other_text_are_kept_each_with_its_data(again, out, tmp_path):
    again()
    for name, words in (
        ("first", "one kind of text "),
        ("second", "quite another sort "),
        ("first", "one kind of text "),
    ):
        (tmp_path / f"{name}.txt").write_text(words * 5)
        assert main(["eval", str(out), *SCORING, f"eval.data={tmp_path / name}.txt"]) == 0
    results = [*metrics(out)["earlier_evals"], metrics(out)["eval"]]
    assert [one["settings"]["data"] for one in results] == [None, *(f"{tmp_path / n}.txt" for n in ("second", "first"))]
    assert len({one["data"]["sha256"] for one in results}) == len({one["scores"]["kl"] for one in results}) == 3
    card, report = ((out / file).read_text() for file in ("checkpoint/README.md", "report.html"))
    assert all(f"{one['scores']['kl']:.4f}" in page for one in results for page in (card, report))
    assert all(f"tokens of {text}" in report for text in ("first.txt", "second.txt", "the built-in scoring text"))
    assert card.count("tokens of private text") == 2 and "first.txt" not in card
