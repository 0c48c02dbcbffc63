"""`hardware=` and `recipe.size=`."""

import json
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

import quantize
from quantize import QuantizeError
from quantize.cli import main
from quantize.config.compose import run_settings
from quantize.config.locations import RECIPES, shipped
from quantize.formats.sources import open_source
from quantize.planning.advice import measured
from quantize.runs import quantizing
from quantize.runs.preparing.preparation import prepare
from quantize.serving.kv_cache import Cache
from tests import headers, tiny
from tests.conftest import NO_STATE, SMALL


@pytest.fixture(scope="module", autouse=True)
def _untimed():
    with mock.patch("quantize.engine.cost.timing.throughput", return_value=1e9):
        yield


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    config, folder = tiny.config("llama", **headers.LLAMA_70B), tmp_path_factory.mktemp("70b")
    headers.save_headers(folder, headers.meta_shapes(config), config)
    return folder


def fit(source, *words):
    return prepare(run_settings([f"model={source}", *words])).deployment


def printed(capsys, *words):
    assert main([*map(str, words)]) == 0
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("recipe", "hardware", "support"),
    [
        ("fp8_dynamic", "h100", "native"),
        ("fp8_dynamic", "a100", "fallback"),
        ("fp8_block_plain", "l40s", "fallback"),
        ("nvfp4", "H100:2", "fallback"),
        ("nvfp4", "rtx5090", "native"),
        ("nvfp4", "mi300x", "emulated"),
        ("nvfp4_w4a16", "mi300x", "no"),
        ("nvfp4_kv", "mi355x", "no"),
        ("int8", "b200", "no"),
        ("w4a8", "h200", "native"),
        ("w4a8", "b200", "no"),
        ("mlx_4bit", "mac", "native"),
        ("mlx_4bit", "h100", "no"),
        ("int4", "mac:64GB", "no"),
    ],
)
def test_each_scheme_has_its_kernel(model, recipe, hardware, support):
    assert fit(model("llama", head_dim=128), f"recipe={recipe}", f"hardware={hardware}").support == support


@pytest.mark.parametrize("family", ["llama", "phi3", "gpt2", "gemma3", "gpt_oss", "qwen3_5_moe_text"])
def test_the_cache_is_as_large_as_the_one_that_transformers_fills(model, family):
    stock = tiny.stock(model(family))
    cache = transformers.DynamicCache(config=stock.config)
    stock(tiny.token_ids(1, 24), past_key_values=cache, use_cache=True)
    held = [layer for layer in cache.layers if isinstance(getattr(layer, "keys", None), torch.Tensor)]
    # A sliding layer keeps one token less than its window, since the next brings its own.
    values = sum(2 * one.keys[:, :, 0].numel() * (one.keys.shape[2] + one.is_sliding) for one in held)
    ours = Cache(open_source(str(model(family))))
    assert ours.sequence_bytes(24) - ours.sequence_bytes(0) == 2 * values  # less any recurrent state


def test_ranks_copy_a_latent_and_any_head_that_they_cannot_divide(model):
    latent, grouped = (open_source(str(model(family))) for family in ("deepseek_v3", "llama"))
    assert Cache(latent, "fp8", tp=4).sequence_bytes(10) == 4 * 2 * 10 * (128 + 16)
    assert [Cache(grouped, tp=tp).sequence_bytes(10) for tp in (1, 2, 4)] == [5120, 5120, 10240]


def test_the_plan_says_whether_it_fits_and_how_to_serve_it(large, capsys):
    text = printed(capsys, "plan", "recipe=fp8_dynamic", f"model={large}", "hardware=h100:2", "context=65536")
    assert re.search(r"fp8_dynamic +native", text) and "fits: 72.67 GB of weights and 21.47 GB of cache" in text
    assert "vllm serve CHECKPOINT --tensor-parallel-size 2 --max-model-len 65536" in text
    assert not fit(large, "recipe=fp8_dynamic", "hardware=h100").fits


@pytest.mark.parametrize(
    ("hardware", "mib"),
    [
        ("h100", 81559),
        ("l40s", 46068),
        ("a10", 23028),
        ("h20", 97871),
        ("gh200", 97871),
        ("b300", 275040),
        ("gb300", 284208),
    ],
)
def test_a_gpu_has_the_memory_that_its_driver_reports_at_vllms_share(model, hardware, mib):
    assert fit(model("llama"), "recipe=fp8", f"hardware={hardware}").usable_bytes == int(0.92 * mib * 2**20)


def test_a_70b_model_in_fp8_fits_one_h100_with_a_short_context(large):
    assert fit(large, "recipe=fp8_dynamic", "hardware=h100", "context=8192").fits


@pytest.mark.parametrize(("family", "hardware"), [("qwen3_moe", "b200"), ("qwen3_moe", "rtx5090"), ("llama", "mi355x")])
def test_mxfp4_is_refused_where_its_inputs_would_be_rounded(model, family, hardware):
    assert "mxfp4_w4a4" in fit(model(family), "recipe=mxfp4", f"hardware={hardware}").refusal
    assert fit(model(family), "recipe=mxfp4_w4a4", f"hardware={hardware}").support == "native"


def test_gpus_that_cannot_share_the_heads_become_a_pipeline(model, capsys):
    content = json.loads(printed(capsys, "plan", "recipe=fp8", f"model={model('llama')}", "hardware=h100:6", "--json"))
    assert "--tensor-parallel-size 2 --pipeline-parallel-size 3" in content["serve_command"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["hardware=h10"], "unknown hardware 'h10'.*h100"),
        (["hardware=h100:0"], "a count from 1"),
        (["hardware=2xh100:"], "NAME:COUNT"),
        (["hardware=mac:64"], "mac:64GB"),
        (["context=100"], "context is for hardware"),
        (["hardware=h100:3", "tp=2"], "does not divide"),
        (["hardware=h100", "context=2000"], "more than the 1,024 tokens"),
    ],
)
def test_mistakes_are_named(plan, model, words, message):
    with pytest.raises(QuantizeError, match=message):
        plan("fp8", model("llama"), *words)


def test_a_run_is_refused_for_hardware_that_cannot_serve_it(model, run, tmp_path):
    with pytest.raises(QuantizeError, match="b200 does not serve int8"):
        run("int8", model("llama"), "hardware=b200")
    for hardware, support in (("a100", "fallback"), ("h100", "native")):  # the second only asks again
        done = quantize.run(
            "fp8_dynamic", model("llama"), out=tmp_path, overrides=["eval=none", f"hardware={hardware}"]
        )
        assert done.metrics["hardware"]["kernels"] == {"fp8_dynamic": support}


def test_a_size_holds_the_whole_folder_and_a_second_one_is_not_measured_again(model, tmp_path):
    sizes = {}
    with mock.patch.object(quantizing, "measure", wraps=quantizing.measure) as measure:
        for size in (460_000, 540_000):
            words = [*SMALL, *NO_STATE, f"recipe.size={size}", "hardware=h100"]
            done = quantize.run("auto", model("llama"), out=tmp_path / str(size) / "run", overrides=words)
            assert sum(file.stat().st_size for file in done.checkpoint.iterdir()) <= size
            sizes[size] = done.metrics["output_bytes"]
            assert set(done.metrics["hardware"]["kernels"].values()) == {"native"}
    assert measure.call_count == 1 and sizes[540_000] - sizes[460_000] > 60_000


@pytest.mark.parametrize(
    ("hardware", "export", "floor", "ladder"),
    [
        ("b200", "modelopt", "nvfp4", "fp8"),
        ("h100", "modelopt", "nvfp4_w4a16", "fp8"),
        ("mi300x", "compressed_tensors", "int4/g32", "fp8_dynamic"),
    ],
)
def test_a_budget_spends_on_what_the_hardware_runs(plan, model, hardware, export, floor, ladder):
    made = plan("auto", model("llama"), "recipe.size=500kB", f"hardware={hardware}")
    assert (made.export, made.rules[0].scheme, made.recipe.ladder) == (export, floor, (ladder,))


@pytest.mark.parametrize(("size", "message"), [("100kB", "Raise it"), ("1GB", "Lower it"), ("large", "byte")])
def test_a_size_that_cannot_be_kept_is_refused(plan, model, size, message):
    with pytest.raises(QuantizeError, match=message):
        plan("auto", model("llama"), f"recipe.size={size}")


def test_every_shipped_recipe_is_measured_and_in_the_manual():
    manual = (Path(__file__).parents[2] / "docs/recipes.md").read_text()
    assert measured().keys() == shipped(RECIPES).keys()
    for name, row in measured().items():
        kl = "not measured" if row["kl"] is None else f"{row['kl']:.3f}"
        assert re.search(rf"^\| `{name}` .*\| {row['bits']:.2f} \| {kl}", manual, re.MULTILINE), name


def test_a_config_that_lists_no_layer_types_has_its_familys_windows(own_model):
    folder = own_model("gemma3")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"layer_types": None, "sliding_window_pattern": 2}))
    source, window = open_source(str(folder)), config["sliding_window"]
    assert Cache(source).sequence_bytes(3 * window) == 2 * Cache(source).sequence_bytes(window)


def test_yarn_stretches_the_context(own_model):
    folder = own_model("llama")
    config = json.loads((folder / "config.json").read_text())
    longest, yarn = config["max_position_embeddings"], {"rope_type": "yarn", "factor": 4.0}
    (folder / "config.json").write_text(json.dumps(config | {"rope_parameters": config["rope_parameters"] | yarn}))
    assert fit(folder, "recipe=fp8", "hardware=h100", f"context={4 * longest}").context == 4 * longest
    with pytest.raises(QuantizeError, match="is more than"):
        fit(folder, "recipe=fp8", "hardware=h100", f"context={4 * longest + 1}")
