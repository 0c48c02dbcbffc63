"""Activations are saved when the clock says so, by a thread, and a run resumes from the latest save."""

import threading
from contextlib import closing
from pathlib import Path

import pytest
import torch

from quantize.engine import loop
from quantize.engine.ranks import ALONE
from quantize.engine.record import Record
from quantize.engine.store import checkpoint, schedule
from quantize.engine.store.activations import ActivationStore
from quantize.engine.store.checkpoint import ActivationCheckpoint
from quantize.engine.store.journal import Journal
from quantize.engine.store.observers import Observers
from quantize.engine.store.watches import Watches
from quantize.formats.staging import StagingWriter
from quantize.jsonfile import file_sha256, read_sealed
from tests.conftest import NO_STATE
from tests.runs.test_resume import stopped  # noqa: F401


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(schedule, "clock", clock := Clock())
    monkeypatch.setattr(schedule, "LEAST_SECONDS", 60)
    return clock


@pytest.fixture
def saved(clock, monkeypatch):
    """Each decoder layer takes 40 seconds. Gives the thread that wrote each depth that was saved."""

    def timed(methods, layer):
        clock.now += 0 if layer.index is None else 40
        apply(methods, layer)

    def noted(path, *rest):
        saved[int(path.stem.rpartition("-")[2])] = threading.current_thread()
        return write(path, *rest)

    saved, apply, write = {}, loop._apply, checkpoint._write
    monkeypatch.setattr(loop, "_apply", timed)
    monkeypatch.setattr(checkpoint, "_write", noted)
    return saved


@pytest.mark.parametrize(("layer", "save"), [(35, 34), (35, 3), (2, 1), (600, 10), (10, 0.1)])
def test_saving_takes_under_a_twentieth_of_a_long_run(clock, layer, save):
    """The seconds of a layer and of a save."""
    plan, saves = schedule.SaveSchedule(), 0
    for _ in range(400):
        clock.now += layer
        if plan.is_due():
            plan.restart()
            saves += 1
            with plan.delaying():
                clock.now += save
    assert saves * save < 0.05 * clock.now
    assert clock.now / saves < 1.1 * (max(60, 25 * save) + layer)  # what a kill can lose


def test_a_thread_saves_by_the_clock_and_after_the_last_layer_and_nothing_is_read_back(model, run, saved, monkeypatch):
    hashed = []
    monkeypatch.setattr(checkpoint, "file_sha256", lambda path: hashed.append(path.suffix) or file_sha256(path))
    run("fp8", model("llama", num_hidden_layers=5))
    assert list(saved) == [2, 4, 5] and threading.main_thread() not in saved.values()
    assert ".pt" not in hashed


@pytest.mark.parametrize(("family", "calibrator"), [("llama", "[awq,gptq]"), ("granitemoe", "max")])
def test_layers_after_the_latest_save_are_redone_to_the_same_bytes(model, stopped, saved, family, calibrator):  # noqa: F811
    source = model(family, num_hidden_layers=4)
    again = stopped("nvfp4", source, *NO_STATE, f"recipe.calibrator={calibrator}", "recipe.kv_cache=fp8", layer=3)
    done, whole = again().manifest, again(out="whole").manifest
    assert done["resumed_layers"] == 2
    assert all(done[key] == whole[key] for key in ("files", "modules", "kv_amax", "warnings"))


def test_a_save_does_not_count_while_a_pass_that_left_its_layer_out_is_unsaved(tmp_path):
    """Text leaves out a cross-attention layer. Resuming there would take it through finished layers again."""
    writer = StagingWriter(None, tmp_path)
    with closing(Journal(tmp_path, writer, Observers(ALONE, Watches()), Record(), ALONE, None)) as journal:
        saving = journal.checkpoint
        for layer, passes in enumerate([["text", "image"], ["image"], ["text", "image"]]):
            journal.begin(layer)
            journal.before_outputs(is_due=layer == 1)
            saving.behind.update(passes)
            for name in passes if saving.is_wanted else ():
                saving.save(name, layer, torch.ones(1), ActivationStore())
                saving.mark(name, layer, ())
            journal.commit(layer)
    assert [read_sealed(path)["layers"] for path in tmp_path.glob("step-*/0.json")] == [[0, 1, 2]]


def test_what_is_saved_is_the_output_before_the_model_changes_it(tmp_path, monkeypatch):
    changed, write = threading.Event(), checkpoint._write
    monkeypatch.setattr(checkpoint, "_write", lambda *given: changed.wait() and write(*given))
    saving, output = ActivationCheckpoint(tmp_path), torch.ones(8)
    saving.save("pass", 1, (output, {}), ActivationStore())
    output += 1
    changed.set()
    saving.mark("pass", 1, [output])
    assert saving.flusher()() == {"pass-1.pt": file_sha256(Path(tmp_path, "pass-1.pt"))}
    assert ActivationCheckpoint(tmp_path, saving.marks()).load("pass", "cpu")[0].tolist() == [1] * 8
