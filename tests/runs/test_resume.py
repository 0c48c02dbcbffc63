"""A stopped run goes on from its last finished layer, and gives the bytes of an unbroken one."""

import errno
import json
import os
import subprocess
import sys

import pytest

import quantize
from quantize import QuantizeError
from quantize.engine.layers.layer import Layer
from quantize.engine.passes.runner import LayerRunner
from quantize.formats.staging import StagingWriter
from tests import tiny
from tests.conftest import NO_STATE, SMALL, simply

ENOUGH = (*SMALL, "calib.seq_len=64", "recipe.serve=[]")


@pytest.mark.slow
def test_runs_killed_at_twenty_points_end_as_unbroken_ones(model, tmp_path):
    moe, dense = (str(model(name, num_hidden_layers=3)) for name in ("granitemoe", "llama"))
    cases = [
        ("nvfp4_moe", moe, *NO_STATE, "recipe.kv_cache=fp8"),
        ("nvfp4", moe, *NO_STATE, "recipe.calibrator=[awq,gptq]"),
        ("int4", dense, "recipe.calibrator=hessian"),
        ("sinq_4bit", dense),
        ("nvfp4_awq", dense, "export=state_dict"),
    ]
    described = [{"recipe": r, "model": m, "overrides": [*ENOUGH, *more]} for r, m, *more in cases]
    command = [sys.executable, "-m", "tests.runs.killer", json.dumps(described), tmp_path]
    output = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=subprocess.PIPE, check=True)
    results = json.loads(output.stdout)
    assert len(results) == 20
    for result in results:
        assert all(result[key] for key in ("killed", "sound", "same", "tidy")), result
        assert result["resumed"] == result["finished"], result
    resumed = {result["resumed"] for result in results}
    assert resumed > {0, 3}, "the kills should come before, among and after the three layers"


@pytest.fixture
def stopped(tmp_path, monkeypatch):
    """Starts a run that fails when it first stores a matrix of a layer. Gives the function that runs it again."""

    def start(recipe, source, *overrides, layer=1, error=KeyboardInterrupt, raised=KeyboardInterrupt):
        def again(*more, out="out"):
            return quantize.run(recipe, source, out=tmp_path / out, overrides=[*ENOUGH, *overrides, *more])

        def fail(self, matrix, *rest, store=StagingWriter.weight):
            if (matrix.layer, matrix.part) == (layer, "text"):
                raise error
            store(self, matrix, *rest)

        with monkeypatch.context() as patch, pytest.raises(raised) as caught:
            patch.setattr(StagingWriter, "weight", fail)
            again()
        assert not (tmp_path / "out/checkpoint").exists()
        again.message = str(caught.value)
        return again

    return start


@pytest.mark.parametrize("name", [*tiny.ARCHITECTURES, *tiny.UNLISTED])
@pytest.mark.slow
def test_every_architecture_resumes_without_running_its_finished_layers(name, model, stopped, monkeypatch):
    again = stopped("fp8", model(name), *NO_STATE)
    whole, ran, run = again(out="whole"), [], LayerRunner.run

    def noted(self, *rest):
        ran.extend(index for index, layer in enumerate(self._forwards.meta_model.layers) if layer is self._unit)
        return run(self, *rest)

    monkeypatch.setattr(LayerRunner, "run", noted)
    done = again()
    assert ran[0] == done.manifest["resumed_layers"] == 1 and whole.manifest["resumed_layers"] == 0
    assert all(done.manifest[key] == whole.manifest[key] for key in ("files", "modules"))


def test_a_full_disk_is_named_and_loses_no_finished_layer(model, stopped, monkeypatch):
    full = OSError(errno.ENOSPC, "No space left on device")
    again, encoded = stopped("mlx_4bit", model("llama"), error=full, raised=QuantizeError), set()
    assert "make room, and run the same command" in again.message
    whole, encode = again(out="whole"), Layer.set
    monkeypatch.setattr(Layer, "set", lambda self, one, *rest: encoded.add(one.layer) or encode(self, one, *rest))
    assert again().manifest["files"] == whole.manifest["files"] and encoded == {1, None}


def test_an_unfinished_run_is_not_mixed_with_another_or_lost_to_it(model, stopped):
    again = stopped("nvfp4", model("llama"), *NO_STATE)
    for other in ("recipe.calibrator=mse", "seed=1"):
        with pytest.raises(QuantizeError, match="an unfinished run with other settings"):
            again(other)
    assert again("recipe.calibrator=mse", "overwrite=true").manifest["resumed_layers"] == 0


def flip(path):
    """One bit, which leaves a JSON file valid: it turns a digit into another."""
    content = bytearray(path.read_bytes())
    content[content.index(b'"error": 0.') + 12 if path.suffix == ".json" else len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage", [flip, lambda path: path.write_bytes(b"cut off"), os.remove], ids=["flip", "cut", "lost"]
)
@pytest.mark.parametrize(
    ("recipe", "file", "reused"),
    [
        ("nvfp4", "step-0000/0.bin", 0),
        ("nvfp4", "step-0000/0.json", 0),
        ("nvfp4", "passes/*-3.pt", 2),  # the outputs of the layer before are still there
        ("nvfp4_w4a16", "step-0001/0.bin", 1),
    ],
)
@pytest.mark.slow
def test_damaged_work_is_redone_and_reported(model, stopped, tmp_path, recipe, file, reused, damage):
    again = stopped(recipe, model("llama", num_hidden_layers=4), *simply(recipe, *NO_STATE), layer=3)
    damage(next((tmp_path / "out/.quantize-work/kept/layers").glob(file)))
    done, whole = again().manifest, again(out="whole").manifest
    assert done["resumed_layers"] == reused and any("was damaged" in warning for warning in done["warnings"])
    assert all(done[key] == whole[key] for key in ("files", "modules"))


def test_data_that_has_changed_under_the_same_settings_is_refused(model, stopped, monkeypatch):
    again, draw = stopped("nvfp4", model("llama"), *NO_STATE), quantize.data.calibration
    monkeypatch.setattr(quantize.data, "calibration", lambda *args, seed, **more: draw(*args, seed=seed + 1, **more))
    with pytest.raises(QuantizeError, match="its calibration tokens have changed"):
        again()
    done = again("overwrite=true")
    assert done.manifest["resumed_layers"] == 0 and done.manifest["files"] == again(out="whole").manifest["files"]


def test_a_full_disk_while_resuming_does_not_condemn_the_work(model, stopped, monkeypatch):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    again = stopped("nvfp4", model("llama"), *NO_STATE)
    with monkeypatch.context() as patch, pytest.raises(QuantizeError, match="The disk is full"):
        patch.setattr("torch.load", full)
        again()
    assert again().manifest["resumed_layers"] == 1
