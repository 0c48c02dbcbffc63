"""The shipped recipes as they are, and what `best` and the other defaults choose."""

import json

import pytest
import torch
from torch import nn
from transformers import AutoTokenizer

import quantize
from calibrators.formats import get_scheme
from calibrators.registry import get_chain
from quantize import QuantizeError
from quantize.config.files import load_recipe
from quantize.config.locations import RECIPES, shipped
from tests import tiny
from tests.source import releases

BEST = "recipe.calibrator=best"
FREE_OF_DATA = {"fp8_block", "fp8_block_plain", "fp8_dynamic", "gguf_f16", "gguf_q8_0", "mxfp8"}


def chains(plan):
    return {choice.chain.label for choice in plan.choices.values()}


def test_only_recipes_of_eight_bits_or_more_do_without_data(model):
    source = model("qwen3_moe", hidden_size=256, moe_intermediate_size=256, head_dim=64, norm_topk_prob=True)
    plans = {
        name: quantize.plan(name, source, overrides=["recipe.serve=[]"])
        for name in shipped(RECIPES)
        if "sinq" not in name
    }
    assert {name for name, plan in plans.items() if not plan.needs_data} == FREE_OF_DATA


# SINQ's column scales gain from data only where some inputs stand out, as a random model's do not.
@pytest.mark.parametrize("name", ["nvfp4", "nvfp4_moe", "nvfp4_w4a16", "int4", "int8", "fp8", "mxfp4", "mlx_4bit"])
def test_a_plain_recipe_has_the_size_of_its_simple_calibrator_and_less_error(name, model, run, tmp_path):
    source = model("qwen3_moe" if name == "nvfp4_moe" else "llama")
    text = tmp_path / "text.txt"
    text.write_text(
        "The same few words come again and again, so that a tiny model has something to be fitted to. " * 99
    )
    keys = (f"data={text}", "calib.samples=16", "calib.seq_len=64")
    (shipped_with,) = load_recipe(name).calibrator
    runs = run(name, source, f"recipe.calibrator={shipped_with}", *keys), run(name, source, *keys)
    ids = torch.tensor([AutoTokenizer.from_pretrained(source)(text.read_text())["input_ids"][:64]])
    exact = tiny.stock(source)(ids).logits
    plain, simple = ((quantize.load(done.checkpoint)(ids).logits - exact).norm().item() for done in runs)
    assert plain < simple
    assert runs[0].metrics["bits_per_weight"] == pytest.approx(runs[1].metrics["bits_per_weight"], rel=1e-3)
    assert not [warning for warning in runs[0].manifest["warnings"] if "admm in place of smooth" in warning]


def test_a_fit_in_fp8_leaves_a_fused_matrix_one_scale(model, run):
    done = run("fp8", model("llama"), BEST, "calib.samples=16")
    stored, modules = tiny.tensors(done.checkpoint), done.manifest["modules"]
    assert "admm" in {module["calibrator"] for module in modules.values()}
    for group in (("self_attn.q", "self_attn.k", "self_attn.v"), ("mlp.gate", "mlp.up")):
        assert len({stored[f"model.layers.1.{part}_proj.weight_scale"].item() for part in group}) == 1


def test_best_keeps_a_sources_codes_and_smooths_nothing_that_would_change_them(own_model, run, plan):
    source = own_model("llama")
    releases.release(source, releases.compressed_mxfp4, word="up_proj")
    releases.release(source, releases.compressed_mxfp4, word="gate_proj")
    assert chains(plan("nvfp4", source, BEST)) == {"mse", "smooth+admm"}
    modules = run("nvfp4", source, BEST).manifest["modules"]
    assert {module["calibrator"] for name, module in modules.items() if name.endswith(("gate_proj", "up_proj"))} == {
        "kept"
    }


@pytest.mark.parametrize(
    ("scheme", "label"),
    [
        ("nvfp4", "smooth+admm"),
        ("int8", "smooth+admm"),
        ("int", "admm"),
        ("fp8", "admm"),
        ("w4a8", "admm"),
        ("f16", "max"),
    ],
)
def test_best_smooths_only_activations_that_are_not_fp8(scheme, label):
    assert get_chain("best", get_scheme(scheme)).label == label


def test_gptq_is_damped_more_after_smooth_unless_told(model, plan):
    def damping(*keys):
        return {choice.chain.last.damping for choice in plan("nvfp4", model("llama"), *keys).choices.values()}

    assert damping("recipe.calibrator=gptq") == {0.1}
    assert damping("recipe.calibrator=[smooth,gptq]") == {0.3}
    assert damping("recipe.calibrator=[smooth,gptq]", "recipe.gptq.damping=0.1") == {0.1}


@pytest.mark.parametrize(
    ("keys", "has_powers"),
    [
        ((), True),
        (("hardware=h100",), True),
        (("hardware=l40s",), False),
        (("hardware=mi300x", "recipe.power_of_two_scales=true"), True),
    ],
)
def test_block_fp8_has_powers_of_two_only_where_deep_gemm_may_run(keys, has_powers, model, run):
    done = run("fp8_block_plain", model("llama", num_key_value_heads=4), *keys)
    scales = torch.cat([x.flatten() for name, x in tiny.tensors(done.checkpoint).items() if "scale_inv" in name])
    declared = json.loads((done.checkpoint / "config.json").read_text())["quantization_config"]
    assert bool((scales.frexp().mantissa == 0.5).all()) == ("scale_fmt" in declared) == has_powers
    assert "DeepGEMM" not in (done.checkpoint / "validation.json").read_text()


def test_a_model_that_cannot_be_calibrated_is_told_the_key_that_works(own_model, tmp_path):
    source = own_model("llama")
    for file in source.glob("tokenizer*"):
        file.unlink()
    module = nn.Sequential(nn.Linear(32, 32))
    for name, model, keys in (
        ("folder", source, []),
        ("module", module, ["recipe.rules.linear.roles=null", "recipe.rules.linear.names=['0']"]),
    ):
        with pytest.raises(QuantizeError, match=r"recipe\.calibrator=mse"):
            quantize.run("nvfp4_w4a16", model, out=tmp_path / name, overrides=[*keys, "eval=none"])
        keys += [
            "eval=none",
            "recipe.calibrator=mse",
            *(("export.state=false", "export.summary=false") if not keys else ()),
        ]
        assert quantize.run("nvfp4_w4a16", model, out=tmp_path / name, overrides=keys).checkpoint.is_dir()
