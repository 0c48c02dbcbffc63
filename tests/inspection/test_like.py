"""`recipe=like:FILE_OR_ID`: a published assignment, by role and place, on another model."""

import json
from collections import Counter, defaultdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

import quantize
from quantize import QuantizeError
from quantize.inspection.like.transfer import resampled
from tests import headers, tiny
from tests.conftest import NO_STATE, SMALL
from tests.formats import gguf_models
from tests.inspection.test_inference import glm

ATTENTION = [f"self_attn.{name}_proj" for name in "qkvo"]
MLP = [f"mlp.{name}_proj" for name in ("gate", "up", "down")]


@pytest.fixture
def published(tmp_path):
    """Return a function that writes an hf_quant_config.json, from algorithms by module and layer."""

    def write(algorithms=None, **keys):
        entries = {
            f"model.layers.{layer}.{module}": {"quant_algo": algorithm}
            for module, column in (algorithms or {}).items()
            for layer, algorithm in enumerate(column)
            if algorithm
        }
        section = {"quant_algo": "MIXED_PRECISION", "quantized_layers": entries} if entries else {}
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": section | keys}))
        return f"like:{tmp_path / 'hf_quant_config.json'}"

    return write


def stored(plan):
    return {name: (one.scheme.label, one.scale_encoding) for name, one in (plan.choices | plan.convolutions).items()}


def column(plan, leaf):
    """Return the scheme of one projection in each layer that has it."""
    matrices = {m.layer: m for m in plan.source.matrices.values() if m.name.endswith(leaf)}
    return [plan.choices[m.name].scheme.label if m.name in plan.choices else None for m in matrices.values()]


def by_role(plan):
    found = defaultdict(set)
    for name, choice in plan.choices.items():
        found[plan.source.matrices[name].role].add(choice.scheme.label)
    return dict(found)


@pytest.mark.parametrize(
    ("file", "family", "shipped"),
    [
        ("quant_summary.txt", "granitemoe", "nvfp4_moe"),
        ("quant_summary.txt", "qwen3_5_moe_text", "nvfp4_moe"),
        ("hf_quant_config.json", "deepseek_v3", "mixed_precision"),
        ("hf_quant_config.json", "olmoe", "mixed_precision"),
        ("nvfp4_meta.pasted.txt", "phi3", "nvfp4_w4a16"),
        ("nvfp4_meta.pasted.txt", "qwen3_moe", "nvfp4_w4a16"),
        ("mlx_validation.json", "qwen3_moe", "mlx_nvfp4"),
        ("mlx_validation.json", "llama", "mlx_nvfp4"),
        pytest.param("sinq.meta.json.gz", "llama", "sinq_3bit", marks=pytest.mark.slow),
    ],
)
def test_a_published_file_gives_another_model_what_its_shipped_recipe_does(model, shared, file, family, shipped):
    # Other tests hold these recipes against the same files, with none of this code.
    source = model(family, num_key_value_heads=4)  # so that keys fill a tile of block FP8
    like, known = (quantize.plan(recipe, source) for recipe in (f"like:{shared(f'published/{file}')}", shipped))
    assert stored(like) == stored(known)
    assert (like.export, like.recipe.kv_cache) == (known.export, known.recipe.kv_cache)


def test_glms_mix_on_a_dense_70b_has_its_first_layers_in_8_bits_and_is_served(shared, tmp_path):
    config = tiny.config("llama", **headers.LLAMA_70B)
    source = headers.save_headers(tmp_path, headers.meta_shapes(config), config)
    plan = quantize.plan(f"like:{shared('published/hf_quant_config.json')}", source, overrides=["data=builtin"])
    assert column(plan, "down_proj") == ["mxfp8"] * 5 + ["nvfp4"] * 75  # GLM has 3 dense layers in 45, and then its MTP
    assert column(plan, "o_proj") == ["fp8_block"] * 80 and plan.verdicts["vllm"].status == "yes"


@pytest.mark.slow
def test_glm_gets_its_own_mix_but_for_what_vllm_cannot_serve(shared, tmp_path):
    recipes, source = (f"like:{shared('published/hf_quant_config.json')}", "mixed_precision"), glm(tmp_path)
    like, known = (quantize.plan(recipe, source, overrides=["data=builtin"]) for recipe in recipes)
    assert (like.verdicts["vllm"].status, known.verdicts["vllm"].status) == ("unknown", "no")
    differing = [like.source.matrices[name] for name, _ in stored(like).items() ^ stored(known).items()]
    leaves = {matrix.leaf for matrix in differing if matrix.part != "vision"}
    assert leaves == {"b_proj", "f_a_proj", "g_a_proj", "weights_proj"}


def test_the_published_calibrators_do_not_split_a_block_of_experts(model, shared):
    plan = quantize.plan(f"like:{shared('published/nvfp4_meta.pasted.txt')}", model("mixtral"))
    assert not [note for note in plan.warnings if "unlike the published" in note]


@pytest.mark.parametrize(
    ("depth", "expected"),
    [(4, "8443"), (12, "884444444443"), (24, "8888" + "4" * 18 + "33")],
)
def test_first_and_last_layers_keep_their_place_at_any_depth(model, published, depth, expected):
    recipe = published({"mlp.experts": ["FP8"] * 2 + ["NVFP4"] * 9 + ["MXFP8"]})
    plan = quantize.plan(recipe, model("llama", num_hidden_layers=depth))
    assert column(plan, "up_proj") == [{"8": "fp8", "4": "nvfp4", "3": "mxfp8"}[digit] for digit in expected]
    assert by_role(plan).keys() == {"mlp"} and any(
        "mlp follows the published routed_expert" in n for n in plan.warnings
    )


@given(st.lists(st.booleans(), min_size=1, max_size=100), st.integers(2, 100))
def test_resampling_keeps_the_ends_and_the_shares(values, length):
    result = resampled(values, length)
    assert (len(result), result[0], result[-1]) == (length, values[0], values[-1])
    assert abs(sum(result) - length * sum(values) / len(values)) <= 2
    assert resampled(values, len(values)) == values


def test_a_scheme_in_every_third_layer_survives_a_third_of_the_depth():
    assert Counter(resampled([0, 1, 0] * 30, 30))[1] == 10


def test_a_layer_or_projection_that_is_not_listed_stays_unquantized(model, published):
    recipe = published({"self_attn.o_proj": ["FP8"] * 4} | dict.fromkeys(MLP, (None, "NVFP4", "NVFP4", "NVFP4")))
    for family, inputs in (("llama", "q_proj"), ("phi3", "qkv_proj")):
        plan = quantize.plan(recipe, model(family, num_hidden_layers=4))
        assert column(plan, inputs) == [None] * 4 and column(plan, "o_proj") == ["fp8"] * 4
        assert column(plan, "up_proj") == [None, "nvfp4", "nvfp4", "nvfp4"]


def test_what_cannot_be_served_or_stored_is_changed_with_a_note(model, published):
    algorithms = dict.fromkeys([*ATTENTION, *MLP], ("FP8_PB_WO",)) | {"self_attn.v_proj": ["NVFP4"]}
    plan = quantize.plan(published(algorithms), model("llama", head_dim=64, intermediate_size=192))
    assert by_role(plan) == {"attention": {"fp8_block"}, "mlp": {"fp8"}}
    notes = "\n".join(plan.warnings)
    assert "vLLM runs them as one layer" in notes and "blocks of fp8_block do not fit" in notes


def test_a_config_of_exclusions_is_matched_by_name_if_it_shows_the_depth(model, published):
    excluded = ["lm_head", "model.layers.0*", *(f"model.language_model.layers.{at}.self_attn*" for at in range(16))]
    recipe = published(quant_algo="NVFP4", exclude_modules=excluded, kv_cache_quant_algo="FP8")
    plan = quantize.plan(recipe, model("llama", num_hidden_layers=4))
    assert by_role(plan) == {"mlp": {"nvfp4"}} and column(plan, "up_proj") == [None, "nvfp4", "nvfp4", "nvfp4"]
    assert plan.recipe.kv_cache == "fp8"
    assert len(quantize.plan(published(quant_algo="FP8", exclude_modules=["lm_head"]), model("llama")).choices) == 14
    with pytest.raises(QuantizeError, match="does not say how many layers"):
        quantize.plan(published(quant_algo="NVFP4", exclude_modules=excluded[:2]), model("llama"))


def test_schemes_under_8_bits_get_best_and_one_key_changes_that(model, published):
    recipe = published(dict.fromkeys(ATTENTION, ("MXFP8",)) | {"mlp.experts": ["W4A16_NVFP4"]})
    plan = quantize.plan(recipe, model("mixtral"))
    calibrators = {rule.scheme: rule.calibrator or plan.recipe.calibrator for rule in plan.recipe.rules.values()}
    assert calibrators == {"mxfp8": ("max",), "nvfp4_w4a16": ("best",)} and plan.needs_data
    assert not quantize.plan(recipe, model("mixtral"), overrides=["recipe.calibrator=mse"]).needs_data


def test_a_run_follows_a_checkpoint_and_keeps_its_name_private(model, run, tmp_path):
    first = run("int4", model("qwen3_moe"), "recipe.calibrator=mse", "recipe.rules.linear.group_size=128")
    recipe, source = f"like:{first.checkpoint.parent}", model("llama", intermediate_size=192)
    done = quantize.run(recipe, source, out=tmp_path / "out", overrides=SMALL)
    schemes = Counter(module["scheme"] for module in done.manifest["modules"].values())
    assert schemes == {"int4/g128": 12, "int4/g64": 2} and quantize.verify(done.checkpoint).ok
    assert any("Stored as int4/g64" in note for note in done.manifest["warnings"])
    texts = (file.read_text() for file in done.checkpoint.iterdir() if file.suffix in (".json", ".md"))
    assert not any("like_" in text or "Like " in text or str(first.checkpoint.parent) in text for text in texts)


@pytest.mark.slow
def test_a_gguf_mix_is_followed_tensor_by_tensor(run, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 8, "vocab_size": 1024}
    source = tiny.save(tmp_path / "source", "llama", **sizes)
    gguf_models.save_tokenizer(source, gguf_models.tokenizer("smollm"))
    first = run("gguf_q4_k_m", source, "recipe.calibrator=mse")
    like = quantize.plan(f"like:{first.checkpoint / 'model.gguf'}", source)
    assert stored(like) == stored(quantize.plan("gguf_q4_k_m", source)) and like.export == "gguf"
    assert set(column(like, "v_proj")) == {"q4_k", "q6_k"}


def test_a_run_does_not_replace_the_checkpoint_that_it_follows(model, run):
    first = run("mxfp8", model("llama"))
    before = (first.checkpoint / "config.json").read_bytes()
    words = [*SMALL, *NO_STATE, "overwrite=true"]
    with pytest.raises(QuantizeError):
        quantize.run(f"like:{first.checkpoint}", model("qwen3"), out=first.checkpoint.parent, overrides=words)
    assert (first.checkpoint / "config.json").read_bytes() == before


def test_a_dump_that_is_cut_off_is_called_that(model, tmp_path):
    line = "model.layers.0.mlp.down_proj.{}_quantizer TensorQuantizer((4, 3) bit fake per-tensor amax=1.0 quant)\n"
    for end, is_cut in (("", True), ("2 TensorQuantizers found in model", False)):
        (tmp_path / "dump.txt").write_text(line.format("input") + line.format("weight") + end)
        plan = quantize.plan(f"like:{tmp_path / 'dump.txt'}", model("llama"))
        assert column(plan, "down_proj") == ["fp8"] * 2 and any("cut off" in note for note in plan.warnings) == is_cut


def test_mistakes_are_named(refused, model, published, tmp_path):
    source = f"model={model('llama')}"
    assert "recipe=like:FILE_OR_ID" in refused("plan", "recipe=like:", source)
    assert "There is no file absent.json" in refused("plan", "recipe=like:absent.json", source)
    assert "quantizes nothing" in refused("plan", f"recipe=like:{model('qwen3')}", source)
    assert "cannot be made here" in refused("plan", f"recipe={published({'mlp.experts': ['W4A8_AWQ']})}", source)
    assert "lacks roles" in refused("plan", f"recipe={published({'mlp.gate': ['FP8']})}", source)
    (tmp_path / "mine.yaml").write_text("extends: like:theirs.json\n")
    assert "depend on the model" in refused("plan", "recipe=mine.yaml", source)
