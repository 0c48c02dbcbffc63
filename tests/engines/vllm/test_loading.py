"""vLLM's loader reads our exports rightly, and fails on those that the plan refuses."""

from pathlib import Path
from typing import NamedTuple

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
    """Return a function that writes a tiny checkpoint, and gives it with the plan's verdict for vLLM."""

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


OTHERS = [name for name, (kind, _) in tiny.ARCHITECTURES.items() if vllm.is_checked(kind) and name not in MAIN]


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


class Refusal(NamedTuple):
    """A checkpoint that the plan refuses for vLLM, and how vLLM's loader fails on it."""

    family: str
    recipe: str
    reason: str  # words of the plan's reason
    error: type[Exception]
    function: str  # the function of vLLM in which the error arises
    message: str | None = None  # None for a bare assert
    changes: dict | None = None  # to the tiny model


REFUSED = {
    "q and k differ": Refusal(
        "llama",
        recipe(rule("nvfp4"), named("fp8", "k_proj")),
        reason="qkv_proj, whose parts must all have the same scheme",
        error=ValueError,
        function="_resolve_quant_algo",
        message="Mixed quant_algo within fused layer .*qkv_proj",
    ),
    "up_proj left out": Refusal(
        "llama",
        recipe(rule("fp8"), named("none", "up_proj")),
        reason="gate_up_proj, whose parts must all have the same scheme",
        error=ValueError,
        function="is_layer_skipped",
        message="some but not all shards of .*gate_up_proj are quantized",
    ),
    "one expert differs": Refusal(
        "qwen3_moe",
        recipe(rule("nvfp4"), named("fp8", "experts.1.*")),
        reason="experts and projections must all have the same scheme",
        error=RuntimeError,
        function="_load_w2",
        message=r"tensor a \(128\) must match the size of tensor b \(256\)",
    ),
    "one expert left out": Refusal(
        "qwen3_moe",
        compressed(rule("int"), named("none", "experts.1.*")),
        reason="experts and projections must all have the same scheme",
        error=AttributeError,
        function="load_weights",
        message=r"no parameter 'w2_weight' for checkpoint weight '.*experts\.1\.down_proj",
    ),
    "router": Refusal(
        "granitemoe",
        recipe(rule("fp8", "router")),
        reason="never quantizes this family's routers",
        error=ValueError,
        function="_load_module",
        message="no module or parameter named '.*router'",
    ),
    "ragged k in block FP8": Refusal(
        "llama",
        recipe(rule("fp8_block")),
        reason="qkv_proj, so in block FP8 each needs a multiple of 128 rows",
        error=RuntimeError,
        function="load_qkv_weight",
        message="exceeds dimension size",
        changes={"head_dim": 32},
    ),
    "in_proj_ba in block FP8": Refusal(
        "qwen3_5_moe_text",
        recipe(rule("fp8_block")),
        reason="in_proj_ba, so in block FP8 each needs a multiple of 128 rows",
        error=RuntimeError,
        function="load_merged_column_weight",
        message="exceeds dimension size",
    ),
    "head in block FP8": Refusal(
        "llama",
        recipe(rule("fp8_block", "lm_head")),
        reason="splits a head's scales by vocabulary row",
        error=AssertionError,
        function="vocab_parallel_embedding.weight_loader",
    ),
    "llama4's q in block FP8": Refusal(
        "llama4",
        recipe(rule("fp8_block", "attention")),
        reason="reorders the rows of",
        error=ValueError,
        function="permute_qk_weight_for_rotary",
        message="too many values to unpack",
    ),
    "MXFP8 in float16": Refusal(
        "llama",
        recipe(rule("mxfp8")),
        reason="MXFP8 only in bfloat16",
        error=ValueError,
        function="create_engine_config",
        message="float16 is not supported for quantization method modelopt_mxfp8",
        changes={"dtype": torch.float16},
    ),
    "Conv1D": Refusal(
        "gpt2",
        recipe(rule("fp8")),
        reason="transposes the quantized Conv1D weights",
        error=AssertionError,
        function="load_qkv_weight",
    ),
    "gpt_oss experts": Refusal(
        "gpt_oss",
        recipe(rule("nvfp4_w4a16")),
        reason="gpt_oss experts only as stacks",
        error=RuntimeError,
        function="_load_unquantized_expert",
        message="must match the size of tensor",
    ),
    "compressed gpt_oss experts": Refusal(
        "gpt_oss",
        compressed(rule("mxfp4")),
        reason="gpt_oss experts only as stacks",
        error=RuntimeError,
        function="_load_unquantized_expert",
        message="must match the size of tensor",
    ),
}


@pytest.mark.parametrize("case", REFUSED.values(), ids=list(REFUSED))
def test_what_the_plan_refuses_fails_in_vllm_for_the_reason_given(export, load, case):
    checkpoint, verdict = export(case.family, case.recipe, **case.changes or {})
    assert verdict.status == "no" and case.reason in " ".join(verdict.reasons)
    with pytest.raises(case.error, match=case.message) as caught:
        load(checkpoint)
    innermost = [f"{Path(frame.path).stem}.{frame.name}" for frame in caught.traceback[-2:]]
    assert any(place.endswith(case.function) for place in innermost), innermost


@pytest.mark.parametrize(
    ("family", "architecture"),
    [("gpt_neo", "GPTNeoForCausalLM"), ("mpt", "MptForCausalLM"), ("openai-gpt", "OpenAIGPTLMHeadModel")],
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
