"""What `descent` is told of a layer, beside the same quantities taken from whole models."""

import pytest
import torch

import quantize
from quantize.engine.methods import guiding
from tests import tiny
from tests.formats import gguf_models
from tests.layerwise.test_fitting import ENOUGH, miss


@pytest.fixture
def guides(monkeypatch):
    found, measure = {}, guiding.measure

    def keep(*arguments):
        stats, own = measure(*arguments)
        found.update({matrix.name: guide for matrix, guide in own.items()})
        return stats, own

    monkeypatch.setattr(guiding, "measure", keep)
    return found


@pytest.mark.parametrize(
    ("name", "recipe", "with_residual"),
    [
        ("llama", "nvfp4", {"down_proj"}),
        ("gpt2", "nvfp4_w4a16", {"c_proj"}),
        ("gemma3", "int4", set()),  # a norm follows
        ("granitemoe", "nvfp4", set()),
        ("deepseek_v3", "nvfp4_w4a16", {"down_proj"}),
    ],
)
def test_best_brings_a_model_nearer_its_source_and_records_its_chain(model, run, guides, name, recipe, with_residual):
    best, plain = (run(recipe, model(name), *ENOUGH, f"recipe.calibrator={one}") for one in ("best", "mse"))
    assert miss(best, model(name)) < miss(plain, model(name))
    used = [module["calibrator"] for module in best.manifest["modules"].values()]
    assert sum(label.endswith("admm") for label in used) > 0.6 * len(used)
    assert ("smooth+admm" in used) == (recipe == "nvfp4")
    assert {key.split(".")[-1] for key, guide in guides.items() if guide.residual is not None} == with_residual
    sensitive = {key.split(".")[-1] for key, guide in guides.items() if guide.sensitivity is not None}
    assert sensitive and not sensitive & {"o_proj", "c_proj", "up_proj", "down_proj"}


def test_the_guides_are_those_of_the_checkpoint_and_its_source(model, run, guides, monkeypatch):
    monkeypatch.setattr(guiding, "levels", lambda x, usual: x.new_ones(len(x), 1))
    source, layer = model("llama"), "model.layers.1"
    done = run("nvfp4_w4a16", source, "calib.samples=128", "calib.seq_len=16", "recipe.calibrator=best")
    ids, seen = torch.cat(list(tiny.tensors(done.checkpoint.parent).values())).long(), []
    stock = tiny.stock(source)
    for one in (stock, quantize.load(done.checkpoint)):
        for part in ("post_attention_layernorm", "mlp.down_proj"):
            module = one.get_submodule(f"{layer}.{part}")
            module.register_forward_pre_hook(lambda _, args: seen.append(args[0].detach().flatten(0, 1)))
        one(ids)
    exact, _, ours, x = seen
    expected, (fitted, held_out) = (exact - ours).T @ x / len(x), guides[f"{layer}.mlp.down_proj"].residual
    assert (fitted.lerp(held_out, 1 / 8) - expected).norm() < 0.01 * expected.norm()

    # An error in a head's values goes through its columns of o_proj. The guide is a noisy sample; chance gives 0.03.
    found = guides[f"{layer}.self_attn.v_proj"].sensitivity
    weight = stock.get_submodule(f"{layer}.self_attn.o_proj").weight.detach()
    by_head = weight.T.reshape(len(found), -1, found.shape[1], len(weight))
    expected = (by_head @ by_head.mT).sum(1)
    assert torch.cosine_similarity(found.tril(-1).flatten(), expected.tril(-1).flatten(), dim=0) > 0.4


@pytest.mark.slow
@pytest.mark.parametrize("name", tiny.ARCHITECTURES)
def test_every_family_can_be_probed(model, run, guides, name):
    few = (
        "calib.samples=8",
        "calib.seq_len=64",
        "recipe.serve=[]",
        "recipe.rules.linear.roles=[attention,mlp,shared_expert]",
    )
    done = run("nvfp4_w4a16", model(name), *few, "recipe.calibrator=best")
    assert any(guide.sensitivity is not None for guide in guides.values())
    assert max(module["error"] for module in done.manifest["modules"].values()) < 0.5


def test_a_gguf_type_whose_columns_are_reordered_is_fitted(tmp_path, run):
    source = gguf_models.save(tmp_path / "source", "qwen3_5")
    modules = run("gguf_iq4_nl", source, *ENOUGH[:2], "recipe.calibrator=best").manifest["modules"]
    reordered = [module for name, module in modules.items() if name.endswith("out_proj")]
    assert reordered and all(module["calibrator"] == "admm" and module["error"] < 0.3 for module in reordered)
