"""`mixed_precision` against the published GLM-5.3-Flash config."""

import json

import pytest
import torch
import transformers

import quantize
from quantize.config.settings import ExportSettings
from quantize.formats.registry import get_export, open_checkpoint
from tests import headers, tiny


def essence(entry):
    """The published file spells a block as weight_block_size in some entries and as group_size in others."""
    side = entry.get("group_size")
    block = entry.get("weight_block_size") or [side if entry["quant_algo"] == "FP8_PB_WO" else 1, side]
    return entry["quant_algo"], block, entry.get("weight_scale_encoding")


def test_full_size_headers_give_the_published_entries(shared, tmp_path):
    published = json.loads(shared("published/hf_quant_config.json").read_text())
    config = transformers.AutoConfig.for_model("glm5_next")
    shapes = headers.meta_shapes(config)
    source = headers.save_headers(tmp_path, shapes | headers.glm_mtp_layer(shapes, like=43, number=45), config)
    plan = quantize.plan("mixed_precision", source)
    ours = get_export("modelopt", ExportSettings(config_style="flat")).configs(plan)["hf_quant_config.json"]
    assert ours.keys() == published.keys() and len(ours["quantized_layers"]) == 494
    assert {name: essence(entry) for name, entry in ours["quantized_layers"].items()} == {
        name: essence(entry) for name, entry in published["quantized_layers"].items()
    }
    assert plan.verdicts["vllm"].status == "no" and "in_proj_qkvbfg_a" in " ".join(plan.verdicts["vllm"].reasons)


@pytest.mark.slow
def test_a_tiny_glm_with_an_mtp_layer_and_a_vision_tower_runs_end_to_end(own_model, run):
    source = own_model("glm5_next")
    shapes = {name: tensor.shape for name, tensor in tiny.tensors(source).items()}
    layer = headers.glm_mtp_layer(shapes, like=3, number=4)
    tiny.edit(source, lambda tensors: tensors.update({name: torch.randn(s).bfloat16() for name, s in layer.items()}))
    done = run(
        "mixed_precision",
        source,
        "export.config_style=flat",
        "eval=quick",
        "eval.seq_len=16",
        "eval.fixtures=false",
        state=True,
    )
    kinds = {(module["part"], module["scheme"]) for module in done.manifest["modules"].values()}
    assert kinds == {("text", "nvfp4"), ("text", "fp8_block")} | {
        (part, scheme) for part in ("text", "mtp", "vision") for scheme in ("mxfp8", "nvfp4_w4a16")
    } - {("text", "nvfp4_w4a16")}
    assert quantize.verify(done.checkpoint).ok and 0 < done.metrics["eval"]["scores"]["kl"] < 0.2

    unpacked = run("mixed_precision", source, "recipe.rules.experts.scale_encoding=null")
    assert any("csf32" in name for name in tiny.tensors(done.checkpoint))
    assert done.metrics["output_bytes"] != unpacked.metrics["output_bytes"]
    packed, plain = (open_checkpoint(one.checkpoint).weights.packed for one in (done, unpacked))
    assert all(torch.equal(packed[name].read(), plain[name].read()) for name in plain)
    (inputs,) = tiny.image_inputs("glm5_next")
    assert torch.equal(*(quantize.load(one.checkpoint)(**inputs).logits for one in (done, unpacked)))
