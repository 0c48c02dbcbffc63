"""`hessian` and `gptq` in a model."""

import copy
import shutil

import pytest
import torch

import calibrators
import quantize
from calibrators.formats import get_scheme
from calibrators.registry import get_chain
from calibrators.solvers.gptq import Gptq
from examples import two_tower
from quantize import data
from quantize.engine.layers.dual_stream import DualStreamLayer
from quantize.engine.methods.rounding import Rounding
from quantize.engine.methods.solving import _round_stack
from quantize.engine.ranks import ALONE
from quantize.engine.store.input_stats import InputStats
from quantize.formats.registry import open_checkpoint
from quantize.planning.plan import Choice
from tests import tiny
from tests.layerwise import expert_choice

ENOUGH = ("calib.samples=16", "calib.seq_len=128", "recipe.serve=[]")


def miss(done, source):
    """The distance from the source's logits, on the built-in scoring text."""
    ids = torch.cat(
        [b.inputs["input_ids"] for b in data.scoring(None, data.Encoder(source), samples=5, seq_len=64).batches]
    )
    return (quantize.load(done.checkpoint)(ids).logits - tiny.stock(source)(ids).logits).norm()


@pytest.mark.parametrize(
    ("name", "recipe", "chain"),
    [
        ("llama", "nvfp4_w4a16", "hessian"),
        ("llama", "nvfp4", "gptq"),
        ("llama", "int4", "[awq,gptq]"),
        ("llama", "mxfp4", "gptq"),
        ("llama", "mlx_4bit", "gptq"),
        ("gpt2", "nvfp4_w4a16", "gptq"),
        ("granitemoe", "nvfp4", "[awq,gptq]"),
        ("gpt_oss", "nvfp4_w4a16", "gptq"),
        ("llama4", "nvfp4_w4a16", "gptq"),
    ],
)
def test_fitting_brings_a_model_nearer_its_source_than_mse(model, run, name, recipe, chain):
    fitted, plain = (run(recipe, model(name), *ENOUGH, f"recipe.calibrator={one}") for one in (chain, "mse"))
    assert miss(fitted, model(name)) < miss(plain, model(name))
    used = [module["calibrator"] for module in fitted.manifest["modules"].values()]
    assert sum(label.endswith(("hessian", "gptq")) for label in used) > 0.6 * len(used)


@pytest.mark.parametrize(("name", "recipe"), [("llama", "fp8_dynamic"), ("granitemoe", "nvfp4_w4a16")])
def test_gptq_can_do_without_its_second_stream(model, run, monkeypatch, name, recipe):
    monkeypatch.setattr(DualStreamLayer, "__init__", lambda *_: pytest.fail("a second stream was run"))
    fitted = run(recipe, model(name), *ENOUGH, "recipe.calibrator=gptq", "recipe.gptq.follows_source=false")
    assert miss(fitted, model(name)) < miss(run(recipe, model(name), *ENOUGH, "recipe.calibrator=mse"), model(name))
    used = [module["calibrator"] for module in fitted.manifest["modules"].values()]
    assert used.count("gptq") > len(used) / 2
    assert fitted.manifest["recipe"]["gptq"]["follows_source"] is False


def test_the_second_stream_is_the_checkpoint_and_the_first_is_counted_once(model, run, monkeypatch):
    source, name, fitted_on, fit = model("granitemoe"), "model.layers.1.self_attn.o_proj", {}, Rounding._round

    def keep(self, layer, stage, group, seen, ranks):
        fitted_on[group[0].name] = seen.stats and copy.deepcopy(seen.stats.moments).blend(seen.stats.held_out)
        return fit(self, layer, stage, group, seen, ranks)

    monkeypatch.setattr(Rounding, "_round", keep)
    monkeypatch.setattr("quantize.engine.store.input_stats._MASSIVE_AMONG", 10**9)  # their places count as tokens
    done = run("nvfp4_w4a16", source, *ENOUGH, "recipe.calibrator=gptq")
    ids, inputs = torch.cat(list(tiny.tensors(done.checkpoint.parent).values())).long(), []
    for one in (tiny.stock(source), quantize.load(done.checkpoint)):
        one.get_submodule(name).register_forward_pre_hook(lambda _, args: inputs.append(args[0].detach().flatten(0, 1)))
        one(ids)
    exact, served = inputs
    torch.testing.assert_close(fitted_on[name].second, served.T @ served / len(served), atol=1e-4, rtol=1e-3)
    weight = tiny.stock(source).get_submodule(name).weight.detach()
    pull = weight @ (exact - served).T @ served / len(served)
    assert (fitted_on[name].pull(weight) - pull).norm() < 1e-3 * pull.norm()
    assert sum(done.manifest["modules"][name]["tokens"].values()) == ids.numel()


def test_a_matrix_that_does_worse_on_held_out_tokens_falls_back_and_keeps_its_groups_scale(model, run, monkeypatch):
    encode = Gptq.encode
    monkeypatch.setattr(
        Gptq, "encode", lambda self, weight, *rest: encode(self, weight * (0.5 if len(weight) == 64 else 1), *rest)
    )
    done = run("nvfp4_w4a16", model("llama"), *ENOUGH, "recipe.calibrator=gptq")
    q, k = (f"model.layers.0.self_attn.{part}_proj" for part in "qk")
    modules, packed = done.manifest["modules"], open_checkpoint(done.checkpoint).weights.packed
    assert (modules[q]["calibrator"], modules[k]["calibrator"]) == ("gptq", "mse") and modules[k]["error"] < 0.09
    assert "kept out of the fit" in modules[k]["fallback"] and any("k_proj" in w for w in done.metrics["warnings"])
    assert packed[q].load().tensor_scale == packed[k].load().tensor_scale


def test_an_expert_with_few_tokens_gets_mse(model, run):
    modules = run("nvfp4_moe", model("granitemoe"), "recipe.calibrator=gptq", "calib.samples=3").manifest["modules"]
    experts = [module for module in modules.values() if module["role"] == "routed_expert"]
    assert {module["calibrator"] for module in experts} == {"mse"} and "too few tokens" in experts[0]["fallback"]


def test_a_tied_table_is_fitted_to_the_heads_inputs(model, run):
    done = run("mlx_nvfp4", model("llama", tie_word_embeddings=True), *ENOUGH, "recipe.calibrator=hessian")
    assert done.manifest["modules"]["model.embed_tokens"]["calibrator"] == "hessian"


def test_a_custom_model_is_fitted_to_its_loops(tmp_path):
    model, tasks = two_tower.build(layers=1)
    x, errors = torch.randn(4, 64, two_tower.WIDTH), []
    for name in ("gptq", "mse"):
        done = quantize.run(
            "nvfp4_w4a16", model, tasks=tasks, out=tmp_path / name, overrides=[f"recipe.calibrator={name}"]
        )
        errors.append((quantize.load(done.checkpoint, into=two_tower.TwoTower(1))(x, "t2i") - model(x, "t2i")).norm())
    assert errors[0] < errors[1]


@pytest.mark.parametrize("calibrator", ["gptq", "hessian"])
@pytest.mark.parametrize("call", [(1,), (2,), (3,), (4,), (8,), (16,), (1920,), (2, 4), (1, 960), (1, 1920)], ids=str)
def test_a_custom_model_is_fitted_whatever_the_size_of_its_calls(tmp_path, calibrator, call):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(64, 64))
    calls = (torch.randn(1920, 8) @ torch.randn(8, 64) + 0.1 * torch.randn(1920, 64)).view(-1, *call, 64)
    options = {"tasks": {"rows": lambda model: [model(x) for x in calls]}, "out": tmp_path / "out"}
    done = quantize.run("nvfp4_w4a16", model, **options, overrides=[f"recipe.calibrator={calibrator}"])
    assert done.manifest["modules"]["0"]["calibrator"] == calibrator


@pytest.mark.parametrize("calibrator", ["gptq", "hessian"])
def test_a_model_is_fitted_to_batches_too_short_to_hold_runs_out_of(model, run, calibrator):
    short = ("calib.samples=100", "calib.seq_len=8", "calib.batch_size=1", f"recipe.calibrator={calibrator}")
    modules = run("nvfp4_w4a16", model("llama", num_hidden_layers=1), *short).manifest["modules"].values()
    assert sum(module["calibrator"] == calibrator for module in modules) > len(modules) / 2


def save_expert_choice(folder):
    torch.manual_seed(0)
    auto_map = {"AutoConfig": "expert_choice.ChoiceConfig", "AutoModelForCausalLM": "expert_choice.ChoiceForCausalLM"}
    source = expert_choice.ChoiceForCausalLM(expert_choice.ChoiceConfig(**tiny.BASE, auto_map=auto_map)).eval()
    for weight in (weight for weight in source.parameters() if weight.ndim == 2):
        weight.data.normal_(std=0.05)
    source.save_pretrained(folder)
    tiny.save_tokenizer(folder)
    shutil.copy(expert_choice.__file__, folder)
    return source


def test_rows_behind_a_router_are_not_taken_for_the_same_tokens(run, tmp_path):
    save_expert_choice(tmp_path)
    done = run("nvfp4_w4a16", tmp_path, *ENOUGH, "recipe.calibrator=gptq", "trust_remote_code=true")
    for name, module in done.manifest["modules"].items():
        assert module["calibrator"] == "gptq" and module["error"] < 0.2, name
        assert ("behind a router" in module.get("fallback", "")) == (".experts." in name)
    assert any("behind a router" in warning for warning in done.metrics["warnings"])


@pytest.mark.parametrize("chain", ["gptq", "[awq,gptq]"])
def test_experts_are_fitted_under_the_input_scales_that_they_are_served_with(model, run, monkeypatch, chain):
    used, served = {}, DualStreamLayer._served

    def noted(self, matrix, x):
        used[matrix.name] = self._amax(matrix)
        return served(self, matrix, x)

    monkeypatch.setattr(DualStreamLayer, "_served", noted)
    modules = run("nvfp4", model("granitemoe"), *ENOUGH, f"recipe.calibrator={chain}").manifest["modules"]
    assert sum(name.endswith("down_proj") for name in used) == 8
    assert used == {name: modules[name]["input_amax"] for name in used}


def test_a_fit_that_serves_each_samples_massive_first_token_is_kept():
    """As at SmolLM2's layer 11. The fit gives up a little on all other tokens, and no held-out run has a first one."""
    draws = torch.Generator().manual_seed(0)
    weight, x = torch.randn(64, 256, generator=draws), torch.randn(8, 256, 256, generator=draws)
    x[:, 0, :3] = 3000.0
    stats = InputStats(holds_out=True)
    stats.add(x)
    choice = Choice("rule", scheme := get_scheme("int"), get_chain("gptq", scheme))
    (rounded,) = _round_stack([weight], choice, weight.abs().max().item(), stats.moments, stats.held_out, ALONE)
    plain = calibrators.encode(weight, scheme="int", calibrator="mse")
    fitted, unfitted = ((x @ (one.dequantize() - weight).T).square().sum() for one in (rounded.quantized, plain))
    assert rounded.refusal is None and fitted < 0.1 * unfitted
