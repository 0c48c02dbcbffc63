"""vLLM loads what stock transformers is made to refuse, and what was stored under other names than the usual ones."""

import json

import pytest

from tests.engines.vllm.cases import CHANGES, compressed, recipe, rule
from tests.engines.vllm.compare import differences, misfits
from tests.source import test_naming as stored


@pytest.mark.parametrize(
    ("family", "text"),
    [
        ("granitemoe", compressed(rule("fp8_dynamic"))),
        ("qwen3_moe", compressed(rule("nvfp4_w4a16"))),
        ("qwen3_moe", compressed(rule("int", "attention"))),
        ("llama", recipe(rule("fp8"))),
    ],
)
def test_the_key_that_stops_transformers_means_nothing_to_vllm(model, run, load, family, text):
    checkpoint = run(text, model(family, **CHANGES[family])).checkpoint
    assert "transformers_weights" in json.loads((checkpoint / "config.json").read_text())
    assert differences(load(checkpoint)[0], checkpoint) == []


def test_nor_does_it_in_the_fp8_export(model, run, load):
    checkpoint = run(recipe(rule("fp8_block"), export="fp8"), model("granitemoe", **CHANGES["granitemoe"])).checkpoint
    assert "transformers_weights" in json.loads((checkpoint / "config.json").read_text())
    assert list(misfits(load(checkpoint)[0])) == []


def test_the_experts_group_may_come_first(model, run, load):
    text = compressed(rule("fp8_dynamic"), rule("int", "routed_expert"))
    checkpoint = run(text, model("deepseek_v3", **CHANGES["deepseek_v3"])).checkpoint
    assert differences(load(checkpoint)[0], checkpoint) == []


@pytest.mark.parametrize("make", [recipe, compressed])
@pytest.mark.parametrize(
    ("family", "changes", "store"),
    [*stored.CASES, ("granitemoe", {}, stored.as_in_memory), ("qwen3_5_moe", CHANGES["qwen3_5_moe"], stored.no_prefix)],
)
def test_a_source_under_unusual_names_loads(own_model, run, load, family, changes, store, make):
    store(source := own_model(family, **changes))
    checkpoint = run(make(rule("nvfp4_w4a16"), rule("none", layers=[0])), source).checkpoint
    assert differences(load(checkpoint)[0], checkpoint) == []
