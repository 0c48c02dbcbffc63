"""Our compressed-tensors export, in stock transformers."""

import pytest
import torch
import transformers

import quantize
from quantize import QuantizeError
from tests import tiny

MIXED = """
    rules:
      attention: {roles: [attention], scheme: int, bits: 8, group_size: 64}
      mlp: {roles: [mlp], scheme: nvfp4_w4a16}
      head: {roles: [lm_head], scheme: int}
"""
EXPORT = "export=compressed_tensors"


def stock_model(checkpoint):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())

    def widen(module, args):  # compressed-tensors decompresses 4-bit floats to bfloat16, whatever the model's dtype
        module.weight.data = module.weight.data.float()

    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(widen)
    return model.requires_grad_(False)


def assert_matches(done, source, ids):
    """Far closer to each other than to the source. What is left is the stock loader's rounding to bfloat16."""
    ours, exact = quantize.load(done.checkpoint)(ids).logits, tiny.stock(source)(ids).logits
    assert (stock_model(done.checkpoint)(ids).logits - ours).norm() < 0.05 * (ours - exact).norm()


@pytest.mark.parametrize("recipe", ["nvfp4_w4a16", "fp8", "mxfp4", "int4", "int4_awq", MIXED])
def test_stock_transformers_gives_the_logits_of_load(model, run, plan, recipe):
    source = model("llama")
    done = run(recipe, source, EXPORT, "recipe.serve=[]")
    assert_matches(done, source, tiny.token_ids())
    stored = sum(tensor.nbytes for tensor in tiny.tensors(done.checkpoint).values())
    assert stored == plan(recipe, source, EXPORT, "recipe.serve=[]").output_bytes


def test_stock_transformers_rounds_nvfp4_activations_as_load_does(model, run):
    """Layer by layer: through a whole model, the stock loader's bfloat16 weights would tip later roundings."""
    checkpoint = run("nvfp4", model("llama"), EXPORT).checkpoint
    stock, ours, seen = stock_model(checkpoint), quantize.load(checkpoint), []
    for name in ("model.layers.0.self_attn.k_proj", "model.layers.1.mlp.down_proj"):
        stock.get_submodule(name).register_forward_hook(lambda _, args, y, name=name: seen.append((name, args[0], y)))
    with torch.no_grad():
        stock(tiny.token_ids())
    assert len(seen) == 2
    for name, x, y in seen:
        layer = ours.get_submodule(name)
        assert (layer(x) - y).norm() < 0.1 * (x @ layer.weight.T - y).norm()


def test_stock_transformers_uses_our_kv_scales(model, run):
    done = run("int4", model("llama"), "recipe.kv_cache=fp8")
    assert "model.layers.0.self_attn.k_scale" in tiny.tensors(done.checkpoint)
    assert_matches(done, model("llama"), tiny.token_ids())


def test_both_exports_hold_the_same_model(model, run):
    first, second = (run("nvfp4_moe", model("granitemoe"), "recipe.kv_cache=fp8", *o) for o in ([], [EXPORT]))
    logits = [quantize.load(done.checkpoint)(tiny.token_ids(1, 4)).logits for done in (first, second)]
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)
    assert any("makes stock transformers refuse this checkpoint" in warning for warning in second.manifest["warnings"])


@pytest.mark.parametrize(
    ("recipe", "override", "message"),
    [
        ("mxfp8", EXPORT, "but not mxfp8"),
        ("int4", "recipe.rules.linear.bits=3", "4 or 8 bits"),
        ("int4", "recipe.kv_cache=fp8_cast", "expect KV scales"),
        ("int4", "export.config_style=flat", "does not apply"),
    ],
)
def test_what_the_format_cannot_store_is_refused(plan, model, recipe, override, message):
    with pytest.raises(QuantizeError, match=message):
        plan(recipe, model("llama"), override)


def test_verify_finds_a_plain_layer_that_the_config_targets(model, run):
    checkpoint = run("int4", model("llama")).checkpoint
    (checkpoint / "manifest.json").unlink()
    tiny.edit_json(checkpoint / "config.json", lambda config: config["quantization_config"]["ignore"].remove("lm_head"))
    assert any(error.startswith("lm_head: not quantized") for error in quantize.verify(checkpoint).errors)


@pytest.mark.real
@pytest.mark.parametrize("recipe", ["int4", "nvfp4_w4a16"])
@pytest.mark.slow
def test_stock_transformers_loads_smollm2(run, recipe):
    source = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ids = transformers.AutoTokenizer.from_pretrained(source)(
        "A lighthouse warns ships away from", return_tensors="pt"
    ).input_ids
    assert_matches(run(recipe, source, EXPORT, "recipe.calibrator=max"), source, ids)


def test_stock_transformers_loads_a_source_whose_names_it_changes(own_model, run):
    source = own_model("opt")
    tiny.edit(source, lambda tensors: tensors.update({n.removeprefix("model."): tensors.pop(n) for n in list(tensors)}))
    recipe = MIXED + "      spared: {layers: [0], scheme: none}"
    for one in (recipe, "extends: int4\nrules: {spared: {layers: [0], scheme: none}}"):
        assert_matches(run(one, source, EXPORT), source, tiny.token_ids())
