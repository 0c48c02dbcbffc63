"""A checkpoint that is not what its manifest lists is never scored, compared or loaded."""

import shutil

import pytest

import quantize
from quantize import CheckError
from quantize.cli import main
from tests import tiny
from tests.conftest import NO_STATE, SMALL

SHARD = "model-00001-of-00001.safetensors"


def flip(path, at=-1):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.write_bytes(content)


CHANGES = {
    "codes": (SHARD, flip),
    "config": ("config.json", lambda path: tiny.edit_json(path, lambda config: config.update(rms_norm_eps=0.1))),
    "export's config": ("hf_quant_config.json", lambda path: tiny.edit_json(path, lambda it: it.update(producer={}))),
    "added shard": ("model.safetensors", lambda path: shutil.copy(path.with_name(SHARD), path)),
}


@pytest.fixture(scope="module")
def made(model, run):
    return run("nvfp4_w4a16", model("llama")).checkpoint.parent


@pytest.fixture
def out(made, tmp_path):
    return shutil.copytree(made, tmp_path / "out")


@pytest.fixture
def commands(model, out, tmp_path):
    return [
        ["eval", str(out), "eval.seq_len=16", "eval.fixtures=false"],
        ["compare", str(out), f"out={tmp_path / 'comparison'}"],
        ["recipe=nvfp4_w4a16", "recipe.calibrator=mse", f"model={model('llama')}", f"out={out}", *SMALL, *NO_STATE],
    ]


def records(out):
    return {path: path.read_bytes() for path in out.rglob("*") if path.suffix in (".json", ".md", ".html")}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_file_is_named_and_nothing_is_saved(change, out, commands, capsys):
    file, alter = CHANGES[change]
    alter(out / "checkpoint" / file)
    before = records(out)
    for command in commands:
        assert main(command) == 1 and f"error: {file} in" in capsys.readouterr().err
    with pytest.raises(CheckError, match=file):
        quantize.load(out)
    assert records(out) == before


@pytest.mark.parametrize("alter", [lambda path: flip(path, 9), lambda path: path.write_bytes(path.read_bytes()[:-9])])
def test_a_shard_that_no_longer_opens_is_a_failed_check_too(alter, out, commands, capsys):
    alter(out / "checkpoint" / SHARD)
    for command in commands:
        assert main(command) == 1 and f"error: {SHARD} in" in capsys.readouterr().err


def test_load_leaves_the_tokenizer_to_its_user_and_believes_files_without_a_manifest(out):
    ids = tiny.token_ids()
    expected = quantize.load(out)(ids).logits
    (out / "checkpoint/chat_template.jinja").write_text("mine")
    (out / "checkpoint/tokenizer.json").unlink()
    assert quantize.load(out)(ids).logits.equal(expected)
    CHANGES["config"][1](out / "checkpoint/config.json")
    (out / "checkpoint/manifest.json").unlink()
    assert quantize.load(out).config.rms_norm_eps == 0.1


def test_a_run_whose_shards_were_deleted_is_compared_with_a_warning(out, commands, capsys):
    (out / "checkpoint" / SHARD).unlink()
    assert main(commands[1]) == 0 and f"lacks {SHARD}" in capsys.readouterr().err
