"""However a GGUF checkpoint is named, its manifest is found and held against it."""

import shutil

import pytest

import quantize
from quantize import CheckError
from quantize.cli import main
from tests.formats import gguf_models
from tests.runs.test_integrity import flip


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return gguf_models.save(tmp_path_factory.mktemp("source"), "llama")


@pytest.fixture(scope="module")
def whole(source, run):
    return run("gguf_q8_0", source).checkpoint.parent


@pytest.fixture
def checkpoint(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "runs/out") / "checkpoint"


def beside(model):
    shutil.copy(model, model.with_name("other.gguf"))
    return model, model


def folder_with_another(model):
    return model.parents[1], beside(model)[1]


def renamed(model):
    beside(model)
    return (model.rename(model.with_name("mine-Q8_0.gguf")),) * 2


def linked(model):
    (link := model.parents[3] / "link.gguf").symlink_to(model)
    return link, model


def from_above(model):
    return model.parents[2], model


def run_with_a_config(model):
    (model.parents[1] / "config.json").write_text("{}")
    return model.parents[1], model


@pytest.mark.parametrize("arrange", [beside, folder_with_another, renamed, linked, from_above, run_with_a_config])
def test_a_flipped_bit_fails_every_command(arrange, checkpoint, source, tmp_path, capsys):
    path, file = arrange(checkpoint / "model.gguf")
    assert quantize.verify(path).ok
    flip(file, -40)
    assert quantize.verify(path).errors == (
        f"{file.name} has changed since it was written: its SHA-256 is not the manifest's",
    )
    with pytest.raises(CheckError, match=file.name):
        quantize.load(path)
    for command in (["eval", path], ["generate", path, "Hello"], ["compare", path, f"out={tmp_path / 'scored'}"]):
        assert main([*map(str, command), f"model={source}"]) == 1 and file.name in capsys.readouterr().err


def test_each_part_of_a_split_model_is_checked(source, run):
    first, *_, last = sorted(run("gguf_q8_0", source, "shard_size=400KB").checkpoint.glob("*.gguf"))
    shutil.copy(first, first.with_name("other.gguf"))
    assert quantize.verify(first).ok
    flip(last, -40)
    assert last.name in quantize.verify(first).errors[0]
    last.unlink()
    with pytest.raises(CheckError, match=last.name):
        quantize.load(first)


def test_a_header_that_no_longer_reads_is_a_failed_check(checkpoint, capsys):
    flip(checkpoint / "model.gguf", 0)
    assert main(["verify", str(checkpoint)]) == 1 and "has changed since" in capsys.readouterr().err


def test_a_file_that_the_manifest_does_not_describe_is_said_to_be_unchecked(checkpoint, caplog):
    beside(checkpoint / "model.gguf")
    flip(checkpoint / "model.gguf", -40)
    assert quantize.verify(checkpoint / "other.gguf").ok and "does not list other.gguf" in caplog.text


def test_a_template_that_was_added_fails_verification(checkpoint):
    (checkpoint / "chat_template.json").write_text('{"chat_template": "mine"}')
    assert quantize.verify(checkpoint).errors == (
        "chat_template.json is not in the manifest, yet loaders would read it",
    )
