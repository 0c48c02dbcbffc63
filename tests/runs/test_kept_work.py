"""What a later attempt or a sweep takes over is checked first. Damage is redone or refused, never used."""

import json
import math
import re

import gguf
import pytest
from safetensors.torch import load_file, save_file

import quantize
from quantize import QuantizeError
from quantize.cli import main
from quantize.formats.staging import StagingWriter
from tests.conftest import NO_STATE, SMALL
from tests.formats import gguf_models
from tests.runs.test_memory import (
    hub,  # noqa: F401
    served,  # noqa: F401
)

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr("quantize.runs.workspace.reporting.write_report", lambda *_: None)


@pytest.fixture
def stopped(tmp_path, monkeypatch):
    """Stops a run in its second layer. Gives its work folder, and the function that runs it again."""

    def start(source, *overrides, recipe=("nvfp4", *NO_STATE)):
        def again(out="out"):
            return quantize.run(recipe[0], source, out=tmp_path / out, overrides=[*SMALL, *recipe[1:], *overrides])

        def fail(self, matrix, *rest, store=StagingWriter.weight):
            if matrix.layer == 1:
                raise KeyboardInterrupt
            store(self, matrix, *rest)

        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(StagingWriter, "weight", fail)
            again()
        return tmp_path / "out/.quantize-work", again

    return start


def flip(path):
    content = bytearray(path.read_bytes())
    content[-2] ^= 1
    path.write_bytes(content)


def change_a_digit(path, after):
    """The file stays valid JSON."""
    text = path.read_text()
    at = re.compile(r"\d").search(text, text.index(after) + len(after)).start()
    path.write_text(text[:at] + "12"[text[at] == "1"] + text[at + 1 :])


def assert_same(done, whole):
    assert all(done.manifest[key] == whole.manifest[key] for key in ("files", "source", "modules"))


@pytest.mark.parametrize("file", ["attempt.json", "kept/inputs.json"])
@pytest.mark.parametrize("damage", [lambda path: path.write_text('{"ke'), lambda path: path.unlink()])
def test_layers_whose_inputs_are_unknown_are_redone(model, stopped, file, damage):
    work, again = stopped(model("llama"))
    damage(work / file)
    done = again()
    assert done.manifest["resumed_layers"] == 0
    assert_same(done, again("whole"))


@pytest.mark.parametrize(("file", "key"), [("attempt.json", '"key"'), ("kept/inputs.json", "tokens")])
def test_layers_recorded_with_other_inputs_are_refused(model, stopped, file, key):
    work, again = stopped(model("llama"))
    change_a_digit(work / file, key)
    with pytest.raises(QuantizeError, match="an unfinished run"):
        again()


@pytest.mark.parametrize("pattern", ["shards/*.safetensors", "*.[0-9]*", "*.json"], ids=["shards", "copies", "records"])
@pytest.mark.slow
def test_what_was_kept_of_a_hub_source_is_fetched_again(hub, stopped, pattern):  # noqa: F811
    work, again = stopped("someone/model", "keep_source=false")
    found = [path for path in (work / "kept/source").glob(pattern) if path.is_file()]
    assert found
    for path in found:
        change_a_digit(path, "content") if path.suffix == ".json" else flip(path)
    done = again()
    assert done.manifest["resumed_layers"] == 1
    assert_same(done, again("whole"))


@pytest.mark.parametrize("case", ["granitemoe", "llama"], ids=["tied", "untied"])
def test_a_gguf_run_goes_on_from_a_source_that_is_not_kept(served, stopped, run, tmp_path, case):  # noqa: F811
    folder = gguf_models.save(tmp_path / "repository", case, shard_size="500KB")
    served(folder)
    done = stopped("someone/repository", "keep_source=false", recipe=["gguf_q4_k_m", "recipe.calibrator=gptq"])[1]()
    assert done.manifest["resumed_layers"] == 1
    # Only a model from the hub has its name in the header.
    resumed, local = (
        {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(made.checkpoint / "model.gguf").tensors}
        for made in (done, run("gguf_q4_k_m", folder))
    )
    assert resumed == local


def test_a_shard_that_comes_differently_the_second_time_is_refused(hub, stopped):  # noqa: F811
    work, again = stopped("someone/model", "keep_source=false")
    for path in work.glob("kept/source/shards/*.safetensors"):
        flip(hub[0] / path.name)
        path.unlink()
    with pytest.raises(QuantizeError, match="one of the two downloads is damaged"):
        again()


def test_an_infinity_in_a_source_that_is_not_kept_is_refused(hub, run):  # noqa: F811
    name = "model.layers.5.input_layernorm.weight"
    shard = hub[0] / json.loads((hub[0] / "model.safetensors.index.json").read_text())["weight_map"][name]
    tensors = {key: tensor.clone() for key, tensor in load_file(shard).items()}
    tensors[name][3] = math.inf
    save_file(tensors, shard, {"format": "pt"})
    with pytest.raises(QuantizeError, match=f"{name} in {shard.name} holds NaN or infinite"):
        run("nvfp4_w4a16", "someone/model", "keep_source=false")


def test_a_sweeps_damaged_statistics_are_measured_again(model, run, tmp_path, capsys):
    sweep = ["-m", f"model={model('llama')}", f"out={tmp_path}", "recipe.calibrator=max", *SMALL, *NO_STATE]
    assert main([*sweep, "recipe=nvfp4"]) == 0
    change_a_digit(next(tmp_path.glob(".quantize-shared/statistics-*.json")), "q_proj")
    assert main([*sweep, "recipe=fp8"]) == 0 and "is damaged, so that work is redone" in capsys.readouterr().err
    swept = json.loads(next(tmp_path.glob("*-fp8-*/checkpoint/manifest.json")).read_text())
    assert swept["files"] == run("fp8", model("llama")).manifest["files"]


@pytest.mark.parametrize("pattern", ["*.pt", "*.json"])
@pytest.mark.slow
def test_so_are_the_sources_outputs_that_it_scores_against(model, run, tmp_path, pattern):
    scoring = [*SMALL, *NO_STATE, "eval=quick", "eval.seq_len=16", "eval.fixtures=false"]
    sweep = ["-m", f"model={model('llama')}", f"out={tmp_path}", *scoring]
    assert main([*sweep, "recipe=nvfp4_w4a16"]) == 0
    path = min(tmp_path.glob(f".quantize-shared/reference-*/{pattern}"))
    path.write_bytes(path.read_bytes()[:-9])
    assert main([*sweep, "recipe=mxfp8"]) == 0
    swept = json.loads(next(tmp_path.glob("*-mxfp8-*/metrics.json")).read_text())
    assert swept["eval"] == run("mxfp8", model("llama"), *scoring).metrics["eval"]
