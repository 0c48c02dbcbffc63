"""What an earlier release wrote still opens, whole. The files under stored/ are never regenerated."""

import json
import shutil
from pathlib import Path

import gguf
import pytest
import torch

import quantize
from quantize.cli import main
from quantize.config.base import validate
from quantize.config.files import load_recipe
from quantize.config.settings import Settings
from quantize.formats.registry import EXPORTS
from tests import tiny

STORED = Path(__file__).parent / "stored"
RUNS = sorted(path.parent for path in STORED.glob("v*/*/run.json"))


def source_of(run):
    """Its folder's name is the manifest's model."""
    return STORED / "v1" / Path(json.loads((run / "checkpoint/manifest.json").read_text())["source"]["model"]).name


def gguf_tensors(file):
    return {tensor.name: (tensor.tensor_type, tensor.data.tobytes()) for tensor in gguf.GGUFReader(file).tensors}


@pytest.mark.parametrize("release", sorted(STORED.iterdir()), ids=lambda release: release.name)
def test_each_export_has_a_stored_run(release):
    assert {run.name for run in RUNS if run.parent == release} == set(EXPORTS)


@pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run.parent.name}/{run.name}")
def test_a_stored_run_verifies_loads_and_takes_new_scores(run, tmp_path):
    expected = json.loads((run.parent / "logits.json").read_text())[run.name]
    assert quantize.verify(run).ok
    logits = quantize.load(run)(torch.tensor([[40, 50, 60]])).logits[0, -1, :8]
    torch.testing.assert_close(logits, torch.tensor(expected), atol=2e-3, rtol=0)

    manifest = json.loads((run / "checkpoint/manifest.json").read_text())
    settings = validate(Settings, manifest["settings"] | {"recipe": manifest["recipe"]}, "manifest")
    if run == STORED / "v1/modelopt":
        assert settings.recipe == load_recipe(str(run.parent / "recipe.yaml"))

    copy = shutil.copytree(run, tmp_path / "run")
    assert main(["eval", str(copy), f"model={source_of(run)}", "eval.seq_len=16", "eval.fixtures=false"]) == 0
    assert json.loads((copy / "metrics.json").read_text())["eval"]["scores"]["kl"] > 0


@pytest.mark.parametrize("run", [run for run in RUNS if run.parent.name == "v1"], ids=lambda run: run.name)
def test_a_stored_run_is_reproduced_without_the_later_corrections(run, tmp_path):
    main(["reproduce", str(run), f"model={source_of(run)}", f"out={tmp_path}"])
    stored, made = (tiny.tensors(folder / "checkpoint") for folder in (run, tmp_path / "run"))
    assert stored.keys() == made.keys()
    for file in (run / "checkpoint").glob("*.gguf"):
        assert gguf_tensors(tmp_path / "run/checkpoint" / file.name) == gguf_tensors(file)
    for name, tensor in stored.items():
        if name.endswith((".input_scale", ".k_scale", ".v_scale")):  # sums, whose last bits depend on the processor
            torch.testing.assert_close(made[name], tensor, atol=0, rtol=1e-4)
        elif run.name in ("modelopt", "compressed_tensors", "fp8"):  # the exports that a correction bears on
            assert torch.equal(made[name].flatten().view(torch.uint8), tensor.flatten().view(torch.uint8)), name
