"""Our ModelOpt-format export against ModelOpt's own."""

import json
import re
import subprocess
import sys
import textwrap

import pytest
import torch
from safetensors.torch import load_file

import quantize
from quantize.formats.registry import open_checkpoint
from tests import tiny

NVFP4 = {"num_bits": (2, 1), "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}}
FP8 = {"num_bits": (4, 3), "axis": None}
MXFP8 = {"num_bits": (4, 3), "block_sizes": {-1: 32, "type": "dynamic", "scale_bits": (8, 0)}}
TILES = {"num_bits": (4, 3), "block_sizes": {-1: 128, -2: 128}}
EVERY_LINEAR = ("*self_attn*", "*mlp*", "*experts*", "*linear_attn*")


def both(patterns, weights, inputs):
    sides = {"weight": weights, "input": inputs}
    return [{"quantizer_name": f"{p}{side}_quantizer", "cfg": c} for p in patterns for side, c in sides.items() if c]


PEER = {
    "nvfp4": both(EVERY_LINEAR, NVFP4, NVFP4),
    "nvfp4_w4a16": both(EVERY_LINEAR, NVFP4, None),
    "fp8": both(EVERY_LINEAR, FP8, FP8),
    "mxfp8": both(EVERY_LINEAR, MXFP8, None),
    "fp8_block": both(EVERY_LINEAR, TILES, None),
    "nvfp4_moe": both(["*self_attn*", "*linear_attn*"], FP8, FP8) + both(["*.experts.*"], NVFP4, NVFP4),
}


def modelopt_export(source, recipe, done, folder, dtype):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model = tiny.stock(source).to(dtype)
    tokens = done.checkpoint.parent / "calibration_tokens.safetensors"
    batches = [ids.long() for ids in load_file(tokens).values()] if tokens.exists() else [tiny.token_ids()]
    spared = [{"quantizer_name": name, "enable": False} for name in ("*conv1d*", "*shared_expert_gate*")]
    config = {"quant_cfg": [{"quantizer_name": "*", "enable": False}, *PEER[recipe], *spared], "algorithm": "max"}
    mtq.quantize(model, config, lambda model: [model(ids) for ids in batches])
    export_hf_checkpoint(model, export_dir=folder)
    return folder


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("name", "recipe"),
    [("llama", recipe) for recipe in ("nvfp4", "nvfp4_w4a16", "fp8", "mxfp8", "fp8_block")]
    + [(name, recipe) for name in ("granitemoe", "qwen3_5_moe_text") for recipe in ("nvfp4", "nvfp4_moe")],
)
def test_max_gives_the_bytes_of_modelopts_export(model, run, tmp_path, name, recipe, dtype):
    source = model(name, dtype, **{"hidden_size": 256, "intermediate_size": 256} if recipe == "fp8_block" else {})
    as_theirs = [f"recipe.{key}=false" for key in ("scale_floor", "share_fp8_scales", "power_of_two_scales")]
    done = run(recipe, source, "recipe.calibrator=max", *as_theirs, "recipe.kv_cache=none", "recipe.serve=[]")
    peer = modelopt_export(source, recipe, done, tmp_path, dtype)
    ours, theirs = tiny.tensors(done.checkpoint), tiny.tensors(peer)
    assert {k: (v.dtype, v.shape) for k, v in ours.items()} == {k: (v.dtype, v.shape) for k, v in theirs.items()}
    for key, tensor in theirs.items():
        if key.endswith("input_scale"):
            # A measured range: sums run in another order here, and in float32 where ModelOpt's run in bfloat16.
            torch.testing.assert_close(ours[key], tensor, atol=0, rtol=1e-4 if dtype == torch.float32 else 0.25)
        else:
            assert torch.equal(ours[key].reshape(-1).view(torch.uint8), tensor.reshape(-1).view(torch.uint8)), key
    configs = [json.loads((f / "hf_quant_config.json").read_text())["quantization"] for f in (done.checkpoint, peer)]
    for key in ("quant_algo", "group_size", "kv_cache_quant_algo", "quantized_layers"):
        assert configs[0].get(key) == configs[1].get(key)


def wording(dump):
    """One entry for each quantizer, without its numbers. The published file has lost its line breaks."""
    entries = re.findall(r"(\S+) +(\w*Quantizer\(.*?(?:disabled|quant)\))", dump)
    return [(name, re.sub(r"amax=(\[.*?\]\(\d+\)|[\d.e+-]+(?= ))", "amax=N", text)) for name, text in entries]


@pytest.mark.slow
def test_the_dump_of_92_layers_is_the_published_one_numbers_aside(model, run, shared):
    small = {"hidden_size": 32, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16}
    source = model("qwen3_5_moe_text", num_hidden_layers=92, num_experts=8, **small)
    published = shared("published/quant_summary.txt").read_text()
    done = run("nvfp4_moe", source, "calib.samples=1", "calib.seq_len=8", "export.state=false", state=True)
    dump = (done.checkpoint / "quant_summary.txt").read_text()
    assert wording(dump) == wording(published) and len(wording(dump)) == 4376
    assert dump.splitlines()[-1] == "4376 TensorQuantizers found in model" and len(dump.splitlines()) == 4377

    conv = "model.layers.0.linear_attn.conv1d"
    assert tiny.tensors(done.checkpoint)[f"{conv}.weight"].dtype == torch.bfloat16
    config = json.loads((done.checkpoint / "config.json").read_text())["quantization_config"]
    assert conv in config["ignore"] and conv not in config["quantized_layers"]


RESTORE = """
    import sys
    from pathlib import Path

    import modelopt.torch.opt as mto
    import modelopt.torch.quantization
    import torch
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM

    for source, run in zip(sys.argv[1::2], map(Path, sys.argv[2::2])):
        model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
        mto.restore_from_modelopt_state(model, mto.load_modelopt_state(run / "quantizer_state/modelopt_state.pth"))
        for shard in (run / "quantizer_state").glob("amax-*.safetensors"):
            assert not model.load_state_dict(load_file(shard), strict=False).unexpected_keys
        found = {name: value for name, value in model.state_dict().items() if name.endswith("amax")}
        if "nvfp4" not in (run / "checkpoint/manifest.json").read_text():  # ModelOpt needs CUDA to simulate NVFP4
            queries = model.model.layers[0].self_attn.q_bmm_quantizer  # which engines round too, under a scale of 1
            queries.set_from_attribute_config({"num_bits": (4, 3), "axis": None, "enable": True})
            queries.amax = torch.tensor(448.0)
            found["logits"] = model(torch.arange(3, 35)[None]).logits
        torch.save(found, run / "restored.pt")
    assert not {"quantize", "calibrators"} & sys.modules.keys()
"""


@pytest.fixture(scope="module")
def restored(model, run, tmp_path_factory):
    sources = {"nvfp4_moe": model("qwen3_5_moe_text"), "fp8": model("llama", num_hidden_layers=1)}
    runs = [run(recipe, source, "recipe.kv_cache=fp8", state=True) for recipe, source in sources.items()]
    arguments = [str(path) for done in runs for path in (done.manifest["source"]["model"], done.checkpoint.parent)]
    command = [sys.executable, "-c", textwrap.dedent(RESTORE), *arguments]
    subprocess.run(command, check=True, cwd=tmp_path_factory.mktemp("elsewhere"))
    return [(done, torch.load(done.checkpoint.parent / "restored.pt")) for done in runs]


@pytest.mark.slow
def test_stock_modelopt_restores_the_values_behind_the_checkpoints_scales(restored):
    done, amax = restored[0]
    saved, written = tiny.tensors(done.checkpoint.parent / "quantizer_state"), tiny.tensors(done.checkpoint)
    torch.testing.assert_close(amax, saved, rtol=0, atol=0)

    def equal(quantizer, value):
        torch.testing.assert_close(amax[f"model.layers.3.{quantizer}"], value, rtol=1e-6, atol=0)

    def scale(name):
        return written[f"model.layers.3.{name}"].float()

    equal("self_attn.q_proj.weight_quantizer._amax", scale("self_attn.q_proj.weight_scale") * 448)
    equal("self_attn.o_proj.input_quantizer._amax", scale("self_attn.o_proj.input_scale") * 448)
    equal("self_attn.k_bmm_quantizer._amax", scale("self_attn.k_proj.k_scale") * 448)
    equal("mlp.experts.down_proj_input_quantizer._amax", scale("mlp.experts.2.down_proj.input_scale") * 2688)
    tensor_scale = scale("mlp.experts.2.up_proj.weight_scale_2")
    blocks = torch.cat([scale(f"mlp.experts.2.{part}_proj.weight_scale") for part in ("gate", "up")])
    equal("mlp.experts.gate_up_proj_weight_quantizers.2._global_amax", tensor_scale * 2688)
    equal("mlp.experts.gate_up_proj_weight_quantizers.2._amax", blocks.reshape(-1, 1) * tensor_scale * 6)


def test_load_simulates_fp8_weights_activations_and_kv_as_modelopt_does(restored, model):
    done, found = restored[1]
    ids = torch.arange(3, 35)[None]
    exact, ours = (
        tiny.stock(model("llama", num_hidden_layers=1))(ids).logits,
        quantize.load(done.checkpoint)(ids).logits,
    )
    assert open_checkpoint(done.checkpoint).weights.kv_scales
    # Rounding is discontinuous, so a last-bit difference in one token spreads to those after it.
    assert (ours - found["logits"]).norm(dim=-1).median() < 0.05 * (ours - exact).norm(dim=-1).median()
