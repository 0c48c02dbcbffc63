"""The schemes of Hopper and its kin, through a whole run: sizes, reading back, and stock transformers."""

import json
import shutil

import pytest
import torch

import quantize
from quantize import QuantizeError
from quantize.cli import main
from quantize.inspection.reading import describe, find
from tests import tiny
from tests.formats.test_compressed_tensors import assert_matches

NO_ENGINE = "recipe.serve=[]"
LABELS = {
    "fp8_dynamic": "fp8_dynamic",
    "fp8_block_plain": "fp8_block",
    "int8": "int8",
    "int4_asym": "int4_asym/g32",
    "w4a8": "w4a8",
    "mxfp4_w4a4": "mxfp4_w4a4",
    "nvfp4_kv": "nvfp4",
}


@pytest.mark.parametrize("recipe", LABELS)
def test_it_is_planned_written_inspected_and_reproduced(recipe, model, run, plan, tmp_path):
    source, options = model("qwen3_moe"), (NO_ENGINE, "recipe.calibrator=max")
    checkpoint = run(recipe, source, *options).checkpoint
    assert sum(one.nbytes for one in tiny.tensors(checkpoint).values()) == plan(recipe, source, *options).output_bytes
    anyones = shutil.copytree(checkpoint, tmp_path / "anyones")
    (anyones / "manifest.json").unlink()
    for found in map(describe, map(find, (str(anyones), str(anyones / "validation.json")))):
        assert {storage.format for storage in found.modules.values()} == {LABELS[recipe]}
    assert describe(find(str(anyones))).kv_cache == ("nvfp4" if recipe == "nvfp4_kv" else "none")
    extras = ["calib.samples=5", "calib.seq_len=32", "export.state=false", "export.summary=false"]
    again = [str(anyones), f"model={source}", f"out={tmp_path / 'again'}", *extras * (recipe == "nvfp4_kv")]
    assert main(["reproduce", *again]) == 0
    made = tiny.tensors(tmp_path / "again/run/checkpoint")
    for name, tensor in tiny.tensors(checkpoint).items():
        if not name.endswith(("k_scale", "v_scale")):  # theirs are taken to have no headroom
            assert torch.equal(made[name].flatten().view(torch.uint8), tensor.flatten().view(torch.uint8)), name


@pytest.mark.parametrize("recipe", ["fp8_dynamic", "int4_asym"])
def test_stock_transformers_gives_the_logits_of_load(model, run, recipe):
    assert_matches(run(recipe, model("llama", torch.float32)), model("llama", torch.float32), tiny.token_ids())


def test_stock_transformers_decodes_plain_fp8_to_our_weights(model, run):
    checkpoint = run("fp8_block_plain", model("llama"), NO_ENGINE).checkpoint
    stock, ours = tiny.stock(checkpoint), quantize.load(checkpoint)
    for name in ("model.layers.0.self_attn.q_proj", "model.layers.1.mlp.down_proj", "lm_head"):
        assert torch.equal(stock.get_submodule(name).weight.float(), ours.get_submodule(name).weight)


def test_plain_fp8_declares_powers_of_two_only_if_it_has_them(model, run):
    for is_even in (True, False):
        done = run("fp8_block_plain", model("llama"), NO_ENGINE, f"recipe.power_of_two_scales={is_even}")
        section = json.loads((done.checkpoint / "config.json").read_text())["quantization_config"]
        scales = tiny.tensors(done.checkpoint)["model.layers.0.mlp.up_proj.weight_scale_inv"]
        assert ("scale_fmt" in section) == bool((scales.frexp().mantissa == 0.5).all()) == is_even


def test_verify_finds_a_plain_layer_that_plain_fp8_does_not_list(model, run):
    checkpoint = run("fp8_block_plain", model("llama"), NO_ENGINE, "recipe.rules.linear.roles=[mlp]").checkpoint
    (checkpoint / "manifest.json").unlink()
    name = "model.layers.1.self_attn.o_proj"
    tiny.edit_json(
        checkpoint / "config.json", lambda c: c["quantization_config"]["modules_to_not_convert"].remove(name)
    )
    assert any(error.startswith(f"{name}: not quantized") for error in quantize.verify(checkpoint).errors)


def test_an_nvfp4_cache_has_modelopts_config_and_costs_more_than_fp8(model, run):
    source, ids = model("llama"), tiny.token_ids()
    made = {kv: run("nvfp4_w4a16", source, f"recipe.kv_cache={kv}").checkpoint for kv in ("none", "fp8", "nvfp4")}
    exact, eight, four = (quantize.load(checkpoint)(ids).logits for checkpoint in made.values())
    assert (four - exact).norm() > 1.5 * (eight - exact).norm() > 0
    from modelopt.torch.export.convert_hf_config import convert_hf_quant_config_format

    side, inline = (json.loads((made["nvfp4"] / file).read_text()) for file in ("hf_quant_config.json", "config.json"))
    assert side["quantization"]["kv_cache_quant_algo"] == "NVFP4"
    assert inline["quantization_config"]["kv_cache_scheme"] == convert_hf_quant_config_format(side)["kv_cache_scheme"]


def test_a_given_input_range_needs_no_data(model, run):
    done = run("nvfp4", model("qwen3_moe"), "recipe.input_amax=2688")
    scales = [one.item() for name, one in tiny.tensors(done.checkpoint).items() if name.endswith("input_scale")]
    assert scales == [1.0] * len(done.manifest["modules"]) and done.manifest["calibration"] is None


@pytest.mark.parametrize(
    ("recipe", "family", "overrides", "message"),
    [
        ("fp8_dynamic", "llama", ["recipe.calibrator=hessian"], "a scale for each short block"),
        ("int4", "llama", ["recipe.calibrator=smooth"], "smooth is for rounded activations"),
        ("int8", "llama", ["recipe.calibrator=[awq,smooth,gptq]"], "only one of them"),
        ("int4_asym", "llama", ["recipe.calibrator=sinq"], "a layout of its own"),
        ("int4_asym", "llama", ["export=mlx"], "symmetric is for the compressed_tensors export"),
        ("int8", "llama", ["recipe.rules.linear.symmetric=false"], "symmetric belongs to scheme int"),
        ("w4a8", "qwen3_moe", [], "multiples of 256"),
        ("nvfp4_kv", "llama", ["export=compressed_tensors"], "rejects a 4-bit KV cache"),
        ("nvfp4_kv", "deepseek_v3", [], "not known for latent attention"),
        ("nvfp4_moe", "qwen3_moe", ["recipe.kv_cache=nvfp4"], "drops the scales of an NVFP4 cache"),
        ("int8", "llama", ["recipe.serve=[tensorrt_llm]"], "mistakes for FP8"),
        ("int8", "qwen3_moe", ["recipe.serve=[sglang]"], "int8 only outside experts"),
        ("fp8_block_plain", "llama", ["recipe.rules.linear.roles=[lm_head]"], "no embedding and no head"),
        ("int4", "llama", ["recipe.input_amax=1"], "no rule has one"),
    ],
)
def test_the_plan_says_why_not(plan, model, recipe, family, overrides, message):
    with pytest.raises(QuantizeError, match=message):
        plan(recipe, model(family), *overrides)
