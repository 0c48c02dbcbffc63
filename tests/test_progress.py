"""Progress names the stage, out of how many, and the layer."""

import io
import re

import pytest
from rich.console import Console

from quantize import progress
from quantize.cli import main
from quantize.report.log_lines import log_to_stderr
from tests.conftest import NO_STATE, SMALL


@pytest.fixture(autouse=True)
def _a_line_for_every_step(monkeypatch):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)


def logged(capsys, source, out, *arguments):
    assert main([f"model={source}", f"out={out}", *SMALL, *NO_STATE, *arguments]) == 0
    return capsys.readouterr().err


def test_a_run_logs_each_stage_once_and_each_layer(model, tmp_path, capsys):
    scored = ("eval=quick", "eval.samples=5", "eval.seq_len=16", "eval.fixtures=false")
    log = logged(capsys, model("llama"), tmp_path, "recipe=fp8", *scored)
    stages = ["[1/5] Preparing", "[2/5] Quantizing", "[3/5] Writing", "[4/5] Verifying", "[5/5] Scoring"]
    assert [line for line in log.splitlines() if line in stages] == stages
    for stage in (r"\[2/5\] Calibrating and quantizing", r"\[5/5\] .*"):
        assert set(re.findall(rf"{stage}, layer (\d) of 2: \d+%, about", log)) == {"1", "2"}


def test_a_run_with_no_data_and_no_scores_has_four_stages(model, tmp_path, capsys):
    log = logged(capsys, model("llama"), tmp_path, "recipe=mxfp8")
    assert "[2/4] Quantizing, layer 2 of 2: " in log and "[4/4] Verifying" in log and "] Scoring" not in log


def test_a_terminal_gets_the_bar_and_its_log_gets_the_lines(monkeypatch, capsys, caplog):
    screen = io.StringIO()
    monkeypatch.setattr(progress, "Console", lambda stderr: Console(file=screen, force_terminal=True, width=120))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress.log, "handlers", [caplog.handler])
    stages = progress.Stages({"first": "First", "second": "Second"})
    with log_to_stderr(), stages.step("second"), progress.progress("Working", 4) as advance:
        progress.at_layer(2, 4)
        advance(3)
    assert "[2/2] Working, layer 3 of 4" in screen.getvalue()
    assert "[2/2] Working, layer 3 of 4: 75%, about" in caplog.text
    assert "about" not in screen.getvalue() + capsys.readouterr().err
