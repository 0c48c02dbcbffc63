"""Nothing of the user's is lost, and partial work never looks complete."""

import json
import shutil

import pytest
from filelock import FileLock

import quantize
from quantize import CheckError, QuantizeError
from tests import tiny
from tests.conftest import NO_STATE, SMALL


@pytest.fixture
def again(model, tmp_path):
    def run(*overrides, source=None):
        source = source or model("llama")
        return quantize.run("nvfp4_w4a16", source, out=tmp_path / "out", overrides=[*SMALL, *NO_STATE, *overrides])

    return run


def stamps(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*") if path.is_file()}


def test_a_finished_run_is_not_redone_but_can_gain_scores(again):
    first = again()
    before = stamps(first.checkpoint)
    assert again() == first and stamps(first.checkpoint) == before
    scored = again("eval=quick", "eval.seq_len=16", "eval.fixtures=false")
    assert first.metrics["eval"] is None and scored.metrics["eval"]["scores"]["kl"] > 0
    assert all(
        stamps(first.checkpoint)[path] == stamp for path, stamp in before.items() if path.suffix == ".safetensors"
    )


def test_other_settings_or_a_changed_source_are_refused(again, own_model):
    source = own_model("llama")
    again(source=source)
    with pytest.raises(QuantizeError, match="other settings or inputs"):
        again("recipe.calibrator=max", source=source)
    tiny.edit(source, lambda tensors: tensors["model.norm.weight"].add_(1))
    with pytest.raises(QuantizeError, match="other settings or inputs"):
        again(source=source)


def test_overwrite_removes_only_what_a_run_wrote(again, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/notes.txt").write_text("mine")
    with pytest.raises(QuantizeError, match=r"other files \(notes.txt\)"):
        again()
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["notes.txt"]
    assert len(list(again("overwrite=true", "shard_size=100KB").checkpoint.glob("*.safetensors"))) > 1
    checkpoint = again("overwrite=true").checkpoint
    assert len(list(checkpoint.glob("*.safetensors"))) == 1 and (tmp_path / "out/notes.txt").read_text() == "mine"
    (checkpoint / "my_card.md").write_text("mine")
    with pytest.raises(QuantizeError, match=r"checkpoint/my_card.md, which no run wrote"):
        again("overwrite=true")


def test_a_failed_overwrite_leaves_the_earlier_checkpoint(again):
    checkpoint = again().checkpoint
    before = stamps(checkpoint)
    with pytest.raises(CheckError, match=r"above eval.max_kl"):
        again("overwrite=true", "recipe.calibrator=max", "eval=quick", "eval.fixtures=false", "eval.max_kl=1e-9")
    assert stamps(checkpoint) == before


def test_a_checkpoint_that_fails_its_checks_never_appears(again, tmp_path, monkeypatch):
    monkeypatch.setattr("quantize.formats.staging.StagingWriter.input_amax", lambda *args: None)
    with pytest.raises(CheckError, match="needs input_scale"):
        again("recipe.rules.linear.scheme=nvfp4")
    assert not (tmp_path / "out/checkpoint").exists()
    monkeypatch.undo()
    assert quantize.verify(again("recipe.rules.linear.scheme=nvfp4").checkpoint).ok


def test_scores_that_fail_do_not_withhold_the_checkpoint(again, monkeypatch):
    monkeypatch.setattr("quantize.runs.scoring.scorer.measure", lambda *args: 1 / 0)
    done = again("eval=quick")
    assert done.checkpoint.is_dir() and "Scoring failed (ZeroDivisionError" in done.metrics["warnings"][-1]


def test_a_second_run_on_one_folder_is_refused(again, tmp_path):
    (tmp_path / "out").mkdir()
    with FileLock(tmp_path / "out/.lock"), pytest.raises(QuantizeError, match="Another run"):
        again()


def test_a_run_that_cannot_fit_on_the_disk_is_refused(again, monkeypatch):
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=1000))
    with pytest.raises(QuantizeError, match="Make room"):
        again()


def test_calibration_text_stays_out_of_the_checkpoint(again, tmp_path):
    (tmp_path / "private.txt").write_text("The vault opens to the word PERIWINKLE. " * 20)
    done = again("recipe.rules.linear.scheme=fp8", f"data={tmp_path / 'private.txt'}")
    assert not any(b"PERIWINKLE" in path.read_bytes() for path in done.checkpoint.iterdir())
    assert json.dumps(done.manifest["calibration"]["tasks"]["data"]["tokens"]["used"]) == "160"


def test_a_second_visit_notices_damage_and_changed_scoring_text(again, tmp_path):
    text, scores = tmp_path / "text.txt", []
    for words in ("one kind of text ", "quite another sort "):
        text.write_text(words * 5)
        done = again("eval=quick", f"eval.data={text}", "eval.fixtures=false")
        scores.append(done.metrics["eval"]["scores"]["kl"])
    assert scores[0] != scores[1]
    next(done.checkpoint.glob("*.safetensors")).write_bytes(b"cut off")
    with pytest.raises(CheckError, match="is missing or has changed"):
        again()
