"""No command removes its inputs, or a file or link that it did not write."""

import shutil

import pytest

import quantize
from quantize import QuantizeError
from quantize.cli import main
from tests.conftest import NO_STATE, SMALL
from tests.runs.test_changing_source import in_second_layer


@pytest.fixture(scope="module")
def made(model, run):
    """A run with a budget, which saves recipe.yaml."""
    return run("auto", model("llama")).checkpoint.parent


@pytest.fixture
def out(made, tmp_path):
    return shutil.copytree(made, tmp_path / "out")


@pytest.fixture
def overwrite(model, out, monkeypatch):
    monkeypatch.setattr("quantize.runs.workspace.reporting.write_report", lambda *_: None)

    def run(recipe, *overrides):
        return quantize.run(
            recipe, model("llama"), out=out, overrides=[*SMALL, *NO_STATE, "overwrite=true", *overrides]
        )

    return run


@pytest.mark.parametrize("is_extended", [False, True])
def test_a_saved_recipe_outlives_the_run_that_reads_it(overwrite, out, is_extended):
    saved, child = out / "recipe.yaml", out.parent / "child.yaml"
    child.write_text("extends: out/recipe.yaml")
    recipe, text = child if is_extended else saved, saved.read_text()
    with pytest.raises(QuantizeError, match=r"reads recipe.yaml"):
        overwrite(recipe, "recipe.bits=6")
    assert quantize.verify(overwrite(recipe).checkpoint).ok and saved.read_text() == text


def test_a_saved_recipe_goes_with_its_run_otherwise(overwrite, out):
    overwrite("nvfp4_w4a16")
    assert not (out / "recipe.yaml").exists()


@pytest.mark.parametrize("key", ["data", "eval.data", "eval.prompts"])
@pytest.mark.parametrize("file", ["checkpoint/README.md", ".quantize-work/text.txt"])
def test_data_that_the_run_would_replace_is_refused(overwrite, out, key, file):
    if not (out / file).exists():
        (out / file).parent.mkdir()
        (out / file).write_text("Tides follow the moon.")
    with pytest.raises(QuantizeError, match=f"reads {file}"):
        overwrite("fp8", "eval=quick", f"{key}={out / file}")
    assert (out / file).exists()


@pytest.mark.parametrize("name", ["checkpoint", "checkpoint/config.json", "metrics.json", ".quantize-work"])
def test_a_link_is_never_replaced_or_emptied(overwrite, out, tmp_path, name):
    target = tmp_path / "elsewhere"
    if (out / name).exists():
        (out / name).rename(target)
    else:
        (target / "mine").mkdir(parents=True)
    (out / name).symlink_to(target)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(QuantizeError, match=f"holds {name}, which no run wrote"):
        overwrite("nvfp4_w4a16")
    assert (out / name).is_symlink() and sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("checkpoint/README.md", lambda path: path.write_text("My own card.")),
        ("checkpoint/notes", lambda path: path.mkdir()),
        ("checkpoint/more", lambda path: path.symlink_to(path.parents[2])),
    ],
)
def test_what_the_user_put_into_the_checkpoint_is_refused(overwrite, out, name, make):
    make(out / name)
    with pytest.raises(QuantizeError, match=f"holds {name}, which no run wrote"):
        overwrite("nvfp4_w4a16")


def test_a_file_that_appears_during_the_run_is_kept(overwrite, out):
    notes = out / "checkpoint/notes.txt"
    with in_second_layer(lambda: notes.write_text("mine")), pytest.raises(QuantizeError, match=r"notes.txt"):
        overwrite("nvfp4_w4a16")
    assert notes.read_text() == "mine" and quantize.verify(out).ok


@pytest.mark.parametrize("name", ["recipe.yaml", "reproduction.json"])
@pytest.mark.parametrize("is_link", [False, True])
def test_a_reproduction_replaces_only_an_earlier_one(made, tmp_path, name, is_link, capsys):
    (mine := tmp_path / ("mine" if is_link else name)).write_text("{}")
    if is_link:
        (tmp_path / name).symlink_to(mine)
    assert main(["reproduce", str(made), f"out={tmp_path}", "overwrite=true"]) == 2
    assert "would be lost" in capsys.readouterr().err and (tmp_path / name).read_text() == "{}"


@pytest.mark.parametrize(
    ("name", "keys"), [("comparison.csv", []), ("report.html", []), ("scores.json", ["eval.seq_len=16"])]
)
def test_a_comparison_replaces_no_link(made, tmp_path, name, keys):
    (tmp_path / name).symlink_to(tmp_path / "not yet there")
    assert main(["compare", str(made), f"out={tmp_path}", *keys]) == 2 and (tmp_path / name).is_symlink()


def test_a_sweep_does_not_write_hydras_record_over_its_recipe(model, tmp_path):
    (recipe := tmp_path / "multirun.yaml").write_text("extends: mxfp8")
    assert main(["-m", f"recipe={recipe}", f"model={model('llama')}", f"out={tmp_path}", *SMALL]) == 2
    assert recipe.read_text() == "extends: mxfp8"
