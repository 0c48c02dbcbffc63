"""The engines' rules. tests/engines/vllm holds vLLM's to its real loader."""

import json

import pytest
import torch
import transformers

from calibrators.formats import get_scheme
from quantize.config.compose import run_settings
from quantize.config.settings import ExportSettings
from quantize.errors import QuantizeError
from quantize.formats.registry import get_export
from quantize.formats.sources import open_source
from quantize.planning.budget import Budget
from quantize.runs.preparing.preparation import prepare
from quantize.serving import Assignment, verdicts
from tests import headers, tiny

LINEAR = ["attention", "linear_attention", "mlp", "routed_expert", "shared_expert"]


def recipe(*rules, **options):
    return json.dumps({"rules": {f"rule{index}": one for index, one in enumerate(rules)}, **options})


def rule(scheme, *roles, **options):
    return {"scheme": scheme, "roles": roles or LINEAR, **options}


def named(scheme, *names):
    return {"scheme": scheme, "names": names}


@pytest.fixture
def ask(plan, model):
    def answers(family, *rules, dtype=torch.bfloat16, changes=None, **options):
        return plan(recipe(*rules, serve=[], **options), model(family, dtype, **changes or {})).verdicts

    return answers


def says(verdict, status, words):
    return verdict.status == status and any(words in reason for reason in verdict.reasons)


@pytest.mark.parametrize("export", ["modelopt", "compressed_tensors"])
@pytest.mark.parametrize(
    ("family", "odd", "group"),
    [
        ("llama", named("fp8", "k_proj"), "model.layers.{0..1}.self_attn.qkv_proj"),
        ("llama", named("none", "layers.1.mlp.up_proj"), "model.layers.1.mlp.gate_up_proj"),
        ("qwen3_moe", named("nvfp4_w4a16", "layers.0.mlp.experts.2.*"), "model.layers.0.mlp.experts"),
        ("granitemoe", named("fp8", "down_proj"), "model.layers.{0..1}.block_sparse_moe.experts"),
        ("qwen3_5_moe_text", named("none", "layers.0.*.in_proj_z"), "model.layers.0.linear_attn.in_proj_qkvz"),
    ],
)
def test_a_layer_in_two_schemes_is_refused_by_its_fused_name(plan, model, family, odd, group, export):
    with pytest.raises(QuantizeError, match="vllm cannot serve this") as refusal:
        plan(recipe(rule("nvfp4"), odd, export=export), model(family))
    assert f" {group}" in str(refusal.value)
    assert plan(recipe(rule("nvfp4"), odd, export=export, serve=[]), model(family)).verdicts["vllm"].status == "no"


def test_a_layer_with_no_v_proj_is_whole_and_is_refused_only_if_the_model_needs_one(plan, own_model):
    source = own_model("llama")
    tiny.edit(source, lambda tensors: tensors.pop("model.layers.1.self_attn.v_proj.weight"))
    assert prepare(run_settings(["recipe=nvfp4", f"model={source}"])).plan.verdicts["vllm"].status == "yes"
    with pytest.raises(QuantizeError, match=r"no tensor fills .*v_proj"):
        plan("nvfp4", source)


@pytest.mark.parametrize("family", ["llama", "granitemoe", "qwen3_moe", "qwen3_5_moe", "qwen3_5_moe_text"])
def test_the_main_recipes_are_served_on_the_main_families(plan, model, family):
    for name in ["nvfp4", "nvfp4_w4a16", "fp8"] + ["nvfp4_moe"] * (family != "llama"):
        assert plan(name, model(family)).verdicts["vllm"].status == "yes", name


def test_vllm_alone_fuses_six_matrices_of_glms_linear_attention(ask):
    answers = ask("glm5_next", rule("mxfp8", "linear_attention", names=["[qkv]_proj"]))
    assert says(answers["vllm"], "no", "self_attn.in_proj_qkvbfg_a")
    assert answers["sglang"].status == answers["tensorrt_llm"].status == "unknown"


PUBLISHED_ROUTING = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
PACKED = rule("nvfp4", "routed_expert", scale_encoding="csf_32x2_v1")
FP8_ATTENTION = rule("fp8", "attention")


@pytest.mark.parametrize(
    ("engine", "family", "rules", "status", "words"),
    [
        ("vllm", "granitemoe", [rule("fp8", "router")], "no", "block_sparse_moe.router.layer"),
        ("vllm", "qwen3_moe", [rule("fp8", "router")], "unknown", "mlp.gate"),
        ("vllm", "glm5_next", [rule("fp8", "indexer")], "no", "indexer.weights_proj"),
        ("vllm", "glm5_next", [rule("nvfp4", "indexer", names=["wk"])], "no", "indexer.wk"),
        ("vllm", "glm5_next", [rule("mxfp8", "mlp", part="vision")], "no", "vision tower"),
        ("vllm", "llama", [rule("fp8_block")], "no", "qkv_proj, so in block FP8 each needs a multiple of 128"),
        ("vllm", "qwen3_5_moe_text", [rule("fp8_block", "linear_attention")], "no", "in_proj_ba"),
        ("vllm", "llama", [rule("fp8_block", "lm_head")], "no", "lm_head"),
        ("vllm", "gpt2", [rule("fp8")], "no", "Conv1D"),
        ("vllm", "gpt_oss", [rule("nvfp4")], "no", "only as stacks"),
        ("vllm", "gpt_oss", [FP8_ATTENTION], "unknown", "gpt_oss"),
        ("vllm", "olmo2", [rule("fp8")], "unknown", "olmo2"),
        ("vllm", "deepseek_v3", [named("fp8", "kv_b_proj")], "no", "passing an identity"),
        ("vllm", "deepseek_v3", [named("nvfp4", "self_attn.*proj*")], "no", "kv_b_proj"),
        ("tensorrt_llm", "qwen3_moe", [PACKED], "no", "packed block scales"),
        ("sglang", "qwen3_moe", [PACKED], "no", "packed block scales"),
        ("sglang", "qwen3_moe", [rule("fp8_block", "attention", names=["o_proj"])], "no", "all block FP8"),
        ("sglang", "qwen3_moe", [rule("mxfp8"), FP8_ATTENTION], "no", "w4afp8"),
        ("sglang", "qwen3_moe", [rule("nvfp4"), rule("mxfp8", "attention")], "no", "weight_scale_inv"),
        ("sglang", "llama", [rule("nvfp4"), FP8_ATTENTION], "no", "finds no algorithm for the fused"),
        ("sglang", "llama", [rule("fp8"), rule("fp8", "lm_head")], "unknown", "lm_head"),
        ("tensorrt_llm", "llama", [rule("fp8"), named("none", "k_proj")], "no", "qkv_proj"),
        ("tensorrt_llm", "llama", [rule("fp8")], "unknown", "not checked"),
    ],
)
def test_a_verdict_names_its_cause(ask, engine, family, rules, status, words):
    answers = ask(family, *rules)
    assert says(answers[engine], status, words), answers[engine]
    for verdict in answers.values():
        assert bool(verdict.reasons) == (verdict.status != "yes")
        assert not any(reason.endswith(".") or "{}" in reason for reason in verdict.reasons)


def test_what_is_served(ask):
    assert ask("qwen3_moe", PACKED)["vllm"].status == "yes"
    assert ask("qwen3_moe", rule("nvfp4"), FP8_ATTENTION)["sglang"].status == "yes"
    assert ask("llama", rule("int"), export="compressed_tensors")["sglang"].status == "yes"


def test_only_the_last_part_of_a_fused_layer_may_be_ragged_in_block_fp8(ask):
    latent = rule("fp8_block", "attention", names=["q_a_proj", "kv_a_proj_with_mqa"])
    assert ask("deepseek_v3", latent, changes=PUBLISHED_ROUTING)["vllm"].status == "yes"  # 128 + 144 rows
    assert says(ask("deepseek_v3", latent, changes={"q_lora_rank": 96})["vllm"], "no", "fused_qkv_a_proj")


@pytest.mark.parametrize(("dtype", "status"), [(torch.float16, "no"), (torch.float32, "yes")])
def test_mxfp8_needs_a_model_that_runs_in_bfloat16(ask, dtype, status):
    assert ask("llama", rule("mxfp8"), dtype=dtype)["vllm"].status == status


def test_integer_groups_that_marlin_lacks_are_unknown(ask):
    assert says(ask("llama", rule("int", group_size=16), export="compressed_tensors")["vllm"], "unknown", "Marlin")


def test_an_architecture_that_vllm_has_no_model_for_is_refused(plan, own_model):
    source = own_model("llama")
    tiny.edit_json(source / "config.json", lambda config: config.update(model_type="mpt"))
    with pytest.raises(QuantizeError, match="it has no model for mpt"):
        plan("fp8", source)


def test_unknown_warns_and_only_the_engines_in_serve_refuse(plan, model):
    made = plan(recipe(rule("nvfp4"), serve=["vllm", "tensorrt_llm"]), model("qwen3_moe"))
    assert [warning for warning in made.warnings if "tensorrt_llm" in warning]
    with pytest.raises(QuantizeError, match="sglang cannot serve this"):
        plan(recipe(PACKED, serve=["sglang"]), model("qwen3_moe"))


@pytest.mark.parametrize("export", ["mlx", "sinq", "state_dict"])
def test_other_exports_get_no_verdict(model, export):
    assert verdicts(Assignment(export, open_source(str(model("llama"))), {}, frozenset(), False)) == {}


def test_quantized_mtp_layers_are_unknown(plan, tmp_path):
    config = transformers.AutoConfig.for_model("llama", **tiny.BASE)
    shapes = headers.meta_shapes(config) | {"mtp.layers.0.mlp.down_proj.weight": (128, 128)}
    source = headers.save_headers(tmp_path / "source", shapes, config)
    verdict = plan(recipe(rule("mxfp8", "mlp", part="mtp")), source).verdicts["vllm"]
    assert says(verdict, "unknown", "mtp.layers.0.mlp.down_proj")


@pytest.mark.parametrize(
    ("scheme", "status"),
    [("int", "no"), ("nvfp4_w4a16", "no"), ("fp8", "no"), ("nvfp4", "unknown"), ("mxfp4", "unknown")],
)
def test_tensorrt_llm_takes_few_schemes_of_compressed_tensors(ask, scheme, status):
    assert ask("llama", rule(scheme), export="compressed_tensors")["tensorrt_llm"].status == status


@pytest.mark.parametrize(("bits", "status"), [(3, "no"), (4, "yes"), (6, "no"), (8, "yes")])
def test_sglang_takes_integers_of_4_and_8_bits(model, bits, status):
    source = open_source(str(model("llama")))
    schemes = {name: get_scheme("int", bits=bits) for name, one in source.matrices.items() if one.role in LINEAR}
    assert verdicts(Assignment("compressed_tensors", source, schemes, frozenset(), False))["sglang"].status == status


def test_a_mix_would_lose_latent_attentions_kv_scales(ask):
    def vllm(kv_cache):
        return ask("deepseek_v3", rule("nvfp4"), FP8_ATTENTION, kv_cache=kv_cache)["vllm"]

    assert says(vllm("fp8"), "no", "drops latent attention's KV scales") and vllm("fp8_cast").status == "unknown"


@pytest.mark.parametrize(
    ("name", "is_kept"), [("fp8", True), ("nvfp4", True), ("mxfp8", True), ("nvfp4_w4a16", False), ("int4", False)]
)
def test_kv_b_proj_is_kept_wherever_its_input_would_be_rounded(plan, model, name, is_kept):
    made = plan(name, model("deepseek_v3", **PUBLISHED_ROUTING))
    assert made.verdicts["vllm"].status == "yes"
    assert ("model.layers.0.self_attn.kv_b_proj" not in made.choices) == is_kept
    assert any("kv_b_proj" in warning for warning in made.warnings) == is_kept


def test_a_budget_never_raises_kv_b_proj_to_fp8(plan, model):
    made = plan("nvfp4_w4a16", model("deepseek_v3"), "recipe.bits=8.5")
    damage = {name: (100.0 if "kv_b_proj" in name else 1.0, 0.0) for name in made.choices}
    rules = Budget(made, get_export("modelopt", ExportSettings())).spend(damage).rules
    assert "kv_b_proj" in str(rules["auto_none"].names) and "kv_b_proj" not in str(rules["auto_fp8"].names)


def test_an_export_states_the_routing_that_transformers_assumes(run, model):
    done = run("nvfp4_w4a16", model("deepseek_v3"))
    assert PUBLISHED_ROUTING.items() <= json.loads((done.checkpoint / "config.json").read_text()).items()
    assert done.metrics["serving"]["vllm"]["status"] == "yes"


def test_a_config_that_asks_vllm_for_other_routing_is_not_served(ask):
    assert says(ask("deepseek_v3", rule("fp8"), changes={"scoring_func": "softmax"})["vllm"], "no", "scoring_func")


def test_what_depends_on_the_gpu_is_noted(ask):
    assert "AMD" in ask("llama", rule("nvfp4_w4a16"))["vllm"].notes[0]
    assert ask("llama", rule("mxfp4"), export="compressed_tensors")["vllm"].arguments == ("--linear-backend marlin",)
    assert (
        "do not hold" in ask("qwen3_moe", rule("mxfp4", "routed_expert"), export="compressed_tensors")["vllm"].notes[0]
    )


@pytest.mark.parametrize("key", ["recipe.serve=[vllm]", "recipe.serve=[sglang]", "recipe.serve=[tensorrt_llm]", "tp=2"])
@pytest.mark.parametrize("arguments", [("nvfp4_w4a16", "export=state_dict"), ("sinq_4bit",), ("mlx_4bit",)], ids=str)
def test_an_export_that_no_engine_loads_refuses_their_keys(plan, model, arguments, key):
    with pytest.raises(QuantizeError, match=key.partition("=")[0]):
        plan(arguments[0], model("llama"), *arguments[1:], key)
