"""The runs of a sweep are the targets of one pass over the layers, and come out as each would by itself."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from calibrators.solvers import gptq
from quantize.config.compose import run_settings
from quantize.engine.passes.streams import StreamInUnit
from quantize.engine.store.activations import ActivationStore
from quantize.engine.tuning.teacher import Teacher
from quantize.formats.registry import EXPORTS
from quantize.formats.staging import StagingWriter
from quantize.runs import grouping
from quantize.runs.running import Run, execute
from quantize.runs.sweeping import execute_sweep
from tests import tiny
from tests.conftest import NO_STATE
from tests.formats import gguf_models
from tests.runs.test_reading import MANY_EXPERTS, SCORED, reads  # noqa: F401

DATA = ("calib.samples=8", "calib.seq_len=64", "recipe.serve=[]", "eval=none")
SMOOTHED = ("recipe=nvfp4", *NO_STATE)  # smooth, and a fit to rounded inputs
FITTED = ("recipe=int4",)
FINER = ("recipe=int4", "recipe.rules.linear.bits=8")
RANGES = ("recipe=fp8", "recipe.calibrator=max", "recipe.kv_cache=fp8", *NO_STATE)
NO_DATA = ("recipe=fp8_dynamic",)
GPTQ = (*FITTED, "recipe.calibrator=gptq")


@pytest.fixture(autouse=True)
def _no_pages(monkeypatch):
    monkeypatch.setattr("quantize.runs.workspace.reporting.write_report", lambda *args: None)


def settings_of(source, out, *words):
    common = [word for word in DATA if word != "eval=none" or "eval=quick" not in words]
    return run_settings([f"model={source}", f"out={out}", *common, *words])


@pytest.fixture
def sweep(tmp_path):
    """Return a function that gives each run, or its error."""

    def make(source, runs, *common, out="sweep"):
        outcomes = {}
        execute_sweep(
            dict(enumerate(settings_of(source, tmp_path / out, *run, *common) for run in runs)), outcomes.__setitem__
        )
        return [outcomes[number] for number in range(len(runs))]

    return make


@pytest.fixture
def alone(tmp_path):
    """Return a function that makes a run by itself, under the `calib.probe` that a manifest records."""

    def make(source, words, like):
        probe = {True: ["calib.probe=true"], None: []}[like.manifest["settings"]["calib"]["probe"]]
        return execute(settings_of(source, tmp_path / f"alone-{like.checkpoint.parent.name}", *words, *probe))

    return make


def outcome(run):
    assert isinstance(run, Run), repr(run)
    kept = {key: run.manifest[key] for key in ("files", "modules", "tensors", "kv_amax", "calibration", "warnings")}
    return kept | {"eval": run.metrics["eval"]}


@pytest.fixture
def source_passes(monkeypatch):
    """Count by layer and precision how often the unquantized model has gone through it."""
    passes, advance = Counter(), StreamInUnit.advance

    def counted(self):
        model = self._forwards.meta_model
        if not model.weights.packed and self._runner._unit in model.layers and self.keys[0].stream == "source":
            purpose = (
                "calibration" if self._forwards.batches[self.keys[0]].inputs["input_ids"].shape[1] > 16 else "eval"
            )
            passes[purpose, model.layers.index(self._runner._unit)] += 1
        advance(self)

    monkeypatch.setattr(StreamInUnit, "advance", counted)
    return passes


@contextmanager
def failing(error, layer, scheme=None):
    """Have the runs fail that store a matrix of this layer, in this scheme if one is named."""

    def weight(self, matrix, choice, quantized, store=StagingWriter.weight):
        if matrix.layer == layer and matrix.name.endswith("down_proj") and scheme in (None, choice.scheme.name):
            raise error
        store(self, matrix, choice, quantized)

    with mock.patch.object(StagingWriter, "weight", weight):
        yield


@pytest.mark.parametrize(("family", "limit"), [pytest.param("llama", "1GB", marks=pytest.mark.slow), ("granitemoe", 0)])
def test_the_source_is_run_and_scored_once_and_each_run_has_its_own_bytes_and_scores(
    family, limit, model, sweep, alone, source_passes
):
    runs = [SMOOTHED, FITTED, RANGES, NO_DATA]
    made = sweep(model(family), runs, *SCORED, f"memory_limit={limit}")
    assert source_passes == {(purpose, layer): 1 for purpose in ("calibration", "eval") for layer in range(2)}
    assert [run.manifest["settings"]["calib"]["probe"] for run in made] == [None, True, True, None]
    for words, run in zip(runs, made, strict=True):
        assert outcome(run) == outcome(alone(model(family), [*words, *SCORED], run)), words


@pytest.mark.parametrize("chain", ["best", "[awq,hessian]"])
def test_runs_that_share_measurements_keep_the_bytes_of_the_plain_command(chain, model, sweep, alone):
    runs = [(*recipe, f"recipe.calibrator={chain}") for recipe in (FINER, FITTED)]
    source = model("llama", num_hidden_layers=1)
    last = sweep(source, runs)[-1]
    assert last.manifest["settings"]["calib"]["probe"] is None
    assert outcome(last) == outcome(alone(source, runs[-1], last))


def test_fits_to_the_source_alone_sum_and_factor_each_input_once(model, sweep, monkeypatch):
    solve = mock.Mock(wraps=gptq.solve)
    monkeypatch.setattr(gptq, "solve", solve)
    made = sweep(model("llama"), [FITTED, FINER], "recipe.calibrator=gptq", "recipe.gptq.follows_source=false")
    assert all(isinstance(run, Run) for run in made) and solve.call_count == 2 * 4  # layers, and their inputs


@pytest.mark.slow
@pytest.mark.parametrize("scored", [SCORED, ()])
def test_no_tensor_is_read_more_often_than_in_one_run(scored, model, sweep, reads):  # noqa: F811
    source = model("granitemoe", **MANY_EXPERTS)
    sweep(source, [GPTQ], *scored, out="one")
    one = reads(source)
    experts = ("recipe=nvfp4_moe", "recipe.calibrator=mse", *NO_STATE)
    made = sweep(source, [GPTQ, ("recipe=mxfp8",), experts, NO_DATA], *scored)
    assert all(isinstance(run, Run) for run in made)
    copied = {name for name, entry in made[2].manifest["tensors"].items() if entry["fate"] == "copied"}
    assert all(count - one[name] <= max(one[name], 3 * (name in copied)) for name, count in reads(source).items())


@pytest.mark.slow
def test_every_export_is_made_in_one_pass(sweep, source_passes, tmp_path):
    source = gguf_models.save(tmp_path / "source", "llama")
    runs = [(f"recipe={name}", "recipe.calibrator=gptq") for name in ("gguf_q4_k_m", "mlx_4bit", "int4")]
    runs += [RANGES, ("recipe=fp8_block", "export=fp8"), ("recipe=sinq_4bit",), ("recipe=nvfp4", "export=state_dict")]
    assert {run.manifest["export"] for run in sweep(source, runs)} == set(EXPORTS)
    assert set(source_passes.values()) == {1}


def test_runs_without_data_read_each_expert_once_between_them(sweep, reads, tmp_path):  # noqa: F811
    source = gguf_models.save(tmp_path / "source", "granitemoe")
    made = sweep(source, [("recipe=gguf_q8_0",), ("recipe=mxfp8",), NO_DATA])
    assert all(isinstance(run, Run) for run in made)
    assert set(reads(source).values()) == {2}  # the first reading checks the values


@pytest.mark.parametrize("family", ["llama", pytest.param("granitemoe", marks=pytest.mark.slow)])
def test_a_run_that_fails_in_a_layer_spares_the_others_and_resumes_by_itself(family, model, sweep):
    source, runs = model(family, num_hidden_layers=3), [GPTQ, ("recipe=mxfp4", "recipe.calibrator=gptq"), NO_DATA]
    whole = list(map(outcome, sweep(source, runs, out="whole")))
    with failing(MemoryError("of this run"), layer=1, scheme="int"):
        failed, *others = sweep(source, runs)
    assert str(failed) == "of this run" and list(map(outcome, others)) == whole[1:]
    (again,) = sweep(source, runs[:1])
    assert again.manifest["resumed_layers"] == 1 and outcome(again) == whole[0]


@pytest.mark.slow
def test_runs_that_stopped_at_different_layers_go_on_in_one_pass(model, sweep, source_passes):
    source, runs = model("granitemoe", num_hidden_layers=4), [GPTQ, RANGES, (*FINER, "recipe.calibrator=gptq"), NO_DATA]
    whole = list(map(outcome, sweep(source, runs, out="whole")))
    for stopped, layer in ((runs[:2], 3), (runs[2:], 1)):
        with failing(KeyboardInterrupt, layer), pytest.raises(KeyboardInterrupt):
            sweep(source, stopped)
    source_passes.clear()
    made = sweep(source, runs)
    assert [run.manifest["resumed_layers"] for run in made] == [3, 3, 1, 1] and list(map(outcome, made)) == whole
    assert source_passes == {("calibration", layer): 1 for layer in (1, 2, 3)}


def test_all_streams_together_stay_within_the_memory_limit(model, sweep, monkeypatch):
    def put(self, key, value, put=ActivationStore.put):
        put(self, key, value)
        borrowed = sum(buffer.nbytes for buffer in self._resident.values() if buffer.borrowers)
        used.append(self._used - borrowed)
        stores.add(id(self))

    used, stores, copy = [], set(), 8 * 64 * tiny.BASE["hidden_size"] * torch.float32.itemsize
    monkeypatch.setattr(ActivationStore, "put", put)
    made = sweep(model("llama"), [GPTQ, (*FINER, "recipe.calibrator=gptq")], f"memory_limit={2 * copy}")
    assert len(stores) == 1 and copy <= max(used) <= 2 * copy and all(run.metrics["spilled_bytes"] for run in made)


def test_runs_that_do_not_fit_together_take_turns_and_say_so(model, sweep, source_passes, monkeypatch, caplog):
    monkeypatch.setattr(grouping, "free_for_rank", lambda device: 0)
    made = sweep(model("llama"), [GPTQ, RANGES])
    assert all(isinstance(run, Run) for run in made) and set(source_passes.values()) == {2}
    assert "The memory has no room for more runs" in caplog.text


def test_each_log_has_its_own_run_and_the_pass(model, sweep):
    logs = [(run.checkpoint.parent / "quantize.log").read_text() for run in sweep(model("llama"), [NO_DATA, RANGES])]
    assert all(
        "One pass over the layers makes fp8, fp8_dynamic." in log and log.count("Finishing") == 1 for log in logs
    )


def test_tuned_runs_share_the_sources_distributions_and_come_out_as_alone(model, sweep, alone):
    runs = [(*GPTQ, "recipe.tune=256"), (*GPTQ, "recipe.tune={tokens:256,rate:2}"), GPTQ]
    with mock.patch.object(Teacher, "_write", autospec=True, side_effect=Teacher._write) as written:
        _, second, untuned = sweep(model("llama"), runs)
    assert written.call_count == 4 + 1  # samples to train on, and to hold out
    assert second.manifest["tuning"]["steps"] and "tuning" not in untuned.manifest
    lone = alone(model("llama"), runs[1], second)
    assert (outcome(second), second.manifest["tuning"]) == (outcome(lone), lone.manifest["tuning"])
