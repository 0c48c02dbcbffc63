import json
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import quantize
from quantize import QuantizeError
from quantize.engine.cost.footprint import Footprint
from quantize.module_names import condense
from quantize.planning.globs import expand_braces
from quantize.report.plans import print_plan
from tests import tiny


def rule(keys, scheme="fp8"):
    return f"serve: []\nrules:\n  only: {{{keys}, scheme: {scheme}}}"


def stored_bytes(checkpoint):
    return sum(tensor.nbytes for tensor in tiny.tensors(checkpoint).values())


def test_a_glob_with_a_typo_is_refused_with_near_matches(plan, model):
    with pytest.raises(
        QuantizeError, match=r"Did you mean '\*.self_attn.q_proj', which matches model.layers.0.self_attn"
    ):
        plan(rule("names: ['*.self_atn.q_proj']"), model("llama"))


def test_the_plan_shows_all_that_a_greedy_glob_took(plan, model, capsys):
    print_plan(plan(rule("names: ['layers.1*']"), model("llama", num_hidden_layers=12)), Footprint(0, 0, 0, 0))
    taken = capsys.readouterr().out.partition("only takes")[2].partition("Not quantized")[0]
    assert taken.split() == [
        "model.layers.{1,10..11}.mlp.{down_proj,gate_proj,up_proj}",
        "model.layers.{1,10..11}.self_attn.{k_proj,o_proj,q_proj,v_proj}",
    ]


def test_all_that_a_rule_gives_must_hold_and_a_later_rule_wins(plan, model):
    recipe = """
        rules:
          some: {roles: [mlp], names: [down_proj, o_proj], layers: [0, "4..7", -1], scheme: fp8}
          spared: {layers: [5], scheme: none}
    """
    choices = plan(recipe, model("llama", num_hidden_layers=12)).choices
    assert list(choices) == [f"model.layers.{layer}.mlp.down_proj" for layer in (0, 4, 6, 7, 11)]


@pytest.mark.parametrize(
    ("recipe", "name", "message"),
    [
        ("nvfp4_moe", "llama", "'experts' is required but selects nothing"),
        (rule("roles: [routed_expert]"), "llama", "quantizes nothing"),
        (rule("layers: [2]"), "llama", r"within 0\.\.1"),
        (rule("names: ['visual.*']"), "qwen3_5_moe", "add `part: vision`"),
        (rule("roles: [embedding]"), "llama", "no quantized embeddings"),
        (rule("roles: [mlp]", "int"), "llama", "modelopt export stores .* but not int"),
        (rule("roles: [mlp], calibrator: [max, mse]"), "llama", "exactly one"),
    ],
)
def test_a_recipe_that_does_not_suit_the_model_is_refused(plan, model, recipe, name, message):
    with pytest.raises(QuantizeError, match=message):
        plan(recipe, model(name))


@pytest.mark.parametrize(("scheme", "fits"), [("nvfp4_w4a16", True), ("mxfp8", False), ("fp8_block", False)])
def test_a_width_of_4304_is_refused_or_copied_where_blocks_do_not_divide_it(plan, run, model, scheme, fits):
    source, recipe = model("llama", intermediate_size=4304), rule("roles: [mlp]", scheme)
    if not fits:
        with pytest.raises(QuantizeError, match=r"layers.\{0..1\}.mlp.down_proj: its input width 4304.*misfit=copy"):
            plan(recipe, source)
    manifest = run(recipe, source, "recipe.misfit=copy").manifest
    entry = manifest["tensors"]["model.layers.0.mlp.down_proj.weight"]
    assert entry["fate"] == ("quantized" if fits else "copied")
    assert fits or ("4304" in entry["reason"] and "4304" in " ".join(manifest["warnings"]))


@pytest.mark.parametrize("name", ["granitemoe", "gpt_oss", "llama4", "qwen3_moe"])
def test_stacked_experts_shrink_as_planned_and_an_unknown_stack_is_named(plan, run, own_model, name):
    source = own_model(name, intermediate_size=64)
    tiny.edit(source, lambda tensors: tensors.update({"model.layers.0.mlp.odd_stack": torch.ones(4, 32, 32)}))
    overrides = ("recipe.serve=[]", "recipe.kv_cache=fp8")
    planned = plan("nvfp4_moe", source, *overrides)
    assert stored_bytes(run("nvfp4_moe", source, *overrides).checkpoint) == planned.output_bytes
    assert planned.output_bytes < 0.6 * planned.source_bytes
    assert any("model.layers.0.mlp.odd_stack" in warning for warning in planned.warnings)


def test_a_stack_that_is_partly_taken_keeps_its_other_matrices(plan, run, model):
    source, recipe = model("granitemoe"), rule("names: ['experts.1.down_proj']", "nvfp4_w4a16")
    checkpoint = run(recipe, source).checkpoint
    stack = tiny.tensors(source)["model.layers.0.block_sparse_moe.input_linear.weight"]
    assert torch.equal(
        tiny.tensors(checkpoint)["model.layers.0.block_sparse_moe.experts.2.up_proj.weight"], stack[2, 128:]
    )
    assert stored_bytes(checkpoint) == plan(recipe, source).output_bytes


@pytest.mark.parametrize("stored_twice", [False, True])
@pytest.mark.parametrize("roles", ["mlp", "mlp, lm_head"])
def test_a_tied_head_is_one_copy_or_is_untied(run, own_model, stored_twice, roles):
    source = own_model("llama", tie_word_embeddings=True)
    table = tiny.tensors(source)["model.embed_tokens.weight"].clone()
    if stored_twice:
        tiny.edit(source, lambda tensors: tensors.update({"lm_head.weight": table}))
    checkpoint = run(rule(f"roles: [{roles}]", "mxfp8"), source).checkpoint
    written, stays_tied = tiny.tensors(checkpoint), "lm_head" not in roles
    assert json.loads((checkpoint / "config.json").read_text())["tie_word_embeddings"] == stays_tied
    assert torch.equal(written["model.embed_tokens.weight"], table) and ("lm_head.weight" in written) != stays_tied
    head = quantize.load(checkpoint).lm_head.weight
    assert torch.equal(head, table.float()) == stays_tied and (head - table).norm() < 0.04 * head.norm()


def test_what_can_never_see_data_is_refused_before_the_work(plan, run, own_model):
    source = own_model("qwen3_5_moe")
    tiny.edit(source, lambda tensors: tensors.update({"mtp.layers.0.mlp.down_proj.weight": torch.ones(128, 128)}))
    with pytest.raises(QuantizeError, match="never runs MTP layers"):
        plan(rule("part: mtp"), source)
    with pytest.raises(QuantizeError, match="the data has no images"):
        run(rule("part: vision, roles: [mlp]"), source)


LEAVES = st.sampled_from(["up", "down", "7", "9", "shard_1", "shard_2", "shard_4"])
NAMES = st.builds("m.{}.e.{}.{}".format, st.integers(0, 12), st.integers(0, 3), LEAVES)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.sets(NAMES | st.sampled_from(["head", "m.norm"])))
def test_condensed_names_expand_to_exactly_the_names(names):
    assert sorted(name for line in condense(names) for name in expand_braces(line)) == sorted(names)


def test_the_parts_of_a_table_are_condensed_to_a_range():
    assert condense(f"m.table.shard_{number}" for number in range(512)) == ["m.table.shard_{0..511}"]


def test_roles_come_from_siblings_and_config_as_well_as_names(plan, model):
    def roles(name):
        matrices = plan(rule("roles: [mlp]"), model(name)).source.matrices
        return {re.sub(r".*?\.(?=\d)", "", key): (m.role, m.shape) for key, m in matrices.items()}

    assert [roles("glm5_next")[f"{layer}.self_attn.o_proj"][0] for layer in (2, 3)] == ["linear_attention", "attention"]
    assert roles("gpt2")["0.mlp.c_fc"] == ("mlp", (512, 128))


def test_a_quantized_head_is_untied_where_the_architecture_ties_by_default(run, own_model):
    source = own_model("gemma3")
    tiny.edit_json(source / "config.json", lambda config: config.pop("tie_word_embeddings"))
    tiny.edit(source, lambda tensors: tensors.update({"lm_head.weight": tensors["model.embed_tokens.weight"].clone()}))
    checkpoint = run(rule("roles: [lm_head]", "mxfp8"), source).checkpoint
    assert json.loads((checkpoint / "config.json").read_text())["tie_word_embeddings"] is False
