"""`verify` on checkpoints that have no manifest: ModelOpt's own, and ours with one mistake made in each."""

import copy
import json
import shutil
from functools import cache

import pytest
import torch
import transformers

import quantize
from tests import tiny

LINEAR = "[attention, linear_attention, mlp, routed_expert, shared_expert]"
MIXED = f"""
kv_cache: fp8
rules:
  most: {{roles: {LINEAR}, scheme: nvfp4}}
  attention: {{roles: [attention], scheme: fp8}}
"""
SHARED_ONLY = """
rules:
  shared: {roles: [shared_expert], scheme: nvfp4_w4a16}
  attention: {roles: [attention], scheme: mxfp8}
"""
SIDE = "hf_quant_config.json"


@pytest.fixture(scope="module")
def made(run, model):
    return cache(lambda recipe, family: run(recipe, model(family)).checkpoint)


@pytest.fixture
def foreign(made, tmp_path):
    """A sound export of ours that the test may spoil, with no manifest to give the change away."""

    def copied(recipe, family):
        folder = shutil.copytree(made(recipe, family), tmp_path / "checkpoint")
        (folder / "manifest.json").unlink(missing_ok=True)
        assert quantize.verify(folder).errors == ()
        return folder

    return copied


def declare(folder, change):
    """Makes the same change in both config files."""
    tiny.edit_json(folder / "config.json", lambda config: change(config["quantization_config"], "ignore"))
    tiny.edit_json(folder / SIDE, lambda config: change(config["quantization"], "exclude_modules"))


def finds(folder, *words):
    errors = quantize.verify(folder).errors
    assert any(all(word in error for word in words) for error in errors), errors


def test_a_missing_input_scale(foreign):
    folder = foreign("fp8", "llama")
    tiny.edit(folder, lambda tensors: tensors.pop("model.layers.1.mlp.up_proj.input_scale"))
    finds(folder, "model.layers.1.mlp.up_proj", "input_scale")


def test_an_unquantized_head_that_is_not_excluded(foreign):
    folder = foreign("fp8", "llama")
    declare(folder, lambda section, key: section[key].remove("lm_head"))
    finds(folder, "lm_head: not quantized, yet the config gives it FP8")


def test_an_unquantized_q_proj_listed_nowhere_beside_quantized_k_and_v(foreign, model):
    folder, module = foreign(MIXED, "llama"), "model.layers.0.self_attn.q_proj"

    def restore(tensors):
        del tensors[f"{module}.weight_scale"], tensors[f"{module}.input_scale"]
        tensors[f"{module}.weight"] = tiny.tensors(model("llama"))[f"{module}.weight"]

    tiny.edit(folder, restore)
    finds(folder, f"{module}: not quantized, yet the config gives it FP8")
    declare(folder, lambda section, _: section["quantized_layers"].pop(module))
    finds(folder, f"{module}: not quantized", "fused with")


def test_unquantized_experts_listed_nowhere_beside_a_quantized_shared_expert(foreign):
    folder = foreign(SHARED_ONLY, "qwen3_5_moe_text")
    declare(folder, lambda section, key: section[key].remove("model.layers.2.mlp.experts"))
    finds(folder, "model.layers.2.mlp.experts: not quantized", "shared expert")


def test_a_flat_mixed_config_with_the_nested_key_for_its_kv_cache(foreign):
    folder = foreign(MIXED, "llama")

    def respell(config):
        del config["quantization_config"]["kv_cache_scheme"]
        config["quantization_config"]["kv_cache_quant_algo"] = "FP8"

    tiny.edit_json(folder / "config.json", respell)
    finds(folder, "kv_cache_scheme", "drops the KV scales")


def test_experts_under_another_familys_names(foreign):
    folder = foreign("nvfp4_w4a16", "granitemoe")

    def rename(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            renamed = name.replace("gate_proj", "w1").replace("up_proj", "w3").replace("down_proj", "w2")
            tensors[renamed] = tensors.pop(name)

    tiny.edit(folder, rename)
    finds(folder, "block_sparse_moe.experts: engines skip", "gate_proj")


def test_unequal_tensor_scales_in_a_fused_group(foreign):
    folder = foreign(MIXED, "llama")
    tiny.edit(folder, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight_scale_2"].mul_(2))
    finds(folder, "model.layers.0.mlp.gate_up_proj", "unequal weight_scale_2")


@pytest.mark.parametrize(
    ("family", "entry", "covered"),
    [
        ("llama", "model.layers.0.mlp.gate", "gate_up_proj"),  # vLLM: a substring
        ("llama", "layers.1*", "model.layers.1."),  # vLLM drops a final star
        ("llama", "*.o_proj", "o_proj"),
        ("llama", "down_*j", "down_proj"),  # SGLang: a glob of one dotted part
        ("llama", "model.*.self_attn", "qkv_proj"),  # TensorRT-LLM: a glob of an ancestor
        ("deepseek_v3", "model.layers.9.self_attn.kv_b_proj", "kv_b_proj"),  # SGLang: in every layer
        ("qwen3_moe", "model.layers.0.mlp.experts.3.up_proj", "experts.3.up_proj"),
    ],
)
def test_an_exclusion_that_covers_a_quantized_module(foreign, family, entry, covered):
    folder = foreign("nvfp4_w4a16", family)
    declare(folder, lambda section, key: section[key].append(entry))
    finds(folder, covered, f"the exclusion {entry!r}")


def test_a_glob_of_a_fused_layers_parts_does_not_exclude_it(foreign):
    folder = foreign("rules: {mlp: {roles: [mlp], scheme: nvfp4_w4a16}}", "llama")
    declare(folder, lambda section, key: section.update({key: ["lm_head", "*.[qkvo]_proj"]}))
    finds(folder, "{k_proj,q_proj,v_proj}: not quantized")
    declare(folder, lambda section, key: section[key].append("*.qkv_proj"))
    assert quantize.verify(folder).ok


@pytest.mark.parametrize(
    ("change", "subject"),
    [
        (lambda side: side.update(quant_algo="NVFP4"), "quant_algo"),
        (lambda side: side["quantized_layers"].popitem(), "quantized_layers"),
        (lambda side: side["exclude_modules"].remove("lm_head"), "the excluded modules"),
        (lambda side: side.update(kv_cache_quant_algo=None), "the KV cache"),
    ],
)
def test_config_files_that_disagree(foreign, change, subject):
    folder = foreign(MIXED, "llama")
    tiny.edit_json(folder / SIDE, lambda config: change(config["quantization"]))
    finds(folder, f"disagree about {subject}")


def test_an_entry_that_names_no_module(foreign):
    folder = foreign(MIXED, "llama")
    declare(
        folder, lambda section, _: section["quantized_layers"].update({"model.layers.7.mlp": {"quant_algo": "FP8"}})
    )
    finds(folder, "model.layers.7.mlp", "no such module")


def test_kv_scales_that_the_config_does_not_declare(foreign):
    folder = foreign(MIXED, "llama")
    declare(folder, lambda section, _: [section.pop(key, None) for key in ("kv_cache_scheme", "kv_cache_quant_algo")])
    finds(folder, "k_scale", "declares no quantized KV cache")


def test_packed_scales_that_the_config_does_not_declare(foreign):
    folder = foreign("rules: {mlp: {roles: [mlp], scheme: nvfp4_w4a16, scale_encoding: csf_32x2_v1}}", "llama")
    module = "model.layers.0.mlp.down_proj"
    declare(folder, lambda section, _: section["quantized_layers"][module].pop("weight_scale_encoding"))
    finds(folder, module, "weight_scale_encoding")


UNSERVED = f"""
serve: []
rules:
  most: {{roles: {LINEAR}, scheme: mxfp8}}
  tiles: {{roles: [attention], scheme: fp8_block}}
  packed: {{roles: [routed_expert], scheme: nvfp4_w4a16, scale_encoding: csf_32x2_v1}}
  holes: {{names: [experts.1.gate_proj, experts.2.*, k_proj, in_proj_qkv], scheme: none}}
"""
UNSERVED_UNIFORM = f"""
serve: []
rules:
  most: {{roles: {LINEAR}, scheme: nvfp4_w4a16}}
  holes: {{names: [experts.1.gate_proj, k_proj, in_proj_qkv, in_proj_b], scheme: none}}
"""


@pytest.mark.parametrize("recipe", [UNSERVED, UNSERVED_UNIFORM], ids=["mixed", "uniform"])
def test_our_checkpoints_for_no_engine_pass(made, recipe):
    validation = quantize.verify(made(recipe, "qwen3_5_moe"))
    assert validation.errors == ()
    assert validation.report["serving"]["vllm"]["status"] == "no"


def excluded(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]["ignore"]


def test_exclusions_name_routers_vision_towers_and_mtp_layers(run, own_model):
    source = own_model("qwen3_5_moe")
    mtp = {f"mtp.{name}.weight": torch.ones(128, 128).bfloat16() for name in ("fc", "layers.0.self_attn.o_proj")}
    tiny.edit(source, lambda tensors: tensors.update(mtp))
    folder = run("nvfp4_w4a16", source).checkpoint
    wanted = {"model.language_model.layers.0.mlp.gate", "model.visual.blocks.1.attn.qkv", "mtp.fc", "lm_head"}
    assert wanted | {"mtp.layers.0.self_attn.o_proj"} <= set(excluded(folder))
    assert quantize.verify(folder).ok


def test_an_exclusion_is_narrowed_where_its_plain_name_would_cover_more(made):
    recipe = "rules: {all: {roles: [attention], scheme: nvfp4_w4a16}, first: {layers: [0], scheme: none}}"
    folder = made(recipe, "deepseek_v3")
    attention = {name.removeprefix("model.layers.0.self_attn.") for name in excluded(folder)}
    assert {"o_proj", "kv_b_pro[j]", "q_a_pro[j]", "fused_qkv_a_proj"} <= attention
    assert quantize.verify(folder).ok


def modelopt_export(source, folder, name, kv_cache):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    settings = copy.deepcopy(getattr(mtq, name))
    if kv_cache:
        settings = mtq.update_quant_cfg_with_kv_cache_quant(settings, mtq.FP8_KV_CFG["quant_cfg"])
    model = tiny.auto_class(transformers.AutoConfig.from_pretrained(source)).from_pretrained(source)
    mtq.quantize(model, settings, lambda model: model(tiny.token_ids(4)))
    export_hf_checkpoint(model, export_dir=folder)
    return folder


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "name", "kv_cache"),
    [
        ("llama", "FP8_DEFAULT_CFG", True),
        ("llama", "NVFP4_DEFAULT_CFG", False),
        ("llama", "MXFP8_DEFAULT_CFG", False),
        ("llama", "NVFP4_MLP_ONLY_CFG", False),
        ("granitemoe", "NVFP4_DEFAULT_CFG", False),
        ("qwen3_moe", "NVFP4_EXPERTS_ONLY_CFG", True),
        ("qwen3_5_moe_text", "NVFP4_DEFAULT_CFG", False),
        ("qwen3_5_moe", "FP8_DEFAULT_CFG", False),
        ("mixtral", "FP8_DEFAULT_CFG", False),
        ("deepseek_v3", "FP8_DEFAULT_CFG", False),
    ],
)
def test_modelopts_own_exports_pass(model, tmp_path, family, name, kv_cache):
    # Released DeepSeek configs have these keys, and vLLM routes otherwise without them.
    routing = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"} if family == "deepseek_v3" else {}
    validation = quantize.verify(modelopt_export(model(family, **routing), tmp_path, name, kv_cache))
    # ModelOpt's default gives kv_b_proj a static input scale, which vLLM misreads when it decodes.
    assert ["kv_b_proj" in error for error in validation.errors] == [True] * (family == "deepseek_v3")
    assert validation.report["quantized_modules"]
