"""`smooth` and `imatrix` in a model."""

import pytest
import torch

import quantize
from tests import tiny

LOUD = 30.0


def with_loud_channels(source):
    """The same function, but a few of each norm's outputs are large, and the weights that read them small."""

    def change(tensors):
        for name, tensor in tensors.items():
            if name.endswith("layernorm.weight"):
                tensor[::29] *= LOUD
            elif name.endswith(
                ("q_proj.weight", "k_proj.weight", "v_proj.weight", "gate_proj.weight", "up_proj.weight", "gate.weight")
            ):
                tensor[:, ::29] /= LOUD

    tiny.edit(source, change)
    return source


def damage(done, source):
    ids = tiny.token_ids(4, 32)
    return (quantize.load(done.checkpoint)(ids).logits - tiny.stock(source)(ids).logits).abs().median()


@pytest.mark.parametrize(("recipe", "family"), [("int8", "qwen3_moe"), ("nvfp4", "llama"), ("w4a8", "llama")])
def test_smoothing_undoes_the_harm_of_loud_channels(own_model, run, recipe, family):
    source = with_loud_channels(own_model(family, torch.float32))
    plain, smoothed = (
        run(recipe, source, "recipe.serve=[]", f"recipe.calibrator={name}") for name in ("mse", "smooth")
    )
    assert damage(smoothed, source) < 0.75 * damage(plain, source)
    assert smoothed.manifest["modules"]["model.layers.0.self_attn.q_proj"]["calibrator"] == "smooth"


def test_where_two_rules_share_an_input_the_manifest_says_whose_factors_it_got(own_model, run):
    source = with_loud_channels(own_model("deepseek_v3", torch.float32))
    recipe = "extends: int8\nserve: []\nrules: {experts: {roles: [routed_expert], scheme: int8, calibrator: awq}}"
    modules = run(recipe, source, "recipe.calibrator=smooth").manifest["modules"]
    assert modules["model.layers.1.mlp.shared_experts.up_proj"]["calibrator"] == "smooth"
    assert "whose factors smooth chose" in modules["model.layers.1.mlp.experts.0.up_proj"]["fallback"]


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_imatrix_spends_its_precision_on_the_channels_that_carry_the_signal(own_model, run, family):
    def loud_norms(tensors):
        for name in (name for name in tensors if name.endswith("layernorm.weight")):
            tensors[name][torch.arange(128) % 8 > 0] /= 10

    tiny.edit(source := own_model(family, torch.float32), loud_norms)
    plain, weighted = (run("nvfp4_w4a16", source, f"recipe.calibrator={name}") for name in ("mse", "imatrix"))
    assert damage(weighted, source) < 0.9 * damage(plain, source)
    assert {
        module["calibrator"] for module in weighted.manifest["modules"].values() if sum(module["tokens"].values()) >= 32
    } == {"imatrix"}
