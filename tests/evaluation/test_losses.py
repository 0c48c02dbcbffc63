"""Tracing the KL to its groups. benchmarks/losses.py holds the estimates against ablations of a real model."""

import json
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from quantize.report import losses
from quantize.report.losses import print_losses
from quantize.report.run_page import write_report

SCORED = ("eval=quick", "eval.fixtures=false", "eval.samples=16", "eval.seq_len=64")
TENDER = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def tender(model, tmp_path_factory):
    """One matrix has a large weight in each block, on an input that is always zero: only its rounding suffers."""
    folder = shutil.copytree(model("llama"), tmp_path_factory.mktemp("tender") / "source")
    tensors = load_file(folder / "model.safetensors")
    tensors[TENDER.replace("down", "up")][::16] = 0
    tensors[TENDER][:, ::16] = 40 * tensors[TENDER].float().std().item()
    save_file(tensors, folder / "model.safetensors")
    return folder


def shares(done, side):
    return {(one["kind"], one["layer"]): one[side] for one in done.metrics["eval"]["losses"]["groups"]}


def test_the_group_at_fault_is_found_and_its_override_gains_what_it_says(tender, run, tmp_path):
    done = run("nvfp4_w4a16", tender, "recipe.calibrator=max", *SCORED)
    result, found = done.metrics["eval"], shares(done, "weights")
    assert max(found, key=found.get) == ("mlp: down_proj", 1)
    assert not any(shares(done, "activations").values())
    assert result["losses"]["estimated_kl"] == pytest.approx(result["scores"]["kl"], rel=0.3)
    best = result["losses"]["remedies"][0]
    mended = run("nvfp4_w4a16", tender, "recipe.calibrator=max", best["override"], *SCORED)
    assert 1 - mended.metrics["eval"]["scores"]["kl"] / result["scores"]["kl"] == pytest.approx(best["gain"], rel=1 / 3)
    assert mended.metrics["output_bytes"] - done.metrics["output_bytes"] == pytest.approx(best["bytes"], rel=0.2)
    write_report(tmp_path, *done.records, json.loads((done.checkpoint / "validation.json").read_text()))
    page = (tmp_path / "report.html").read_text()
    assert "100% from weights" in page and best["override"] in page and "beside known formats" in page
    assert "at best" not in page


@pytest.mark.parametrize("calibrator", ["gptq", "best"])
def test_an_override_for_a_fitted_matrix_keeps_the_fit_and_is_short(tender, run, plan, capsys, calibrator):
    named = f"recipe.calibrator={calibrator}"
    _, metrics = run("nvfp4_w4a16", tender, named, *SCORED).records
    assert metrics.eval.losses.remedies
    for remedy in metrics.eval.losses.remedies:
        raised = [c for c in plan("nvfp4_w4a16", tender, named, remedy.override).choices.values() if c.scheme.bits == 8]
        assert raised and all(choice.chain.last.follows_source for choice in raised)
        assert len(remedy.override) < 90
    print_losses(metrics.eval)
    assert "falls to about 0." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("recipe", "family", "more"),
    [
        ("nvfp4_moe", "qwen3_moe", ()),
        ("nvfp4", "llama", ("recipe.calibrator=[smooth,mse]",)),
        ("mlx_4bit", "llama", ()),
    ],
)
def test_the_shares_add_up_to_the_kl(recipe, family, more, model, run):
    done = run(recipe, model(family), *more, *SCORED)
    result = done.metrics["eval"]
    # Rounding also flips a tiny model's routers, which no gradient sees.
    assert result["losses"]["estimated_kl"] == pytest.approx(
        result["scores"]["kl"], rel=0.5 if "moe" in recipe else 0.25
    )
    assert sum(shares(done, "weights").values()) + sum(shares(done, "activations").values()) == pytest.approx(1, 1e-3)
    assert ("the KV cache" in losses.sides(done.records.metrics.eval.losses)) == (recipe == "nvfp4_moe")
    assert any(shares(done, "activations").values()) == (recipe != "mlx_4bit")


def test_a_model_without_gradients_is_still_scored_and_says_so(model, run):
    with mock.patch.object(torch.autograd, "grad", side_effect=RuntimeError("no derivative")):
        result = run("nvfp4_w4a16", model("llama"), *SCORED).metrics["eval"]
    assert result["scores"]["kl"] > 0 and "losses" not in result
    assert any("not traced" in warning and "no derivative" in warning for warning in result["warnings"])
    assert "losses" not in run("nvfp4_w4a16", model("llama"), *SCORED, "eval.losses=false").metrics["eval"]
