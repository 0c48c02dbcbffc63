"""What an earlier release wrote still opens, whole. The files under stored/ are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import quantize
from quantize.cli import main
from quantize.config.base import validate
from quantize.config.files import load_recipe
from quantize.config.settings import Settings

RUNS = sorted(path.parent for path in (Path(__file__).parent / "stored").glob("v*/*/run.json"))


def test_each_export_has_a_stored_run():
    assert {run.name for run in RUNS} == {"modelopt", "compressed_tensors", "mlx", "sinq", "state_dict"}


@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run.parent.name}/{run.name}")
def test_a_stored_run_verifies_loads_and_takes_new_scores(run, tmp_path):
    expected = json.loads((run.parent / "logits.json").read_text())[run.name]
    assert quantize.verify(run).ok
    logits = quantize.load(run)(torch.tensor([[40, 50, 60]])).logits[0, -1, :8]
    torch.testing.assert_close(logits, torch.tensor(expected), atol=2e-3, rtol=0)

    manifest = json.loads((run / "checkpoint/manifest.json").read_text())
    settings = validate(Settings, manifest["settings"] | {"recipe": manifest["recipe"]}, "manifest")
    if run.name == "modelopt":
        assert settings.recipe == load_recipe(str(run.parent / "recipe.yaml"))

    copy = shutil.copytree(run, tmp_path / "run")
    assert main(["eval", str(copy), f"model={run.parent / 'source'}", "eval.seq_len=16", "eval.fixtures=false"]) == 0
    assert json.loads((copy / "metrics.json").read_text())["eval"]["scores"]["kl"] > 0
