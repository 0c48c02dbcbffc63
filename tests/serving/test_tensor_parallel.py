"""Tensor parallelism. tests/engines/vllm holds these rules to vLLM's loader."""

import json

import pytest
import transformers

import quantize
from quantize import QuantizeError
from quantize.cli import main
from tests import headers, tiny

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
QWEN_7B = {"hidden_size": 3584, "intermediate_size": 18944, "num_attention_heads": 28, "num_key_value_heads": 4}
QWEN_30B = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_attention_heads": 32, "num_key_value_heads": 4}
QWEN_30B |= {"head_dim": 128, "num_experts": 16}


@pytest.fixture
def full_width(tmp_path):
    def saved(family, sizes):
        config = transformers.AutoConfig.for_model(family, **tiny.BASE | {"num_hidden_layers": 1} | sizes)
        return headers.save_headers(tmp_path / "source", headers.meta_shapes(config), config)

    return saved


@pytest.mark.parametrize(
    ("family", "shape", "arguments", "sizes"),
    [
        ("llama", LLAMA_8B, ["fp8"], (1, 2, 4, 8, 16, 32)),
        ("llama", LLAMA_8B, ["fp8_block"], (1, 2, 4, 8, 16)),  # 14,336 / 32 is 3.5 tiles
        ("qwen2", QWEN_7B, ["int4", "recipe.rules.linear.group_size=128"], (1, 2, 4)),
        ("qwen3_moe", QWEN_30B, ["nvfp4_moe"], (1, 2, 4, 8, 16)),
        ("qwen3_moe", QWEN_30B | {"num_experts": 4}, ["fp8"], (1, 2, 4)),
        ("qwen3_moe", QWEN_30B, ["mxfp8"], (1, 2, 4, 8)),
        ("qwen3_moe", QWEN_30B, ["fp8_block"], (1, 2)),
        ("qwen3_moe", QWEN_30B, ["int4", "recipe.rules.linear.group_size=64"], (1, 2, 4)),
        ("phi3", LLAMA_8B | {"num_key_value_heads": 16, "hidden_size": 2048}, ["fp8_block"], (1, 2, 4, 8)),
    ],
)
def test_the_plan_lists_the_sizes_that_fit(plan, full_width, family, shape, arguments, sizes):
    assert plan(arguments[0], full_width(family, shape), *arguments[1:]).verdicts["vllm"].tp_sizes == sizes


@pytest.mark.parametrize(
    ("name", "family", "tp", "words"),
    [
        ("fp8", "llama", 3, "cannot divide the 4 heads"),
        ("fp8", "qwen3_5_moe_text", 4, "2 heads of linear_num_key_heads"),
        (
            "int4",
            "llama",
            2,
            "48 of the 96 inputs of model.layers.{0..1}.mlp.down_proj, and int4/g32 needs",
        ),
    ],
)
def test_a_size_that_does_not_fit_is_refused_with_those_that_do(plan, model, name, family, tp, words):
    source = model(family, intermediate_size=96)
    with pytest.raises(QuantizeError, match="Use a tp of 1") as refusal:
        plan(name, source, f"tp={tp}")
    assert words in str(refusal.value)
    assert {one.status for one in plan(name, source, f"tp={tp}", "recipe.serve=[]").verdicts.values()} == {"no"}


def test_experts_that_only_some_kernels_take(plan, full_width):
    source = full_width("qwen3_moe", QWEN_30B)
    assert "CUTLASS" in plan("nvfp4_moe", source, "tp=8").verdicts["vllm"].notes[0]
    assert "Triton" in plan("fp8_block", source, "tp=4").verdicts["vllm"].reasons[0]


@pytest.mark.parametrize("value", ["0", "-2", "1.5", "true", "two"])
def test_tp_is_a_positive_whole_number(plan, model, value):
    with pytest.raises(QuantizeError, match="tp"):
        plan("fp8", model("llama"), f"tp={value}")


def test_a_run_records_its_size_and_its_card_lists_all(model, run, capsys):
    plain, divided = (run("int4", model("llama"), *more) for more in ((), ("tp=2",)))
    assert "sizes that fit: 1, 2, 4" in (plain.checkpoint / "README.md").read_text()
    assert "vllm serve . --tensor-parallel-size 2" in (divided.checkpoint / "README.md").read_text()
    assert quantize.verify(divided.checkpoint).report["serving"]["vllm"]["tp"] == 2
    assert plain.manifest["files"] == divided.manifest["files"]
    assert main(["plan", "recipe=int4", f"model={model('llama')}", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["serving"]["vllm"]["tp_sizes"] == [1, 2, 4]
