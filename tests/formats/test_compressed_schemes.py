"""Checkpoints that the compressed-tensors library writes, in schemes that we do not write."""

import json

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, fake_quantize
from compressed_tensors.quantization.lifecycle.forward import forward_quantize
from compressed_tensors.quantization.utils import calculate_qparams

import quantize
from quantize import QuantizeError
from quantize.cli import main
from tests import tiny

UP = "model.layers.0.mlp.up_proj"
ROWS = {"num_bits": 8, "type": "int", "strategy": "channel"}
GROUPS = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}
TOKENS = {"num_bits": 8, "type": "int", "strategy": "token", "dynamic": True}
STATIC = {"num_bits": 8, "type": "int", "strategy": "tensor"}
ASYMMETRIC, FLOAT = {"symmetric": False}, {"type": "float"}
# By our label: the weights, the inputs, and a layout other than the one that the library picks.
SCHEMES = {
    "int8/channel": (ROWS, None, None),
    "int4/channel": (ROWS | {"num_bits": 4}, None, None),
    "int3_asym/g32": (GROUPS | ASYMMETRIC | {"num_bits": 3}, None, None),
    "int8/g32": (GROUPS | {"num_bits": 8}, None, "int-quantized"),
    "int8/channel+int8_asym/token": (ROWS, TOKENS | ASYMMETRIC, None),
    "int8/channel+int8_asym/tensor": (ROWS, STATIC | ASYMMETRIC, None),
    "int8_asym/channel+int8/tensor": (ROWS | ASYMMETRIC, STATIC, None),
    "int8/tensor+int8/tensor": (STATIC, STATIC | {"dynamic": True}, None),
    "int4/g32+int8/token": (GROUPS, TOKENS, None),
    "int4/channel+int8/token": (ROWS | {"num_bits": 4}, TOKENS, "pack-quantized"),
    "int4/g32+int4/g32": (GROUPS, GROUPS | {"dynamic": True}, None),
    "fp8/channel": (ROWS | FLOAT, None, None),
    "fp8/tensor+fp8/token": (STATIC | FLOAT, TOKENS | FLOAT, None),
    "fp8/channel+fp8/tensor": (ROWS | FLOAT, STATIC | FLOAT, None),
}


def calibrate(module, side, values):
    settings = getattr(module.quantization_scheme, "weights" if side == "weight" else "input_activations")
    scales = getattr(module, f"{side}_scale")
    tiles = values.reshape(*scales.shape, -1)
    scale, zero_point = calculate_qparams(tiles.amin(-1), tiles.amax(-1), settings)
    scales.data = scale
    getattr(module, f"{side}_zero_point").data = zero_point
    return scale, zero_point, settings


def compressed_by_the_library(source, folder, weights, inputs, layout):
    """Write the checkpoint. Return UP, and the weights that each module stands for."""
    model, expected = tiny.stock(source).requires_grad_(False), {}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs, "format": layout}
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": group}, ignore=["lm_head"]))
    for index, (name, module) in enumerate(model.named_modules()):
        if hasattr(module, "quantization_scheme"):
            expected[name] = fake_quantize(module.weight, *calibrate(module, "weight", module.weight))
            if inputs and not inputs.get("dynamic"):
                calibrate(module, "input", torch.tensor([-3.0, 3.0 + index / 10]))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    tiny.save_tokenizer(folder)
    return model.get_submodule(UP), expected


@pytest.mark.parametrize("label", SCHEMES)
def test_weights_and_inputs_are_rounded_as_the_library_rounds_them(model, tmp_path, label):
    theirs, expected = compressed_by_the_library(model("llama"), tmp_path, *SCHEMES[label])
    assert quantize.verify(tmp_path).errors == ()
    ours = quantize.load(tmp_path)
    assert len(expected) == 14
    for name, weight in expected.items():
        torch.testing.assert_close(ours.get_submodule(name).weight, weight, atol=1e-7, rtol=0)
    x = torch.randn(1, 5, 128, generator=torch.Generator().manual_seed(0)) + 0.5
    inputs = theirs.quantization_scheme.input_activations
    rounded = forward_quantize(theirs, x, "input", inputs) if inputs else x
    if SCHEMES[label][1] == TOKENS:  # vLLM's kernel gives a token's peak the code 127, and the library 127.5
        scale = x.abs().amax(-1, keepdim=True) / 127
        rounded = fake_quantize(x, scale, torch.zeros_like(scale), inputs)
    torch.testing.assert_close(ours.get_submodule(UP)(x), rounded @ expected[UP].T, atol=1e-5, rtol=0)


def test_they_are_compared_and_inspected_under_their_own_names(model, tmp_path, capsys):
    labels = ["int8/channel", "int8/channel+int8_asym/token", "int4/g32+int8/token"]
    folders = [str(tmp_path / f"entrant{index}") for index in range(3)]
    for label, folder in zip(labels, folders, strict=True):
        compressed_by_the_library(model("llama"), folder, *SCHEMES[label])
    capsys.readouterr()
    options = [f"model={model('llama')}", "eval.samples=5", "eval.seq_len=16", f"out={tmp_path / 'out'}", "--json"]
    assert main(["compare", *folders, *options]) == 0
    printed = capsys.readouterr().out
    assert all(json.dumps(label) in printed for label in labels)
    assert main(["inspect", folders[2]]) == 0
    assert labels[2] in capsys.readouterr().out


def weights_settings(section):
    return section["config_groups"]["group_0"]["weights"]


@pytest.mark.parametrize(
    ("label", "change", "message"),
    [
        ("int3_asym/g32", lambda section: weights_settings(section).update(symmetric=True), "has zero points, though"),
        ("int4/channel", lambda section: weights_settings(section).update(symmetric=False), "needs weight_zero_point"),
        ("int4/g32+int8/token", lambda section: weights_settings(section).update(group_size=64), "not fit"),
        ("int8/channel", lambda section: weights_settings(section).update(num_bits=4), "weight_shape"),
        ("fp8/channel", lambda section: weights_settings(section).update(type="int"), "not stored as the config says"),
    ],
)
def test_tensors_that_contradict_the_config_are_named(model, tmp_path, label, change, message):
    compressed_by_the_library(model("llama"), tmp_path, *SCHEMES[label])
    tiny.edit_json(tmp_path / "config.json", lambda config: change(config["quantization_config"]))
    assert any(message in error and "_proj" in error for error in quantize.verify(tmp_path).errors)


def test_a_source_that_lacks_its_zero_points_is_refused(model, tmp_path):
    compressed_by_the_library(model("llama"), tmp_path, *SCHEMES["int3_asym/g32"])
    tiny.edit(tmp_path, lambda tensors: [tensors.pop(name) for name in list(tensors) if "zero_point" in name])
    with pytest.raises(QuantizeError, match="have zero points, and none is stored"):
        quantize.plan("fp8", tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda section: section.update(transform_config={"config_groups": {"u": {}}}), "its weights are rotated"),
        (lambda section: section.update(kv_cache_scheme=STATIC), "KV cache that is not FP8"),
        (lambda section: section["config_groups"]["group_0"].update(output_activations=TOKENS), "cannot be read"),
        (lambda section: weights_settings(section).update(type="float", num_bits=6), "cannot be read"),
        (lambda section: weights_settings(section).update(strategy="group", group_size=0), "malformed"),
    ],
)
def test_what_would_be_scored_as_another_model_is_refused(model, tmp_path, change, message):
    compressed_by_the_library(model("llama"), tmp_path, *SCHEMES["int8/channel"])
    tiny.edit_json(tmp_path / "config.json", lambda config: change(config["quantization_config"]))
    with pytest.raises(QuantizeError, match=message):
        quantize.load(tmp_path)
