"""The plan counts the calibration tokens that there really are."""

import json

import pytest

from quantize import data
from quantize.cli import main
from quantize.config.compose import run_settings
from quantize.runs.preparing.preparation import prepare

PROSE = " ".join(f"The tide of day {day} follows the moon." for day in range(200))


def job(source, *overrides):
    return prepare(run_settings([f"model={source}", "recipe=nvfp4", "calib.seq_len=256", *overrides]))


@pytest.mark.parametrize("text", [None, PROSE])
def test_the_estimate_is_near_what_a_run_draws(model, tmp_path, text):
    (tmp_path / "own.txt").write_text(PROSE)
    planned = job(model("llama"), "calib.samples=4096", f"data={tmp_path / 'own.txt' if text else 'builtin'}")
    settings = planned.settings
    drawn = data.calibration(settings.data, settings.calib, data.Encoder(model("llama")), seed=0)
    assert planned.calibration_tokens == pytest.approx(drawn.record["tokens"], rel=0.1)


def test_asking_for_more_than_there_is_costs_no_more_and_is_noted(model, monkeypatch, capsys):
    monkeypatch.setattr("quantize.engine.cost.timing.throughput", lambda kind, compute: 1e9)

    def planned(samples):
        words = ["plan", "--json", f"model={model('llama')}", "recipe=nvfp4", "calib.seq_len=256", "memory_limit=9GB"]
        assert main([*words, "data=builtin", f"calib.samples={samples}"]) == 0
        return json.loads(capsys.readouterr().out)

    few, many, more = planned(8), planned(4096), planned(8192)
    assert many["estimates"] == more["estimates"]
    assert few["estimates"]["seconds"]["calibrate"] < many["estimates"]["seconds"]["calibrate"]
    assert few["estimates"]["memory_bytes"] < many["estimates"]["memory_bytes"]
    assert "not the 1,048,576 that calibration asks for" in str(many["warnings"])
    assert "asks for" not in str(few["warnings"])


@pytest.mark.parametrize("given", ["data=production", "data=self", "data=long.txt", "data.path=elsewhere.txt"])
def test_data_that_is_remote_or_long_is_not_read(model, tmp_path, monkeypatch, given):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("quantize.runs.preparing.supply.pools", pytest.fail)
    (tmp_path / "long.txt").write_text(PROSE)
    assert job(model("llama"), "calib.samples=2", given).calibration_tokens == 512


def test_a_model_with_no_tokenizer_json_gets_a_typical_count(own_model):
    source = own_model("llama")
    (source / "tokenizer.json").unlink()
    assert job(source, "calib.samples=4096", "data=builtin").calibration_tokens == pytest.approx(51_000, rel=0.1)
