"""Recipes inferred from other people's files plan back to what those files say."""

import json
import random
import re

import pytest
import transformers

import quantize
from quantize.config.base import validate
from quantize.config.recipe import Recipe
from quantize.formats.description import Description, Storage
from quantize.formats.sources import open_source
from quantize.inspection.inference import infer_recipe
from quantize.planning.select import rule_of_each
from tests import headers, tiny


def glm(folder):
    config = transformers.AutoConfig.for_model("glm5_next")
    config.text_config.n_routed_experts = 4  # the file has one entry for all of a layer's experts
    shapes = headers.meta_shapes(config)
    return headers.save_headers(folder, shapes | headers.glm_mtp_layer(shapes, like=43, number=45), config)


def qwen3_235b(folder):
    sizes = {"vocab_size": 151936, "hidden_size": 4096, "num_attention_heads": 64, "num_key_value_heads": 4}
    sizes |= {"head_dim": 128, "num_experts": 128, "moe_intermediate_size": 1536}
    one = headers.meta_shapes(transformers.Qwen3MoeConfig(num_hidden_layers=1, **sizes))
    shapes = {name.replace("layers.0.", f"layers.{i}."): shape for i in range(94) for name, shape in one.items()}
    return headers.save_headers(folder, shapes, transformers.Qwen3MoeConfig(num_hidden_layers=94, **sizes))


def qwen3_5(folder):
    config = transformers.AutoConfig.for_model("qwen3_5_moe")
    config.text_config.num_experts = 4  # the file has one entry for each stack
    return headers.save_headers(folder, headers.meta_shapes(config), config)


def qwen3_8(folder):
    config = tiny.config("qwen3_5_moe_text", num_hidden_layers=92, num_experts=10)
    return headers.save_headers(folder, headers.meta_shapes(config), config)


@pytest.mark.parametrize(
    ("file", "source", "rules", "matrices"),
    [
        ("hf_quant_config.json", glm, 9, 494 - 43 + 43 * 4 * 3),
        ("sinq.meta.json.gz", qwen3_235b, 1, 36_566),
        ("mlx_validation.json", qwen3_5, 2, 512 - 120 + 120 * 4),
        ("quant_summary.txt", qwen3_8, 2, 69 * 6 + 23 * 4 + 92 * 10 * 3),
    ],
)
@pytest.mark.slow
def test_a_published_file_gives_a_short_recipe_that_plans_back(
    as_json, shared, tmp_path, file, source, rules, matrices
):
    report = as_json("reproduce", shared(f"published/{file}"), f"model={source(tmp_path / 'source')}", "dry_run=true")
    assert report["assignment"] == {"compared": matrices, "equal": matrices, "differences": []}
    assert report["recipe"]["text"].count("scheme:") <= rules and report["checkpoint"] is None
    if file == "sinq.meta.json.gz":
        assert report["shapes"]["equal"] == matrices
        return
    # Other tests hold these shipped recipes against the same files, with none of this code.
    shipped = {glm: "mixed_precision", qwen3_5: "mlx_nvfp4", qwen3_8: "nvfp4_moe"}[source]
    saved, known = (quantize.plan(recipe, tmp_path / "source") for recipe in (report["recipe"]["path"], shipped))
    assert stored(saved) == stored(known) and saved.recipe.kv_cache == known.recipe.kv_cache
    assert any("8 of each layer's 10 experts" in line for line in report["unknown"]) == (source is qwen3_8)


def stored(plan):
    return {name: (one.scheme.label, one.scale_encoding) for name, one in (plan.choices | plan.convolutions).items()}


def test_the_pasted_meta_file_plans_back_on_a_custom_model(as_json, shared):
    file = shared("published/nvfp4_meta.pasted.txt")
    report = as_json("reproduce", file, "custom._target_=examples.two_tower.build", "dry_run=true", status=1)
    assert report["assignment"] == {"compared": 504, "equal": 504, "differences": []}
    assert report["shapes"]["equal"] == 0  # the example has toy widths
    assert report["recipe"]["text"].count("scheme:") == 3 and "x2t_image, t2i" in " ".join(report["unknown"])


@pytest.mark.parametrize("seed", range(12))
def test_any_assignment_comes_back_in_25_rules(model, seed):
    source, chance = open_source(str(model("glm5_next"))), random.Random(seed)
    storages = [None, Storage("fp8"), Storage("int", 4, 32, calibrator=("mse",)), Storage("nvfp4")][: 2 + seed % 3]
    grain = [r"\d+", r"(?<=experts)\.\d+", r"\.\w+$|(?<=experts)\.\d+", "^$"][seed % 4]
    drawn = {}
    for name in source.matrices:
        drawn.setdefault(re.sub(grain, "", name), chance.choice(storages))
    wanted = {name: storage for name in source.matrices if (storage := drawn[re.sub(grain, "", name)])}
    recipe = validate(Recipe, infer_recipe(Description("", "", "modelopt", {}), wanted, source), "recipe")
    taken = {matrix: recipe.rules[name].scheme for matrix, name in rule_of_each(recipe.rules, source).items()}
    assert {name: scheme for name, scheme in taken.items() if scheme != "none"} == {
        name: storage.scheme for name, storage in wanted.items()
    }
    assert len(recipe.rules) <= 25


def test_exceptions_are_said_by_layer_and_by_name(as_json, model, tmp_path):
    layers = {f"model.layers.{i}.mlp.experts": "FP8" if i in (0, 3) else "NVFP4" for i in range(4)}
    layers["model.layers.3.self_attn.o_proj"] = "MXFP8"
    entries = {name: {"quant_algo": algorithm} for name, algorithm in layers.items()}
    (tmp_path / "theirs").write_text(json.dumps({"quant_algo": "MIXED_PRECISION", "quantized_layers": entries}))
    report = as_json("reproduce", "theirs", f"model={model('qwen3_5_moe_text')}", "dry_run=true")
    assert sorted(line.partition(": ")[2] for line in report["recipe"]["text"].splitlines()[-3:]) == [
        "{roles: [attention], names: [o_proj], scheme: mxfp8}",
        "{roles: [routed_expert], layers: [1..2], scheme: nvfp4}",
        "{roles: [routed_expert], scheme: fp8}",
    ]
