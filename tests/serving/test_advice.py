"""`quantize advise`, on full-size headers."""

import json
import math
import re
import shlex
from functools import cache
from unittest import mock

import pytest
import transformers

import quantize
from quantize.cli import main
from quantize.config.compose import advice_settings, run_settings
from quantize.planning.advice import measured
from quantize.runs.preparing import advising
from quantize.runs.preparing.preparation import prepare
from tests import headers, tiny
from tests.formats import gguf_models


@pytest.fixture(scope="module", autouse=True)
def _quick():
    untimed = mock.patch("quantize.engine.cost.timing.throughput", return_value=1e9)
    with untimed, mock.patch.object(advising, "load_recipe", cache(advising.load_recipe)):
        yield


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    config, folder = tiny.config("llama", **headers.LLAMA_70B), tmp_path_factory.mktemp("70b")
    headers.save_headers(folder, headers.meta_shapes(config), config)
    gguf_models.save_tokenizer(folder, gguf_models.tokenizer("smollm"))
    return folder


def advised(source, *words):
    return advising.advise(advice_settings([f"model={source}", *words]))


def names(advice):
    return [row["recipe"] for row in advice["recipes"]]


def printed(capsys, source, *words):
    assert main(["advise", f"model={source}", *words]) == 0
    return capsys.readouterr().out


def assert_plans_as_advised(row):
    assert row["fit"]["fits"]
    assert prepare(run_settings(shlex.split(row["command"])[1:])).deployment.as_json() == row["fit"]


@pytest.mark.parametrize(
    ("hardware", "products"), [("b200", "fp4"), ("h100:2", "fp8"), ("a100:2", "int8"), ("mi300x", "fp8")]
)
def test_a_server_is_first_offered_what_it_multiplies_natively(large, hardware, products):
    advice = advised(large, f"hardware={hardware}")
    kinds = [row["products"] for row in advice["recipes"]]
    assert advice["goal"] == "speed" and kinds[0] == products
    assert kinds == sorted(kinds, key=["fp4", "fp8", "int8", None].index)
    assert products != "fp4" or names(advice)[0] == "nvfp4"
    assert not [name for name in names(advice) if name.endswith(("_gptq", "_awq"))]
    assert_plans_as_advised(advice["recipes"][0])


def test_quality_is_in_measured_order(large):
    offered = names(advised(large, "hardware=h100:2", "goal=quality"))
    assert offered == [name for name in measured() if name in offered] and len(offered) > 2


def test_a_budget_spends_what_is_left_and_comes_first_only_for_quality(large):
    # Eight bits just fit beside a shorter cache, and a longer one leaves a budget nothing to spend.
    advice = advised(large, "hardware=h100", "context=20480", "goal=quality")
    assert names(advice)[0] == "auto" and not advice["source_fits"] and advice["passed_over"]["fp8"] == "too large"
    assert [override.partition("=")[0] for override in advice["recipes"][0]["overrides"]] == ["recipe.size"]
    for row in advice["recipes"][:2]:
        assert_plans_as_advised(row)
    assert names(advised(large, "hardware=h100", "context=20480"))[0] == "w4a8"


def test_a_laptop_is_offered_the_budget_in_gguf(large):
    advice = advised(large, "hardware=mac:93GB", "context=512")  # between Q6_K and Q8_0
    assert advice["goal"] == "quality" and names(advice)[0] == "gguf_auto"
    assert "recipe.size=" in advice["recipes"][0]["command"]


@pytest.mark.parametrize(("hardware", "context"), [("rtx4090:2", 32768), ("l4:2", 16384)])
def test_a_70b_fits_two_24_gb_cards_in_vllm_with_larger_groups(large, hardware, context):
    advice = advised(large, f"hardware={hardware}")
    row = next(row for row in advice["recipes"] if row["served_by"] == "vLLM")
    assert "group_size" in row["command"] and row["kl"] is None and row["fit"]["tp"] == 2
    assert (advice["context"], advice["context_wanted"]) == (context, 32768)
    assert_plans_as_advised(row)


@pytest.mark.slow
def test_a_budget_goes_below_the_smallest_gguf_mix(large):
    (row,) = advised(large, "hardware=rtx5090", "context=4096")["recipes"]
    assert row["recipe"] == "gguf_auto" and row["fit"]["sequences"] == 1
    assert_plans_as_advised(row)


@pytest.mark.parametrize(
    ("words", "form", "step"),
    [
        (["hardware=l4"], "l4:{}", 1),
        (["hardware=l4:2", "tp=2"], "l4:{}", 2),
        (["hardware=a10:12GB"], "a10:{}:12GB", 1),
        pytest.param(["hardware=cpu"], "cpu:{}GB", 1, marks=pytest.mark.slow),
    ],
)
def test_when_nothing_fits_it_names_the_least_machine_that_would_do(large, words, form, step):
    advice, others = advised(large, *words, "context=32768"), [*words[1:], "context=32768"]
    assert not advice["recipes"] and not advice["unsupported"]
    enough = int(re.fullmatch(form.format(r"(\d+)"), advice["shortfall"]["would_fit"])[1])
    assert advised(large, f"hardware={form.format(enough)}", *others)["recipes"]
    assert not advised(large, f"hardware={form.format(enough - step)}", *others)["recipes"]


def test_the_shortfall_is_that_of_the_smallest_plan(large, capsys):
    # 68.45 billion weights in 4.125 bits, the two tables in 16, and a byte for each key and value of 32,768 tokens.
    needed = 80 * 8192 * (2 * 8192 + 2 * 1024 + 3 * 28672) * 4.125 / 8 + 4 * 8192 * 128256 + 80 * 2048 * 32768
    missing = advised(large, "hardware=l4")["shortfall"]["missing_bytes"]
    assert missing == pytest.approx(needed - 0.92 * 23034 * 2**20, rel=1e-3)
    text = printed(capsys, large, "hardware=l4")
    assert f"{missing / 1e9:.2f} GB too much" in text and "would fit hardware=l4:3" in text


def test_a_vision_models_size_includes_its_tower(tmp_path, capsys):
    config = transformers.AutoConfig.for_model("gemma3")
    shapes = headers.meta_shapes(config)
    advice = advised(headers.save_headers(tmp_path, shapes, config), "hardware=h100")
    tower = sum(2 * math.prod(shape) for name, shape in shapes.items() if "language_model" not in name)
    assert advice["source_bytes"] == sum(2 * math.prod(shape) for shape in shapes.values())
    assert advice["vision_bytes"] == pytest.approx(tower, rel=0.01)
    assert "of vision tower" in printed(capsys, tmp_path, "hardware=h100")


def test_an_export_that_drops_the_tower_says_so(model, capsys):
    assert "leave out the vision tower" in printed(capsys, model("qwen3_5_moe"), "hardware=mac")
    assert "leave out the vision tower" not in printed(capsys, model("qwen3_5_moe"), "hardware=h100")


@pytest.mark.parametrize(
    ("family", "sizes", "hardware", "reason"),
    [
        ("mpt", {"d_model": 7168, "n_heads": 64, "n_layers": 48}, "l4", "it has no model for mpt"),
        ("gpt_neox", {}, "cpu", "no tested mapping to llama.cpp"),
        ("gpt_neox", {}, "cpu:1GB", "no tested mapping to llama.cpp"),
    ],
)
def test_an_unsupported_model_is_called_that_once(tmp_path, capsys, family, sizes, hardware, reason):
    config = transformers.AutoConfig.for_model(family, **sizes)
    text = printed(capsys, headers.save_headers(tmp_path, headers.meta_shapes(config), config), f"hardware={hardware}")
    assert text.count(reason) == text.count("not supported") == 1 and "Nothing fits" not in text


def test_attention_or_experts_that_vllm_lacks_are_named_once(model, capsys):
    assert printed(capsys, model("gpt_oss"), "hardware=h100").count("only as stacks") == 1
    assert printed(capsys, model("glm5_next"), "hardware=a100").count("no backend on Ampere") == 1


def test_a_model_that_transformers_lacks_gets_commands_that_need_not_run_it(own_model):
    folder = own_model("llama")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "novel", "architectures": ["Novel"]}))
    advice = advised(folder, "hardware=h100")
    assert "no model_type novel" in advice["cannot_run"]
    assert min(row["fit"]["weight_bytes"] for row in advice["recipes"]) < advice["source_bytes"] / 2
    for row in advice["recipes"]:
        assert not quantize.plan(row["recipe"], overrides=shlex.split(row["command"])[2:]).needs_data


def test_the_text_says_where_the_order_is_from_and_json_has_the_same_rows(large, capsys):
    text = printed(capsys, large, "hardware=h100:2")
    assert "our benchmarks measured on small models" in text and "goal=quality" in text and "native FP8" in text
    rows = json.loads(printed(capsys, large, "hardware=h100:2", "--json"))["recipes"]
    assert rows and all(row["command"] in text for row in rows)
    assert quantize.advise(large, "h100:2", overrides={"goal": "speed"}) == rows


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "Name the model and the machine"),
        (["recipe=fp8"], "and not recipe"),
        (["goal=fast"], "'speed' or 'quality'"),
    ],
)
def test_mistakes_are_named(large, capsys, words, message):
    assert main(["advise", f"model={large}", *words]) == 2
    assert message in capsys.readouterr().err
