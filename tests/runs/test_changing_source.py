"""What a run reads is what it hashed, and what it takes over from another was made from the same content."""

import hashlib
import json
import os
import shutil
from unittest import mock

import pytest

import quantize
from quantize import QuantizeError
from quantize.cli import main
from quantize.engine import sensitivity
from quantize.formats.sources import open_source
from quantize.formats.staging import StagingWriter
from quantize.source import scan, watch
from tests import tiny
from tests.conftest import NO_STATE, SMALL
from tests.source.test_lora import train

SHARD = "model.safetensors"


@pytest.fixture(autouse=True)
def _no_report(monkeypatch):
    monkeypatch.setattr("quantize.runs.workspace.reporting.write_report", lambda *_: None)


@pytest.fixture
def source(own_model):
    return own_model("llama")


@pytest.fixture
def again(source, tmp_path):
    def run(*overrides, recipe="nvfp4_w4a16", model=source, out=tmp_path / "out"):
        return quantize.run(recipe, model, out=out, overrides=[*SMALL, *NO_STATE, *overrides])

    return run


def altered(path):
    """Other content of the same size, which is as valid: in a shard, the lowest bit of the last value."""
    content = bytearray(path.read_bytes())
    if path.suffix == ".safetensors":
        content[-4] ^= 1
        return content
    return content.replace(b" ", b"\t", 1)


def rewrite(path, content=None):
    """In place, with the old size and time of modification."""
    before, content = path.stat(), content or altered(path)
    with path.open("r+b") as file:
        file.write(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def replace_by_rename(path, content=None):
    other = path.with_name("other")
    other.write_bytes(content or altered(path))
    shutil.copystat(path, other)
    other.replace(path)


def in_second_layer(action):
    def store(self, matrix, *rest, store=StagingWriter.weight):
        if matrix.layer == 1 and pending:
            pending.pop()()
        store(self, matrix, *rest)

    pending = [action]
    return mock.patch.object(StagingWriter, "weight", store)


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.parametrize(
    ("file", "change"),
    [
        (SHARD, replace_by_rename),
        (SHARD, rewrite),
        (SHARD, os.unlink),
        ("config.json", rewrite),
        ("tokenizer.json", replace_by_rename),
        ("special_tokens_map.json", lambda path: path.write_text("{}")),
    ],
)
def test_a_file_that_changes_during_a_run_stops_it(file, change, again, source, tmp_path):
    with in_second_layer(lambda: change(source / file)), pytest.raises(QuantizeError, match=f"{file} .* in use"):
        again()
    assert not (tmp_path / "out/checkpoint").exists()


def test_an_adapter_that_changes_stops_a_run_and_is_noticed_by_the_next(again, source, tmp_path):
    train(source, adapter := tmp_path / "adapter", target_modules=["q_proj"])
    weights = adapter / "adapter_model.safetensors"
    with in_second_layer(lambda: rewrite(weights)), pytest.raises(QuantizeError, match=f"{weights.name} .* in use"):
        again(model=adapter)
    again("overwrite=true", model=adapter)
    rewrite(weights)
    with pytest.raises(QuantizeError, match="other settings or inputs"):
        again(model=adapter)


def test_a_shard_that_is_replaced_by_its_copy_does_not_stop_a_run(again, source, tmp_path):
    with in_second_layer(lambda: replace_by_rename(source / SHARD, (source / SHARD).read_bytes())):
        done = again()
    assert done.manifest["files"] == again(out=tmp_path / "calm").manifest["files"]


def test_a_shard_that_changes_between_its_header_and_its_hash_is_refused(source):
    opened = open_source(str(source))
    replace_by_rename(source / SHARD)
    with pytest.raises(QuantizeError, match="in use"):
        scan.check_source(opened)


def test_a_first_run_and_a_second_visit_each_hash_the_source_once(again, source):
    with (
        mock.patch.object(scan, "scan_shard", wraps=scan.scan_shard) as scans,
        mock.patch.object(watch, "file_sha256", wraps=watch.file_sha256) as hashes,
    ):
        quantize.plan("nvfp4_w4a16", source)
        for visits in range(3):
            assert sum(call.args[0].name == str(source) for call in scans.call_args_list) == visits
            again()
    assert mock.call(source / SHARD) not in hashes.call_args_list


@pytest.mark.parametrize("file", [SHARD, "config.json", "tokenizer.json"])
def test_a_finished_run_is_not_taken_for_one_of_other_content(file, again, source):
    again()
    rewrite(source / file)
    with pytest.raises(QuantizeError, match="other settings or inputs"):
        again()
    assert again("overwrite=true").manifest["source"]["files"][SHARD] == sha256(source / SHARD)


def test_a_copied_and_touched_source_is_the_same_source(again, source, tmp_path, caplog):
    again()
    copy = shutil.copytree(source, tmp_path / "copy", copy_function=shutil.copyfile)
    os.utime(copy / SHARD, (0, 0))
    again(model=copy)
    assert "already holds this run" in caplog.text


def test_without_out_other_weights_get_a_folder_of_their_own(again, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, original = again(out=None), (source / SHARD).read_bytes()
    rewrite(source / SHARD)
    second = again(out=None)
    assert second.checkpoint != first.checkpoint and again(out=None) == second
    assert second.manifest["source"]["files"][SHARD] == sha256(source / SHARD)
    rewrite(source / SHARD, original)
    assert again(out=None) == first


def test_finished_layers_are_taken_over_only_from_the_same_weights(again, source):
    with in_second_layer(mock.Mock(side_effect=KeyboardInterrupt)), pytest.raises(KeyboardInterrupt):
        again()
    original = (source / SHARD).read_bytes()
    rewrite(source / SHARD)
    with pytest.raises(QuantizeError, match="unfinished run, and its source files have changed"):
        again()
    replace_by_rename(source / SHARD, original)
    assert again().manifest["resumed_layers"] == 1


def test_another_runs_checkpoint_in_a_runs_folder_is_not_that_run(again, tmp_path):
    first, other = again(), again("recipe.calibrator=max", out=tmp_path / "other")
    shutil.rmtree(first.checkpoint)
    other.checkpoint.rename(first.checkpoint)
    with pytest.raises(QuantizeError, match="other settings or inputs"):
        again()


def test_data_too_large_to_hash_is_told_by_the_tokens_drawn(again, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("quantize.data.sampling.sources._HASHED_BYTES", 0)
    (text := tmp_path / "text.txt").write_text("Tides follow the moon. " * 20)
    again(f"data={text}", recipe="fp8")
    os.utime(text, (0, 0))
    again(f"data={text}", recipe="fp8")
    assert "already holds this run" in caplog.text
    rewrite(text, text.read_bytes().upper())
    with pytest.raises(QuantizeError, match="other settings or inputs"):
        again(f"data={text}", recipe="fp8")


def test_sensitivities_are_kept_for_the_same_weights_only(again, source, tmp_path):
    with mock.patch("quantize.runs.quantizing.measure", wraps=sensitivity.measure) as measure:
        again(recipe="auto")
        again(recipe="auto", model=shutil.copytree(source, tmp_path / "copy"), out=tmp_path / "second")
        assert measure.call_count == 1
        rewrite(source / SHARD)
        again(recipe="auto", out=tmp_path / "third")
        assert measure.call_count == 2


def test_a_sweep_shares_nothing_with_an_earlier_one_of_other_weights(again, source, tmp_path):
    scored = ["eval=quick", "eval.seq_len=16", "eval.samples=5", "eval.fixtures=false", "eval.losses=false"]
    sweep = ["-m", f"model={source}", f"out={tmp_path / 'sweep'}", *SMALL, *NO_STATE, *scored]
    assert main([*sweep, "recipe=nvfp4"]) == 0
    other = shutil.copytree(source, tmp_path / "other")
    tiny.edit(other, lambda tensors: tensors["model.layers.0.input_layernorm.weight"].mul_(3))
    assert (other / SHARD).stat().st_size == (source / SHARD).stat().st_size
    rewrite(source / SHARD, (other / SHARD).read_bytes())
    assert main([*sweep, "recipe=fp8"]) == 0
    (swept,), alone = tmp_path.glob("sweep/*-fp8-*"), again(*scored, recipe="fp8")
    manifest = json.loads((swept / "checkpoint/manifest.json").read_text())
    assert manifest["source"]["files"][SHARD] == sha256(other / SHARD) and manifest["files"] == alone.manifest["files"]
    assert json.loads((swept / "metrics.json").read_text())["eval"]["scores"] == alone.metrics["eval"]["scores"]


@pytest.mark.parametrize("is_same", [True, False])
def test_a_rank_with_a_copy_of_its_own_hashes_it(source, tmp_path, is_same):
    theirs, copy = open_source(str(source)), shutil.copytree(source, tmp_path / "copy")
    if not is_same:
        rewrite(copy / SHARD)
    ranks = mock.Mock(rank=1, size=2, gather=lambda stamps: [scan.stamps(theirs), stamps])
    try:
        scan.adopt_hashes(open_source(str(copy)), scan.check_source(theirs), ranks)
    except QuantizeError as error:
        assert not is_same and "see different files" in str(error)
    else:
        assert is_same
