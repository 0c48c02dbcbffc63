"""Stock transformers either fills every weight of an export rightly, or raises."""

import json

import pytest
import torch
import transformers

import quantize
from quantize.formats.sources import open_source
from tests import tiny

LINEAR = ["attention", "mlp", "routed_expert", "shared_expert"]
CT = "compressed_tensors"


def rule(scheme, *roles, **options):
    return {"scheme": scheme, "roles": roles or LINEAR, **options}


def written(run, source, export, rules):
    named = {f"rule{index}": one for index, one in enumerate(rules)}
    return run(json.dumps({"export": export, "serve": [], "calibrator": "max", "rules": named}), source)


def load(checkpoint, **options):
    """The model with its weights decoded, and no rounding of inputs."""
    auto = tiny.auto_class(transformers.AutoConfig.from_pretrained(checkpoint))
    model = auto.from_pretrained(checkpoint, dtype=torch.float32, **options).requires_grad_(False)
    if hasattr(getattr(model, "hf_quantizer", None), "compressor"):
        model.hf_quantizer.compressor.decompress_model(model)
    for module in model.modules():
        module.quantization_enabled = False
    return torch.nn.Module.float(model)  # compressed-tensors decodes 4-bit floats to bfloat16


def gap(model, checkpoint, monkeypatch):
    """How far the model's logits are from those of our reader, with neither rounding its inputs."""
    monkeypatch.setattr("calibrators.formats.Scheme.simulate_input", lambda scheme, x, scale=None: x)
    ours = quantize.load(checkpoint)(tiny.token_ids()).logits
    return (model(tiny.token_ids()).logits - ours).norm() / ours.norm()


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


FIRST_LAYER_SPARED = {"scheme": "none", "layers": [0]}
WIDE = {"qwen3_moe": {"moe_intermediate_size": 256}}


@pytest.mark.parametrize(
    ("family", "export", "rules"),
    [
        ("qwen3_moe", CT, [rule("fp8_dynamic")]),
        ("qwen3_moe", CT, [rule("int")]),
        ("qwen3_moe", "fp8", [rule("fp8_block")]),
        ("deepseek_v3", CT, [rule("fp8_dynamic"), rule("int", "routed_expert")]),
        ("deepseek_v3", CT, [rule("int", "mlp", "shared_expert"), rule("fp8_dynamic", "attention")]),
        slow("deepseek_v3", CT, [rule("int", bits=8), rule("int", "routed_expert", group_size=64)]),
        slow("qwen3_moe", CT, [rule("fp8")]),
        slow("qwen3_moe", CT, [rule("mxfp4_w4a4")]),
        slow("qwen3_moe", CT, [rule("w4a8", calibrator="mse")]),  # whose scales vLLM's kernel leaves as they are
        slow("qwen3_moe", CT, [rule("fp8_dynamic"), FIRST_LAYER_SPARED]),
        slow("qwen3_moe", CT, [rule("fp8_block", "attention")]),
        slow("qwen3_moe", "fp8", [rule("fp8_block", "attention")]),
        slow("qwen3_5_moe", CT, [rule("fp8_dynamic")]),
        slow("mixtral", CT, [rule("fp8_dynamic")]),
        slow("mixtral", "fp8", [rule("fp8_block")]),
        slow("llama4", CT, [rule("nvfp4_w4a16")]),
        slow("granitemoe", CT, [rule("int", "attention")]),
        slow("gpt_oss", CT, [rule("int", "attention")]),
    ],
)
def test_it_gives_our_logits(model, run, monkeypatch, family, export, rules):
    done = written(run, model(family, **WIDE.get(family, {})), export, rules)
    assert gap(load(done.checkpoint), done.checkpoint, monkeypatch) < 0.02
    assert not any("transformers" in warning for warning in done.manifest["warnings"])


@pytest.mark.parametrize(
    ("family", "export", "rules"),
    [
        ("granitemoe", CT, [rule("fp8_dynamic")]),
        ("granitemoe", "fp8", [rule("fp8_block")]),
        ("qwen3_moe", CT, [rule("nvfp4_w4a16")]),
        ("qwen3_moe", CT, [rule("int", "attention")]),
        ("llama", "modelopt", [rule("fp8")]),
        ("gpt2", CT, [rule("int")]),
        slow("llama", "modelopt", [rule("mxfp8")]),
        slow("granitemoe", "modelopt", [rule("nvfp4_w4a16", "routed_expert")]),
        slow("granitemoe", CT, [rule("int")]),
        slow("gpt_oss", CT, [rule("mxfp4")]),
        slow("qwen3_moe", CT, [rule("int"), FIRST_LAYER_SPARED]),
        slow("qwen3_moe", CT, [rule("int"), rule("fp8_dynamic", "routed_expert", layers=[1])]),
        slow("qwen3_moe", CT, [rule("int", symmetric=False)]),
        slow("qwen3_moe", CT, [rule("int8")]),
        slow("qwen3_moe", CT, [rule("fp8_block")]),
        slow("llama4", CT, [rule("int", "attention")]),
        slow("llama4", "fp8", [rule("fp8_block")]),
    ],
)
def test_it_is_made_to_raise_only_where_it_would_go_wrong(model, run, monkeypatch, family, export, rules):
    checkpoint = written(run, model(family, **WIDE.get(family, {})), export, rules).checkpoint
    with pytest.raises(ValueError, match=r"on purpose: transformers would .* Use a serving engine or quantize.load"):
        load(checkpoint)
    try:
        unguarded = load(checkpoint, transformers_weights=None)
    except RuntimeError as error:
        assert "automatic conversion of the weights" in str(error)
    else:
        assert not gap(unguarded, checkpoint, monkeypatch) < 0.02


@pytest.mark.slow
def test_it_is_made_to_raise_where_it_would_misplace_the_scales_of_ragged_tiles(model, run):
    checkpoint = run(
        "fp8_block_plain", model("deepseek_v3"), "recipe.serve=[]", "recipe.power_of_two_scales=false"
    ).checkpoint
    with pytest.raises(ValueError, match="misplace the scales"):
        load(checkpoint)
    name = "model.layers.0.self_attn.kv_a_proj_with_mqa"  # of 144 rows, which it takes for two tiles of 72
    theirs = load(checkpoint, transformers_weights=None).get_submodule(name).weight
    is_equal = (theirs == quantize.load(checkpoint).get_submodule(name).weight).all(1)
    assert is_equal[:72].all() and not is_equal[72:128].any()


def test_it_raises_by_itself_for_nvfp4_in_modelopts_format(model, run):
    checkpoint = run("nvfp4_w4a16", model("llama")).checkpoint
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        load(checkpoint)


def test_a_guarded_checkpoint_is_a_source_and_does_not_pass_its_guard_on(model, run):
    guarded = written(run, model("llama"), "modelopt", [rule("fp8")]).checkpoint
    assert "transformers_weights" in open_source(str(guarded)).config
    again = written(run, guarded, CT, [rule("int")]).checkpoint
    assert "transformers_weights" not in json.loads((again / "config.json").read_text())
