"""`recipe.tune`, on tiny models that are rounded so coarsely that a few steps gain."""

import json
import shutil
from functools import cache
from typing import NamedTuple
from unittest import mock

import pytest
import torch

import quantize
from calibrators.formats.trainable import read_scales, with_scales
from quantize.cli import main
from quantize.data import Batch, Samples
from quantize.data.sampling.holding_out import TuningText, hold_out
from quantize.engine.tuning.amounts import TOP_TOKENS
from quantize.engine.tuning.journal import DAMAGED, Position
from quantize.engine.tuning.optimizer import Optimizer
from quantize.engine.tuning.student import Student
from quantize.engine.tuning.teacher import Teacher
from quantize.engine.tuning.training import Tuning
from quantize.errors import QuantizeError
from quantize.formats.registry import open_checkpoint
from quantize.runs.scoring.subjects import other_model_warning
from quantize.runs.tuning import NO_GAIN
from tests import tiny
from tests.conftest import SMALL
from tests.formats import gguf_models

TUNE = ("recipe.tune=1024", "calib.batch_size=4")  # 8 steps
COARSE = ("recipe.rules.linear.group_size=128", "recipe.serve=[]", "recipe.calibrator=max")
Q2_K = "{export: gguf, rules: {all: {roles: [attention, routed_expert, embedding, lm_head], scheme: q2_k}}}"
CASES = {
    "int": ("int4", "llama", *COARSE),
    "experts": ("int4", "qwen3_moe", *COARSE, "recipe.calibrator=[awq,max]"),
    "gguf": (Q2_K, "granitemoe"),
    "mlx": ("mlx_4bit", "qwen3_moe", "recipe.rules.linear.bits=2", "recipe.calibrator=max"),
    # At the usual rate, eight steps would move no E4M3 scale to its next value.
    "nvfp4": ("nvfp4_w4a16", "gemma3", "recipe.calibrator=max", "recipe.serve=[]", "recipe.tune.rate=2"),
}
# On a tiny model, rounded activations make more noise than eight steps can gain, so no gain is asked of this one.
ROUNDED_INPUTS = {"w4a4": ("nvfp4", "gemma3", "recipe.kv_cache=fp8", "recipe.serve=[]")}


class Case(NamedTuple):
    source: object
    plain: quantize.Run
    tuned: quantize.Run
    text: TuningText


@pytest.fixture(scope="module")
def case(run, model, tmp_path_factory):
    @cache
    def made(name):
        recipe, family, *more = (CASES | ROUNDED_INPUTS)[name]
        source = gguf_models.save(tmp_path_factory.mktemp("gguf"), family) if name == "gguf" else model(family)
        with mock.patch.object(Tuning, "run", autospec=True, side_effect=Tuning.run) as spy:
            tuned = run(recipe, source, "recipe.tune.tokens=1024", TUNE[1], *more)
        plain = run(recipe, source, TUNE[1], *(key for key in more if "tune" not in key))
        return Case(source, plain, tuned, spy.call_args.args[0].text)

    return made


def weight_files(run):
    return {file: sha for file, sha in run.manifest["files"].items() if file.startswith("model")}


def top_kl(source, checkpoint, ids):
    """Return the mean KL over the source's likeliest tokens and all others as one, from whole models."""
    with torch.no_grad():
        wanted, got = (model(ids).logits.double().softmax(-1) for model in (tiny.stock(source), checkpoint))
    top = wanted.topk(TOP_TOKENS).indices
    wanted, got = (torch.cat([part := odds.gather(-1, top), 1 - part.sum(-1, True)], -1) for odds in (wanted, got))
    return float((wanted * (wanted / got).log()).sum(-1).mean())


@pytest.mark.parametrize("name", CASES | ROUNDED_INPUTS)
def test_the_manifest_gives_the_kl_of_the_files_before_and_after(case, name):
    source, plain, tuned, text = case(name)
    done = tuned.manifest["tuning"]
    before, after = (top_kl(source, quantize.load(run.checkpoint), text.held_out) for run in (plain, tuned))
    # Rounded activations make a last bit's difference in a product a whole step's.
    assert (done["start_kl"], done["kept_kl"]) == pytest.approx((before, after), rel=2e-2 if name == "w4a4" else 1e-4)
    assert done["kept_kl"] == min(check["kl"] for check in done["checks"])
    assert done["kept_kl"] < done["start_kl"] or name in ROUNDED_INPUTS
    assert (done["tokens"], done["steps"]) == (1024, 8)
    assert quantize.verify(tuned.checkpoint).ok


@pytest.mark.parametrize("name", CASES)
def test_only_scales_norms_and_routers_change(case, name):
    before, after = (open_checkpoint(run.checkpoint).weights for run in case(name)[1:3])
    routers = {matrix.tensor for matrix in before.matrices.values() if matrix.role == "router"}
    for key, tensor in before.tensors.items():
        is_trained = (
            "norm" in key
            or key in routers
            or (key[:-7] in before.packed and (name, key) != ("mlx", "model.embed_tokens.weight"))
        )
        assert torch.equal(tensor.read(), after.tensors[key].read()) != is_trained, key
    for key, module in before.packed.items():
        undone = with_scales(after.packed[key].load(), read_scales(module.load()))
        assert torch.equal(undone.dequantize(), module.read())
        assert after.packed[key].input_scale == module.input_scale


def test_the_records_name_what_was_tuned_and_it_is_still_the_sources_model(case):
    source, _, tuned, _ = case("experts")
    public = json.loads((tuned.checkpoint / "manifest.json").read_text())
    assert public["tuning"] == tuned.manifest["tuning"]
    assert all(module["tuned"] for module in public["modules"].values())
    fates = {name for name, entry in public["tensors"].items() if entry["fate"] == "tuned"}
    assert fates == {name for name in tiny.tensors(source) if "norm" in name or name.endswith("mlp.gate.weight")}
    assert "tuned against the source on 1,024 tokens" in (tuned.checkpoint / "README.md").read_text()
    weights = quantize.plan("int4", source).source, open_checkpoint(tuned.checkpoint).weights
    assert other_model_warning(*weights, "it") and not other_model_warning(*weights, "it", tuned.records.manifest)


@pytest.mark.parametrize("limit", ["0", "1GB"])
def test_gradients_are_those_of_the_whole_model(case, run, limit):
    """Compare the first step with stock transformers, which is given the fit's decoded weights."""
    source, plain, *_ = case("experts")
    (recipe, _, *more), ours, batches, add = CASES["experts"], {}, [], Student.add_gradient

    def first_step(self, ids, wanted, train=Student.train):
        batches.append((ids, wanted))
        train(self, ids, wanted)
        raise QuantizeError("enough")

    def noting(self, trainable, at_value):
        ours[trainable.name] = at_value
        add(self, trainable, at_value)

    with (
        mock.patch.multiple(Student, train=first_step, add_gradient=noting),
        pytest.raises(QuantizeError, match="enough"),
    ):
        run(recipe, source, *TUNE, *more, f"memory_limit={limit}")
    decoded = shutil.copytree(source, plain.checkpoint.parent / f"decoded-{limit}")
    tensors = open_checkpoint(plain.checkpoint).weights.tensors
    tiny.edit(decoded, lambda found: found.update({name: tensors[name].read().float() for name in found}))
    ((ids, wanted),), model = batches, tiny.stock(decoded)
    top = model(ids).logits.flatten(0, 1).softmax(-1).gather(1, wanted.tokens.long())
    (-wanted.odds * torch.cat([top, 1 - top.sum(1, True)], 1).log()).sum().backward()
    theirs = {name: parameter.grad for name, parameter in model.named_parameters()}
    theirs["model.layers.0.mlp.experts.1.down_proj.weight"] = theirs["model.layers.0.mlp.experts.down_proj"][1]
    assert len(ours.keys() & theirs.keys()) == 2 * 9 + 2
    for name in ours.keys() & theirs.keys():
        assert (ours[name] - theirs[name]).norm() < 1e-3 * theirs[name].norm(), name


@pytest.mark.parametrize(
    ("name", "limit", "is_run_again"), [("int", "1GB", False), ("mlx", "0", True), ("nvfp4", "2MB", True)]
)
def test_the_memory_limit_changes_the_work_and_no_byte(case, run, name, limit, is_run_again):
    (recipe, _, *more), (source, _, tuned, _) = CASES[name], case(name)
    with mock.patch.object(Student, "_without_graph", autospec=True, side_effect=Student._without_graph) as again:
        limited = run(recipe, source, "recipe.tune.tokens=1024", TUNE[1], *more, f"memory_limit={limit}")
    assert again.called == is_run_again
    assert weight_files(limited) == weight_files(tuned)


def test_a_tuning_that_does_harm_leaves_the_fit_as_it_was(run, model):
    options = ("recipe.tune.tokens=256", "recipe.tune.rate=100")
    tuned, plain = run("int4", model("llama"), *options), run("int4", model("llama"))
    assert weight_files(tuned) == weight_files(plain)
    assert tuned.manifest["tuning"]["kept_tokens"] == 0
    assert NO_GAIN in tuned.manifest["warnings"]


@pytest.mark.parametrize("damage", ["tuning/*/0.safetensors", "distributions-*/*"])
def test_a_stopped_tuning_goes_on_to_the_same_bytes(case, tmp_path, damage):
    (recipe, _, *more), (source, _, whole, _), begin = CASES["int"], case("int"), Optimizer.begin_step

    def attempt():
        return quantize.run(recipe, source, out=tmp_path, overrides=[*SMALL, *TUNE, *more])

    def stopping(self, number, rate):
        if number == 6:
            raise KeyboardInterrupt
        begin(self, number, rate)

    with mock.patch.object(Optimizer, "begin_step", stopping), pytest.raises(KeyboardInterrupt):
        attempt()
    if damage:
        file = min(tmp_path.glob(f".quantize-work/kept/{damage}"))
        file.write_bytes(file.read_bytes()[:-4] + b"oops")
    with mock.patch.object(Teacher, "_write", autospec=True, side_effect=Teacher._write) as written:
        resumed = attempt()
    is_redone = damage == "tuning/*/0.safetensors"
    assert weight_files(resumed) == weight_files(whole)
    assert resumed.manifest["tuning"]["resumed_steps"] == (0 if is_redone else 5)
    assert (DAMAGED in resumed.manifest["warnings"]) == is_redone
    assert written.call_count == (4 if damage == "distributions-*/*" else 0)  # one batch


def test_held_out_samples_are_not_the_calibrations():
    ids = tiny.token_ids(16, 64)
    drawn, calibration = (Samples((Batch("task", {"input_ids": rows}),), {}, ()) for rows in (ids, ids[3:, 5:]))
    text = hold_out(drawn, 3, calibration, seed=0)
    assert sorted(text.held_out.tolist()) == sorted(ids[:3].tolist())
    assert sorted(text.training.tolist()) == sorted(ids[3:].tolist())


def test_a_short_text_is_gone_over_four_times_and_no_more(run, model, tmp_path):
    (tmp_path / "short.txt").write_text(gguf_models.TEXT[:170])
    tuned = run("int4", model("llama"), "recipe.tune=true", f"data={tmp_path / 'short.txt'}")
    assert tuned.manifest["tuning"]["tokens"] == 4 * tuned.manifest["tuning"]["text_tokens"]
    assert any("of the 65,536 tokens that it asks for" in warning for warning in tuned.manifest["warnings"])
    (tmp_path / "short.txt").write_text(gguf_models.TEXT[:40])
    with pytest.raises(QuantizeError, match="two whole samples"):
        run("int4", model("llama"), "recipe.tune=true", f"data={tmp_path / 'short.txt'}")


@pytest.mark.parametrize(
    ("recipe", "value", "message"),
    [
        ("fp8_dynamic", "true", "has none: it stores fp8_dynamic"),
        ("sinq_4bit", "true", "has none"),
        ("int4", "lots", "give true, false, auto, a whole number of tokens"),
        ("int4", "-5", "recipe.tune.tokens"),
        ("int4", "{steps:5}", "unknown key recipe.tune.steps"),
    ],
)
def test_the_plan_refuses_what_cannot_be_tuned(plan, model, recipe, value, message):
    with pytest.raises(QuantizeError, match=message):
        plan(recipe, model("llama"), f"recipe.tune={value}")


def test_the_plan_refuses_a_classifier_and_names_the_scales_that_stay(plan, own_model):
    mixed = "rules: {a: {roles: attention, scheme: fp8}, b: {roles: mlp, scheme: nvfp4}}"
    notes = plan(mixed, source := own_model("llama"), "recipe.tune=true").warnings
    assert any(note.startswith("Tuning leaves the scales in fp8 as they are") for note in notes)
    tiny.edit_json(
        source / "config.json", lambda config: config.update(architectures=["LlamaForSequenceClassification"])
    )
    with pytest.raises(QuantizeError, match="tune needs a model that predicts the next token"):
        plan("int4", source, "recipe.tune=true")


def test_the_plan_counts_tuning(model, capsys):
    def estimates(tokens):
        main(
            [
                "plan",
                "recipe=int4",
                f"model={model('llama')}",
                *SMALL,
                "recipe.calibrator=max",
                f"recipe.tune={tokens}",
                "--json",
            ]
        )
        return json.loads(capsys.readouterr().out)["estimates"]

    none, few, many = map(estimates, (0, 10_000, 40_000))
    assert "tune" not in none["seconds"]
    assert many["seconds"]["tune"] > 2 * few["seconds"]["tune"]
    assert all(none[key] < few[key] < many[key] for key in ("disk_bytes", "memory_bytes"))


def test_a_change_of_the_tuning_text_alone_is_noticed(model, tmp_path):
    def tuned(last):
        rows = [f"Row {number} of the text, which is long enough to fill a sample. " * 2 for number in range(5)]
        (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps({"text": row + last}) for row in rows))
        options = [*SMALL, *COARSE, "recipe.tune=1024", f"data={tmp_path / 'rows.jsonl'}"]
        with mock.patch("quantize.data.fingerprint", return_value="the same size and time"):
            return quantize.run("int4", model("llama"), out=tmp_path / "out", overrides=options)

    tuned("One.")
    with pytest.raises(QuantizeError, match="other settings or inputs"):
        tuned("Two.")


@pytest.mark.slow
def test_modelopts_state_has_the_tuned_scales(run, model, monkeypatch):
    monkeypatch.setattr(Position, "best", property(lambda self: self.samples, lambda self, value: None))  # the latest
    tuned = run("nvfp4_w4a16", model("llama"), "recipe.calibrator=max", "recipe.tune={tokens:256,rate:8}", state=True)
    name, state = "model.layers.0.mlp.down_proj", tiny.tensors(tuned.checkpoint.parent / "quantizer_state")
    assert tuned.manifest["modules"][name]["tuned"]
    stored = open_checkpoint(tuned.checkpoint).weights.packed[name].load()
    torch.testing.assert_close(
        state[f"{name}.weight_quantizer._amax"].flatten(), 6 * (stored.scales.float() * stored.tensor_scale).flatten()
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", [*tiny.ARCHITECTURES, *tiny.UNLISTED])
def test_every_architecture_is_tuned_alike_with_and_without_memory(run, model, family):
    options = (*TUNE, *COARSE, "recipe.tune=512", "recipe.misfit=copy", "recipe.roleless=copy")
    held, streamed = (run("int4", model(family), *options, f"memory_limit={limit}") for limit in ("1GB", 0))
    assert held.manifest["tuning"]["kept_kl"] < held.manifest["tuning"]["start_kl"]
    assert weight_files(held) == weight_files(streamed)


@pytest.mark.parametrize(
    ("recipe", "keys", "is_tuned", "note"),
    [
        ("gguf_iq2_xs", (), True, None),
        ("gguf_auto", ("recipe.bits=2.6",), True, None),
        ("gguf_auto", (), False, None),
        ("gguf_iq2_xs", ("recipe.calibrator=mse",), False, None),
        ("gguf_iq2_xs", ("recipe.tune=false",), False, None),
        ("gguf_iq2_xs", ("data={short}",), False, "the data is too short"),
        ("gguf_iq2_xs", ("data={short}", "recipe.tune=true"), True, None),
    ],
)
def test_auto_tunes_a_fit_of_few_bits_and_says_why_not(recipe, keys, is_tuned, note, plan, tmp_path):
    (short := tmp_path / "short.txt").write_text("Some words of text. " * 100)
    made = plan(recipe, gguf_models.save(tmp_path / "source", "llama"), *(key.format(short=short) for key in keys))
    notes = [warning for warning in made.warnings if "Nothing is tuned" in warning]
    assert bool(made.recipe.tune) == is_tuned and [note in one for one in notes] == [True] * bool(note)


def test_auto_leaves_a_model_with_experts(plan, tmp_path):
    assert not plan("gguf_iq2_xs", gguf_models.save(tmp_path, "granitemoe")).recipe.tune


def test_auto_leaves_a_model_that_is_large_for_the_device(plan, tmp_path):
    with mock.patch.dict("quantize.runs.preparing.auto_tuning._MOST_PARAMETERS", cpu=1e3):
        made = plan("gguf_iq2_xs", gguf_models.save(tmp_path, "llama"))
    assert not made.recipe.tune and "recipe.tune=true would lower" in str(made.warnings)


def test_a_run_that_auto_tunes_records_it_and_verifies(run, tmp_path):
    done = run("gguf_iq2_xs", gguf_models.save(tmp_path, "llama"), "recipe.tune={auto:true,tokens:256}")
    assert done.manifest["tuning"]["tokens"] == 256 and not done.manifest["recipe"]["tune"].get("auto")
    assert main(["verify", str(done.checkpoint)]) == 0
