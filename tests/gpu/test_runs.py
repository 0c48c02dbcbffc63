"""Whole runs of tiny models with device=cuda, beside the same with device=cpu."""

import pytest
import torch

import quantize
from quantize.formats.registry import open_checkpoint
from tests import tiny
from tests.calibrators.samples import assert_same_bytes


@pytest.mark.parametrize(
    ("name", "recipe", "calibrator"),
    [
        ("granitemoe", "nvfp4_moe", "max"),
        ("granitemoe", "nvfp4_moe", "mse"),
        ("granitemoe", "nvfp4", "[awq,gptq]"),
        ("llama", "mlx_4bit", "mse"),
        ("llama", "int4", "awq"),
        ("llama", "nvfp4_w4a16", "hessian"),
        ("llama", "nvfp4", "gptq"),
        ("llama", "sinq_4bit", "sinq"),
        ("llama", "sinq_4bit", "[awq,sinq]"),
    ],
)
def test_a_run_on_the_gpu_is_as_good_as_one_on_the_cpu(model, run, name, recipe, calibrator):
    source, options = model(name), (f"recipe.calibrator={calibrator}", "recipe.serve=[]", "calib.seq_len=128")
    here, there = (run(recipe, source, *options, f"device={device}") for device in ("cpu", "cuda"))
    assert there.manifest["machine"]["device"].startswith("cuda")

    ids = torch.randint(3, tiny.VOCAB, (8, 64), generator=torch.Generator().manual_seed(0))
    exact = tiny.stock(source)(ids).logits
    expected = (quantize.load(here.checkpoint)(ids).logits - exact).norm()
    actual = (quantize.load(there.checkpoint, device="cuda")(ids.cuda()).logits.cpu() - exact).norm()
    assert actual.item() == pytest.approx(expected.item(), rel=0.2)

    if calibrator in ("max", "mse"):
        ours, theirs = (open_checkpoint(str(done.checkpoint)).weights for done in (here, there))
        for module in here.manifest["modules"]:
            assert_same_bytes(ours.packed[module].read(), theirs.packed[module].read())


def test_scores_fixtures_and_the_quantizer_state_work_on_the_gpu(model, run):
    options = "eval=quick", "eval.samples=5", "eval.seq_len=64"
    here = run("nvfp4_moe", model("granitemoe"), *options, "device=cpu")
    there = run("nvfp4_moe", model("granitemoe"), *options, "device=cuda", state=True)
    assert there.metrics["warnings"] == here.metrics["warnings"]
    assert there.metrics["eval"]["scores"]["kl"] == pytest.approx(here.metrics["eval"]["scores"]["kl"], rel=0.2)
    assert (there.checkpoint.parent / "quantizer_state").is_dir()
