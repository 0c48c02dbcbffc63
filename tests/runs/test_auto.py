"""`recipe.bits`: a measured choice among NVFP4, FP8 and none."""

import itertools
import random
import shutil

import pytest
import torch

import quantize
from calibrators import encode
from calibrators.formats import get_scheme
from quantize import QuantizeError
from quantize.data import Batch
from quantize.engine.model.meta_model import MetaModel
from quantize.engine.sensitivity import measure, with_rounded_layers
from quantize.formats.sources import open_source
from quantize.planning.budget import cheapest
from tests import tiny
from tests.conftest import NO_STATE, SMALL


def bits(plan):
    return 8 * sum(rule.nbytes for rule in plan.rules) / sum(rule.weights for rule in plan.rules)


@pytest.mark.parametrize("name", ["llama", "qwen3_5_moe", "granitemoe", "glm5_next", "gpt2", "llama4"])
@pytest.mark.slow
def test_the_budget_is_kept_and_the_saved_recipe_gives_the_same_checkpoint(name, model, run):
    serve = ["recipe.serve=[]"] * (name not in ("llama", "granitemoe"))
    done = run("auto", model(name), "recipe.bits=6.5", *serve)
    saved = done.checkpoint.parent / "recipe.yaml"
    assert 5.5 < bits(quantize.plan(saved, model(name))) <= 6.5
    assert {"nvfp4", "fp8"} <= {module["scheme"] for module in done.manifest["modules"].values()}
    assert run(saved, model(name)).manifest["files"] == done.manifest["files"]


def test_the_matrix_that_is_harmed_is_the_one_raised(own_model, run):
    source, name = own_model("llama", torch.float32), "model.layers.1.mlp.down_proj"

    def put_the_others_on_the_grid(tensors):
        for key in (key for key in tensors if key.endswith("proj.weight") and not key.startswith(name)):
            tensors[key] = encode(tensors[key], scheme="nvfp4").dequantize()

    tiny.edit(source, put_the_others_on_the_grid)
    modules = run("auto", source, "recipe.bits=4.8", "recipe.rules.linear.scheme=nvfp4_w4a16").manifest["modules"]
    assert [module for module, entry in modules.items() if entry["scheme"] == "fp8"] == [name]


def estimates(folder, ids, schemes, scratch, is_fitted=False, neighbour_bits=None):
    source, batches = open_source(str(folder)), [Batch(task, {"input_ids": rows}) for task, rows in ids.items()]
    others = with_rounded_layers(source, [*source.matrices], neighbour_bits)
    return measure(MetaModel(others), source, batches, schemes, is_fitted, scratch / "work", 0)


def kl_of(source, changed, ids):
    p, q = (tiny.stock(one)(ids).logits.double().log_softmax(-1) for one in (source, changed))
    return (p.exp() * (p - q)).sum(-1).mean().item()


@pytest.mark.parametrize(("name", "module"), [("llama", "mlp.down_proj"), ("qwen3_moe", "mlp.experts.1.down_proj")])
def test_the_estimate_is_near_the_kl_that_a_stock_model_shows(name, module, model, own_model, tmp_path):
    module, ids, scheme = f"model.layers.1.{module}", tiny.token_ids(32, 64), get_scheme("nvfp4_w4a16")
    (estimate,) = estimates(model(name, torch.float32), {"a": ids}, {module: [scheme]}, tmp_path)[module]
    changed, key = own_model(name, torch.float32), f"{module}.weight"
    tiny.edit(changed, lambda tensors: tensors[key].copy_(encode(tensors[key], scheme=scheme).dequantize()))
    assert estimate == pytest.approx(kl_of(model(name, torch.float32), changed, ids), rel=0.3)


def test_the_estimate_after_a_fit_is_near_the_kl_of_a_fitted_matrix(own_model, tmp_path):
    """The table has few directions, so the first layer's inputs do too, and a fit gains much there."""
    source, module = own_model("llama", torch.float32), "model.layers.0.self_attn.v_proj"
    tiny.edit(source, lambda t: (table := t["model.embed_tokens.weight"]).copy_(table[:, :6] @ table[:6] * 20))
    ids, scheme, stock, inputs = tiny.token_ids(32, 64), get_scheme("int", bits=3), tiny.stock(source), []
    stock.get_submodule(module).register_forward_pre_hook(lambda _, given: inputs.append(given[0].flatten(0, 1)))
    stock(ids)
    plain, fitted = (
        estimates(source, {"a": ids}, {module: [scheme]}, tmp_path, fit)[module][0] for fit in (False, True)
    )
    changed, key = shutil.copytree(source, tmp_path / "changed"), f"{module}.weight"
    options = {"scheme": scheme, "calibrator": "gptq", "inputs": inputs[0].detach(), "damping": 0.2}
    tiny.edit(changed, lambda tensors: tensors[key].copy_(encode(tensors[key], **options).dequantize()))
    assert fitted < 0.5 * plain and fitted == pytest.approx(kl_of(source, changed, ids), rel=0.3)


@pytest.mark.parametrize("name", ["llama", "granitemoe"])
def test_neighbours_are_rounded_but_the_matrix_is_tried_from_the_source(name, model, tmp_path):
    source = open_source(str(model(name)))
    matrix = [matrix for matrix in source.matrices.values() if matrix.layer == 1 and matrix.role != "router"][-1]
    rounded = with_rounded_layers(source, [matrix.name], 3).read(matrix)
    assert torch.equal(rounded, encode(source.read(matrix), scheme="int", bits=3).dequantize(rounded.dtype))
    schemes, ids = {matrix.name: [get_scheme("int", bits=3)]}, {"a": tiny.token_ids(16, 64)}
    alone, beside = (estimates(model(name), ids, schemes, tmp_path, False, bits)[matrix.name][0] for bits in (None, 3))
    assert beside != alone and beside == pytest.approx(alone, rel=0.5)


def test_a_matrix_that_reads_a_lookup_table_and_no_hidden_state_is_measured(model, tmp_path):
    source, scheme = open_source(str(model("qwen4"))), get_scheme("int", bits=3, group_size=16)
    schemes = {name: [scheme] for name in source.matrices if name.endswith(("ple.key_proj", "ple.value_proj"))}
    found = estimates(model("qwen4"), {"a": tiny.token_ids(4, 32)}, schemes, tmp_path)
    assert len(found) >= 2 and all(loss > 0 for (loss,) in found.values())


@pytest.mark.parametrize("seed", range(20))
def test_the_choice_is_the_best_of_all(seed):
    draws = random.Random(seed)
    costs = [[0, draws.randrange(9), draws.randrange(30)] for _ in range(5)]
    harms, budget = [[draws.random() for _ in range(3)] for _ in costs], draws.randrange(25)

    def total(table, picks):
        return sum(row[pick] for row, pick in zip(table, picks, strict=True))

    allowed = (picks for picks in itertools.product(range(3), repeat=5) if total(costs, picks) <= budget)
    picks = cheapest(costs, harms, budget)
    assert total(costs, picks) <= budget
    assert total(harms, picks) == pytest.approx(min(total(harms, other) for other in allowed))


def test_a_budget_that_cannot_be_kept_is_refused_by_the_plan(plan, model):
    with pytest.raises(QuantizeError, match=r"less than the 4.50\d\d bits"):
        plan("auto", model("llama"), "recipe.bits=4")
    with pytest.raises(QuantizeError, match="the source's 16 bits"):
        plan("auto", model("llama"), "recipe.bits=17")
    with pytest.raises(QuantizeError, match="raises matrices to FP8"):
        plan("mlx_nvfp4", model("llama"), "recipe.bits=6")


def test_long_samples_and_small_tasks_are_measured_too(model, tmp_path):
    name, schemes = "model.layers.0.mlp.up_proj", [get_scheme("nvfp4")]
    long, short = {"a": tiny.token_ids(20, 9000)}, {"b": tiny.token_ids(1, 64)}
    sums = [estimates(model("llama"), ids, {name: schemes}, tmp_path)[name][0] for ids in (long, long | short)]
    assert min(sums) > 0 and sums[0] != sums[1]


def test_a_recipe_that_the_user_wrote_or_edited_is_never_replaced(model, tmp_path):
    def again(recipe):
        return quantize.run(recipe, model("llama"), out=tmp_path, overrides=[*SMALL, *NO_STATE, "overwrite=true"])

    saved = again("auto").checkpoint.parent / "recipe.yaml"
    saved.write_text(edited := saved.read_text() + "kv_cache: fp8\n")
    assert again(saved).manifest["kv_amax"] and saved.read_text() == edited
    with pytest.raises(QuantizeError, match=r"recipe.yaml, which no run wrote"):
        again("auto")
