"""Families as their makers release them, each with what once went wrong."""

import json
import shutil
from functools import cache

import pytest
import torch
import transformers
from PIL import Image

import quantize
from quantize import QuantizeError
from quantize.formats.registry import open_checkpoint
from tests import tiny
from tests.engines.vllm import pictures
from tests.families import deepseek, sweep
from tests.source import releases

ANYWHERE = "recipe.serve=[]"


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return cache(lambda name, **changes: sweep.save(tmp_path_factory.mktemp(name), name, **changes))


def logits(checkpoint):
    return quantize.load(checkpoint)(tiny.token_ids(), use_cache=False).logits


def declared(done):
    return json.loads((done.checkpoint / "config.json").read_text())["quantization_config"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["step3p7", "deepseek_v4", "lfm2", "aria_text", "minimax_m3_vl", "mamba", "mllama", "nemotron_h_omni"]
)
def test_an_unusual_layout_shrinks_as_planned_and_keeps_its_logits(family, name, tmp_path):
    sweep.check(name, family(name), "nvfp4", tmp_path)


@pytest.mark.parametrize("name", ["gemma4_text", "gemma3n_text"])
def test_a_layer_that_shares_a_cache_has_its_owners_scales_and_no_quantized_spares(family, run, name, tmp_path):
    source = shutil.copytree(family(name), tmp_path / "source")
    spares = {
        f"model.layers.{layer}.self_attn.{leaf}.weight": f"model.layers.{layer - 2}.self_attn.{leaf}.weight"
        for layer in (2, 3)
        for leaf in ("k_proj", "v_proj", "k_norm")
    }
    tiny.edit(source, lambda found: found.update({spare: found[own].clone() for spare, own in spares.items()}))
    tiny.edit(source, lambda found: found["model.layers.1.self_attn.k_norm.weight"].mul_(8))
    done = run("nvfp4", source, "recipe.kv_cache=fp8")
    written, scales = tiny.tensors(done.checkpoint), open_checkpoint(done.checkpoint).weights.kv_scales
    assert {written[spare].dtype for spare in spares} == {torch.bfloat16}
    by_layer = [scales[f"model.layers.{layer}.self_attn"] for layer in range(4)]
    assert by_layer[2:] == by_layer[:2] and by_layer[0] != by_layer[1]
    assert not [warning for warning in done.manifest["warnings"] if "KV scales of 1" in warning]


def test_the_values_that_engines_fill_from_the_keys_are_named_in_the_config(family, run):
    source, values = family("gemma4_unified_text"), "model.layers.1.self_attn.v_proj"
    assert f"{values}.weight" not in tiny.tensors(source)
    only_mlp = "rules: {mlp: {roles: [mlp], scheme: nvfp4_w4a16}}"
    for export in ("modelopt", "compressed_tensors"):
        assert values in declared(run(only_mlp, source, f"export={export}"))["ignore"]
    mixed = "rules: {mlp: {roles: [mlp], scheme: nvfp4_w4a16}, attention: {roles: [attention], scheme: fp8}}"
    groups = declared(run(mixed, source, "export=compressed_tensors"))["config_groups"].values()
    assert [group["weights"]["num_bits"] for group in groups if values in group["targets"]] == [8]


def test_three_square_stacks_are_read_as_out_by_in(family, tmp_path):
    done = sweep.check("step3p7", family("step3p7", moe_intermediate_size=128), "nvfp4_moe", tmp_path)
    assert "model.layers.1.moe.experts.3.up_proj.weight_scale_2" in tiny.tensors(done.checkpoint)


def test_deepseek_v4_is_fused_and_spared_as_vllm_builds_it(family, plan):
    made = plan("nvfp4", family("deepseek_v4"))
    assert [matrix.leaf for matrix in made.groups["model.layers.0.attn.fused_wqa_wkv"]] == ["wkv", "wq_a"]
    assert not [name for name in made.choices if "compressor" in name]
    assert made.source.matrices["head"].role == "lm_head"
    with pytest.raises(QuantizeError, match=r"vllm cannot serve this: it builds .*compressor.* unquantized"):
        plan("rules: {all: {names: ['*.attn.compressor.w*'], scheme: nvfp4}}", family("deepseek_v4"))


@pytest.mark.slow
def test_deepseek_v4_as_released_has_no_prefix_and_mixes_fp8_with_mxfp4(family, run, tmp_path):
    source = shutil.copytree(family("deepseek_v4"), tmp_path / "source")
    deepseek.rename(source)
    plain = run("nvfp4_moe", source).checkpoint
    assert torch.equal(logits(plain), logits(run("nvfp4_moe", family("deepseek_v4")).checkpoint))
    releases.release(source, releases.fp8, word="attn.wo_b")
    releases.release(source, releases.deepseek_mxfp4, word=".experts.")
    modules = run("nvfp4_moe", source).manifest["modules"]
    assert {module["calibrator"] for name, module in modules.items() if ".experts." in name} == {"kept"}


def test_kimi_k25_names_kimi_k2_as_its_decoder(family, run, tmp_path):
    source = shutil.copytree(family("kimi_k25"), tmp_path / "source")
    remote = {"AutoConfig": "configuration_kimi_k25.KimiK25Config"}
    tiny.edit_json(source / "config.json", lambda config: config["text_config"].update(model_type="kimi_k2"))
    tiny.edit_json(source / "config.json", lambda config: config.update(auto_map=remote))
    assert torch.equal(*(logits(run("nvfp4_moe", one).checkpoint) for one in (source, family("kimi_k25"))))


def test_kimi_k2_is_built_as_deepseek_v3_and_keeps_its_label(model, own_model, run):
    source = own_model("deepseek_v3")
    remote = {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}
    tiny.edit_json(source / "config.json", lambda config: config.update(model_type="kimi_k2", auto_map=remote))
    kimi, stock = (run("nvfp4", one).checkpoint for one in (source, model("deepseek_v3")))
    assert json.loads((kimi / "config.json").read_text())["model_type"] == "kimi_k2"
    assert torch.equal(logits(kimi), logits(stock))


@pytest.mark.parametrize("name", ["qwen3_omni_moe", "qwen2_5_omni"])
@pytest.mark.slow
def test_of_a_model_that_speaks_only_the_thinker_is_quantized(family, run, name, tmp_path):
    thinker = family(f"{name}_thinker")
    source = shutil.copytree(thinker, tmp_path / "source")
    others = [f"{part}.layers.0.self_attn.q_proj.weight" for part in ("talker.model", "code2wav.pre_transformer")]

    def wrap(found):
        found.update({f"thinker.{key.removeprefix('thinker.')}": found.pop(key) for key in list(found)})
        found.update({other: torch.ones(128, 128, dtype=torch.bfloat16) for other in others})

    tiny.edit(source, wrap)
    whole = {"model_type": name, "thinker_config": json.loads((thinker / "config.json").read_text())}
    (source / "config.json").write_text(json.dumps(whole))
    speaking, silent = (run("nvfp4", one).checkpoint for one in (source, thinker))
    assert {tiny.tensors(speaking)[other].dtype for other in others} == {torch.bfloat16}
    assert torch.equal(logits(speaking), logits(silent))


def test_the_latent_projections_of_experts_are_no_attention(family, run):
    done = run("nvfp4_moe", family("nemotron_h"), "recipe.kv_cache=fp8")
    written = tiny.tensors(done.checkpoint)
    attending = {name.removesuffix(".q_proj.weight") for name in written if name.endswith(".q_proj.weight")}
    assert {name.removesuffix(".k_proj.k_scale") for name in written if name.endswith(".k_scale")} == attending


def test_images_calibrate_without_the_processor_for_videos(own_model, run, tmp_path):
    source = own_model("qwen3_5_moe")
    pictures.add_processor(source, "qwen3_5_moe")
    (source / "video_preprocessor_config.json").write_text('{"video_processor_type": "Qwen3VLVideoProcessor"}')
    (source / "chat_template.jinja").write_text("<|vision_start|><|image_pad|><|vision_end|>What is in the picture?")
    Image.effect_noise((16, 16), 50).save(tmp_path / "noise.png")
    (tmp_path / "rows.jsonl").write_text(json.dumps({"image": "noise.png", "text": "What is in the picture?"}))
    tower = "rules: {tower: {part: vision, roles: [mlp], scheme: fp8}}"
    done = run(tower, source, f"data={tmp_path / 'rows.jsonl'}", ANYWHERE)
    assert {sum(module["tokens"].values()) for module in done.manifest["modules"].values()} == {16}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("whisper", {"d_model": 96, "encoder_layers": 1, "decoder_layers": 1}),
        ("t5", {"d_model": 64, "num_layers": 1, "vocab_size": 64}),
        ("bert", {"hidden_size": 96, "num_hidden_layers": 1, "vocab_size": 64}),
        ("distilbert", {"dim": 96, "n_layers": 1, "vocab_size": 64}),
        ("vit", {"hidden_size": 96, "num_hidden_layers": 1}),
    ],
)
def test_the_plan_refuses_what_is_no_decoder(plan, name, settings, tmp_path):
    transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name, **settings)).save_pretrained(tmp_path)
    with pytest.raises(QuantizeError, match="no decoder language model"):
        plan("nvfp4_w4a16", tmp_path, "eval=none")


def test_the_plan_refuses_to_calibrate_what_cannot_be_built_and_says_that_it_cannot_be_scored(own_model, plan):
    source = own_model("llama")
    tiny.edit_json(source / "config.json", lambda config: config.update(model_type="unheard_of"))
    with pytest.raises(QuantizeError, match="cannot build model_type unheard_of"):
        plan("nvfp4", source)
    assert any("needs eval=none" in warning for warning in plan("nvfp4_w4a16", source).warnings)


def test_much_that_has_no_role_is_an_error_unless_the_recipe_allows_or_names_it(own_model, plan):
    source = own_model("llama")
    tiny.edit_json(source / "config.json", lambda config: config.update(model_type="unheard_of"))
    tiny.edit(source, lambda found: found.update({key.replace("mlp", "odd"): found.pop(key) for key in list(found)}))
    with pytest.raises(QuantizeError, match=r"50% of the bytes .*odd"):
        plan("nvfp4_w4a16", source)
    assert len(plan("nvfp4_w4a16", source, "recipe.roleless=copy").choices) == 8
    assert len(plan("rules: {odd: {names: ['*.odd.*'], scheme: nvfp4_w4a16}}", source).choices) == 6
