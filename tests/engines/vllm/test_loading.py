"""vLLM's loader against our exports, and against what the plan says of them."""

import pytest
import torch
import transformers

import quantize
from quantize.serving import vllm
from tests import tiny
from tests.engines.vllm.cases import CHANGES, compressed, named, recipe, rule
from tests.engines.vllm.compare import differences

MAIN = ("llama", "qwen3_moe", "qwen3_5_moe", "granitemoe")
MIXED = (rule("nvfp4"), rule("fp8", "attention", "linear_attention"))
RECIPES = {
    "nvfp4": recipe(rule("nvfp4")),
    "nvfp4_w4a16": recipe(rule("nvfp4_w4a16")),
    "fp8, calibrated KV": recipe(rule("fp8"), kv_cache="fp8"),
    "fp8_block": recipe(rule("fp8_block", "attention", "mlp", "routed_expert", "shared_expert")),
    "mxfp8": recipe(rule("mxfp8")),
    "mixed, calibrated KV": recipe(*MIXED, kv_cache="fp8"),
    "mixed, packed scales": recipe(
        rule("mxfp8"),
        rule("nvfp4", "routed_expert", "mlp", scale_encoding="csf_32x2_v1"),
        rule("fp8_block", "attention"),
        rule("nvfp4_w4a16", "shared_expert", "lm_head"),
    ),
    "attention alone, cast KV": recipe(rule("fp8", "attention"), kv_cache="fp8_cast"),
    "compressed nvfp4": compressed(rule("nvfp4")),
    "compressed nvfp4_w4a16": compressed(rule("nvfp4_w4a16")),
    "compressed fp8, calibrated KV": compressed(rule("fp8"), kv_cache="fp8"),
    "compressed mxfp4": compressed(rule("mxfp4")),
    "compressed int4": compressed(rule("int")),
    "compressed int8": compressed(rule("int", bits=8, group_size=64)),
    "compressed mixed": compressed(*MIXED, rule("int", "lm_head", "shared_expert")),
}


@pytest.fixture
def export(model, run, plan):
    """A checkpoint, and the plan's verdict on it."""

    def made(family, text, *overrides, dtype=torch.bfloat16, **changes):
        source = model(family, dtype, **CHANGES.get(family, {}) | changes)
        return run(text, source, *overrides).checkpoint, plan(text, source, *overrides).verdicts["vllm"]

    return made


@pytest.fixture
def check(export, load):
    def served(*args, **options):
        checkpoint, verdict = export(*args, **options)
        loaded, config = load(checkpoint)
        assert differences(loaded, checkpoint) == []
        assert (verdict.status, verdict.reasons) == ("yes", ())
        return config

    return served


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("family", MAIN)
def test_every_parameter_holds_what_was_written(check, family, name):
    config = check(family, RECIPES[name])
    assert config.cache_config.cache_dtype.startswith("fp8") == ("KV" in name)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe", "qwen3_5_moe_text", "granitemoe"])
def test_the_shipped_moe_recipe_loads(check, family):
    assert check(family, "nvfp4_moe").cache_config.cache_dtype.startswith("fp8")


OTHERS = [name for name, (kind, _) in tiny.ARCHITECTURES.items() if kind in vllm.LOADED and name not in MAIN]


@pytest.mark.parametrize(
    "text", [recipe(*MIXED, rule("fp8", "lm_head")), compressed(rule("int"))], ids=["mixed", "int"]
)
@pytest.mark.parametrize("family", OTHERS)
def test_every_family_that_the_plan_vouches_for_loads(check, family, text):
    check(family, text)


@pytest.mark.parametrize(
    "text",
    [recipe(rule(scheme, "lm_head")) for scheme in ("nvfp4", "fp8", "mxfp8")]
    + [compressed(rule(scheme, "lm_head")) for scheme in ("nvfp4", "fp8", "mxfp4")],
)
def test_a_quantized_head_loads(check, text):
    check("llama", text)


@pytest.mark.parametrize("make", [recipe, compressed])
@pytest.mark.parametrize("family", ["qwen3_5_moe", "idefics3"])
def test_a_quantized_vision_tower_loads(check, family, make):
    vision = rule("nvfp4_w4a16", "attention", "mlp", "projector", part="vision")
    check(family, make(rule("nvfp4_w4a16"), vision))


def test_block_fp8_loads_in_linear_attention(check):
    check("qwen3_5_moe_text", recipe(named("fp8_block", "in_proj_qkv", "in_proj_z", "out_proj")))


def test_unquantized_experts_do_not_take_the_shared_experts_scheme(check):
    check("qwen3_5_moe_text", recipe(rule("nvfp4", "shared_expert"), rule("fp8", "attention")))


def test_latent_attention_can_stay_unquantized_in_one_layer(check):
    check("deepseek_v3", recipe(rule("nvfp4_w4a16"), rule("none", "attention", layers=[0])))


@pytest.mark.parametrize("style", ["nested", "flat"])
@pytest.mark.parametrize("name", ["nvfp4", "mixed, calibrated KV"])
def test_either_style_of_the_side_file_loads_beside_config_json_and_alone(export, load, name, style):
    checkpoint, _ = export("qwen3_moe", RECIPES[name], f"export.config_style={style}")
    assert differences(load(checkpoint)[0], checkpoint) == []
    inline = (checkpoint / "config.json").read_text()
    tiny.edit_json(checkpoint / "config.json", lambda config: config.pop("quantization_config"))
    loaded, _ = load(checkpoint)
    (checkpoint / "config.json").write_text(inline)
    assert differences(loaded, checkpoint) == []


REFUSED = {
    "q and k differ": ("llama", recipe(rule("nvfp4"), named("fp8", "k_proj")), {}),
    "up_proj left out": ("llama", recipe(rule("fp8"), named("none", "up_proj")), {}),
    "one expert differs": ("qwen3_moe", recipe(rule("nvfp4"), named("fp8", "experts.1.*")), {}),
    "one expert left out": ("qwen3_moe", compressed(rule("int"), named("none", "experts.1.*")), {}),
    "router": ("granitemoe", recipe(rule("fp8", "router")), {}),
    "ragged k in block FP8": ("llama", recipe(rule("fp8_block")), {"head_dim": 32}),
    "in_proj_ba in block FP8": ("qwen3_5_moe_text", recipe(rule("fp8_block")), {}),
    "head in block FP8": ("llama", recipe(rule("fp8_block", "lm_head")), {}),
    "llama4's q in block FP8": ("llama4", recipe(rule("fp8_block", "attention")), {}),
    "MXFP8 in float16": ("llama", recipe(rule("mxfp8")), {"dtype": torch.float16}),
    "Conv1D": ("gpt2", recipe(rule("fp8")), {}),
    "gpt_oss experts": ("gpt_oss", recipe(rule("nvfp4_w4a16")), {}),
    "compressed gpt_oss experts": ("gpt_oss", compressed(rule("mxfp4")), {}),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_the_plan_refuses_fails_or_loads_wrongly(export, load, name):
    family, text, changes = REFUSED[name]
    checkpoint, verdict = export(family, text, **changes)
    assert verdict.status == "no"
    try:
        loaded, _ = load(checkpoint)
    except (AssertionError, AttributeError, IndexError, KeyError, RuntimeError, ValueError) as error:
        print(repr(error))
    else:
        assert differences(loaded, checkpoint)


@pytest.mark.parametrize(
    ("family", "architecture"),
    list(zip(vllm.NO_MODEL, ["GPTNeoForCausalLM", "MptForCausalLM", "OpenAIGPTLMHeadModel"], strict=True)),
)
def test_it_has_no_model_for_the_families_that_the_plan_refuses(load, tmp_path, family, architecture):
    transformers.AutoConfig.for_model(family, architectures=[architecture]).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="not supported"):
        load(tmp_path)


def test_gpt_neox_keeps_its_head_unquantized(export, load):
    checkpoint, _ = export("gpt_neox", recipe(rule("nvfp4_w4a16")))
    head = load(checkpoint)[0].lm_head.weight
    assert torch.equal(head[: tiny.VOCAB], tiny.tensors(checkpoint)["embed_out.weight"])


@pytest.mark.parametrize("lost", ["self_attn.k_proj.input_scale", "mlp.experts.2.up_proj.weight_scale"])
def test_a_tensor_that_vllm_does_not_miss_is_missed_by_the_comparison_and_by_verify(export, load, lost):
    checkpoint, _ = export("qwen3_moe", RECIPES["nvfp4"])
    whole = {name: tensor.clone() for name, tensor in tiny.tensors(checkpoint).items()}
    tiny.edit(checkpoint, lambda tensors: tensors.pop(f"model.layers.1.{lost}"))
    loaded, _ = load(checkpoint)
    assert any(lost.rpartition(".")[2] in error for error in quantize.verify(checkpoint).errors)
    tiny.edit(checkpoint, lambda tensors: tensors.update(whole))
    (difference,) = differences(loaded, checkpoint)
    assert lost in difference
