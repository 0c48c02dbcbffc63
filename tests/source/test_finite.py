"""No NaN or infinity gets into a checkpoint, or past `verify`, but for a lone bound that is meant to be open."""

import math
import shutil

import pytest
import torch
from torch import nn

import quantize
from quantize import QuantizeError
from tests import tiny

NORM = "model.layers.0.input_layernorm.weight"
DAMAGED = [
    (NORM, torch.tensor([1.0] * 127 + [math.inf], dtype=torch.bfloat16)),
    ("extra.bias", torch.tensor([0.0, -math.inf], dtype=torch.float16)),
    ("extra.gain", torch.tensor(math.inf)),
    ("extra.gain", torch.tensor([math.inf], dtype=torch.float64)),
    ("extra.input_amax", torch.tensor(math.inf)),
    ("extra.input_max", torch.tensor(math.nan)),
    ("extra.input_max", torch.tensor(-math.inf)),
    ("extra.input_max", torch.tensor([1.0, math.inf])),
]
OPEN = {
    "extra.input_max": torch.tensor(math.inf),
    "extra.output_min": torch.tensor([-math.inf], dtype=torch.bfloat16),
    "extra.masked_bias": torch.tensor(-math.inf, dtype=torch.float16),
}


@pytest.fixture(scope="module")
def checkpoint(model, run):
    return run("nvfp4_w4a16", model("llama")).checkpoint


def with_buffers(tensors):
    module = nn.ModuleDict({"layer": nn.Linear(32, 32), "extra": nn.Module()})
    for name, tensor in tensors.items():
        module.extra.register_buffer(name.rpartition(".")[2], tensor)
    return module


@pytest.mark.parametrize(("name", "tensor"), DAMAGED)
@pytest.mark.slow
def test_it_is_refused_in_a_source_a_module_and_a_checkpoint(name, tensor, own_model, run, checkpoint, tmp_path):
    source, copy = own_model("llama"), shutil.copytree(checkpoint, tmp_path / "copy")
    (copy / "manifest.json").unlink()
    for folder in (source, copy):
        tiny.edit(folder, lambda tensors: tensors.update({name: tensor}))
    with pytest.raises(QuantizeError, match=f"{name} in model.safetensors holds NaN or infinite"):
        run("nvfp4_w4a16", source)
    with pytest.raises(QuantizeError, match=f"{name.rpartition('.')[2]} of ModuleDict holds NaN or infinite"):
        quantize.run("nvfp4_w4a16", with_buffers({name: tensor}), out=tmp_path / "out")
    assert f"{name}: holds NaN or infinite values" in quantize.verify(copy).errors


def test_an_open_bound_is_copied(own_model, run, tmp_path):
    source = own_model("llama")
    tiny.edit(source, lambda tensors: tensors.update(OPEN))
    of_module = quantize.run(
        "nvfp4_w4a16", with_buffers(OPEN), out=tmp_path / "out", overrides=["recipe.calibrator=mse"]
    )
    for done in (run("nvfp4_w4a16", source), of_module):
        written = tiny.tensors(done.checkpoint)
        assert quantize.verify(done.checkpoint).ok and all(written[name].equal(OPEN[name]) for name in OPEN)


@pytest.mark.parametrize(
    "scale", [torch.tensor(math.inf), torch.tensor(3e38), torch.tensor([[255]], dtype=torch.uint8)]
)
@pytest.mark.parametrize("name", ["model.layers.0.mlp.up_proj.weight", "lm_head.weight"])
def test_an_fp8_scale_that_decodes_to_no_number_is_refused(own_model, run, name, scale):
    source = own_model("llama")

    def as_fp8(tensors):
        tensors[name] = torch.full(tensors[name].shape, 2.0).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale"] = scale

    tiny.edit(source, as_fp8)
    with pytest.raises(QuantizeError, match=f"{name}(_scale)? in model.safetensors holds NaN or infinite"):
        run("nvfp4_w4a16", source)
