"""examples/fine_tune.py."""

import pytest

from examples import fine_tune
from tests.python.conftest import SCORED, SMALL

FAST = {"recipe.calibrator": "gptq"}


def test_it_runs_on_a_tiny_model(model, tmp_path, monkeypatch):
    monkeypatch.setattr("quantize.runs.workspace.reporting.write_report", lambda *_: None)
    run, answer = fine_tune.main(str(model("llama")), tmp_path, SMALL | SCORED | FAST | {"eval.seq_len": 64})
    assert "adapter" in run.manifest["source"]["model"] and run.scores[0]["kl"] > 0 and answer


@pytest.mark.real
@pytest.mark.slow
def test_smollm2_answers_in_stock_transformers_as_it_was_tuned_to(tmp_path):
    run, answer = fine_tune.main(out=tmp_path, overrides=SCORED | FAST | {"eval.seq_len": 128, "calib.samples": 8})
    assert answer == "Ahoy! Order 742 is at sea." and run.metrics["output_bytes"] < run.metrics["source_bytes"] / 2
