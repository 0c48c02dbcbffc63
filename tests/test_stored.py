"""What each release wrote still opens, whole. The files under stored/ are never regenerated."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import quantize
from quantize.cli import main
from quantize.config.base import validate
from quantize.config.files import load_recipe
from quantize.config.recipe import UNCORRECTED, GptqOptions
from quantize.config.settings import Settings
from quantize.engine.model.hooks import FakeQuantHooks
from quantize.formats.registry import EXPORTS
from quantize.records.files import read_metrics, read_records
from quantize.records.section import FORMAT_VERSION
from quantize.report import charts
from quantize.report.card import is_unedited
from tests import tiny

STORED = Path(__file__).parent / "stored"
RUNS = sorted(path.parent for path in STORED.glob("v*/*/run.json"))
SCORING = ("eval.samples=3", "eval.seq_len=16", "eval.fixtures=false", "eval.losses=false")
every_run = pytest.mark.parametrize("run", RUNS, ids=lambda run: f"{run.parent.name}/{run.name}")


@pytest.fixture(autouse=True)
def _undrawn(monkeypatch):
    for chart in ("error_map", "loss_map", "range_lines", "run_scores", "front"):
        monkeypatch.setattr(charts, chart, lambda *args: "data:,")


def source_of(run):
    """Return the stored source, whose folder has the name of the manifest's model."""
    return STORED / "v1" / Path(read_records(run).manifest.source.model).name


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def is_within(old, new):
    """Return whether `new` holds every key and value of `old`."""
    if isinstance(old, dict):
        return all(key in new and is_within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


@pytest.mark.parametrize("release", sorted(STORED.iterdir()), ids=lambda release: release.name)
def test_each_export_has_a_stored_run(release):
    assert {run.name for run in RUNS if run.parent == release} == set(EXPORTS)


def test_the_current_format_is_stored():
    assert (STORED / f"v{FORMAT_VERSION}").is_dir()


@every_run
def test_reading_the_records_loses_nothing(run):
    private = run / "private_manifest.json"
    manifest = json.loads((private if private.exists() else run / "checkpoint/manifest.json").read_text())
    manifest.pop("public_manifest_sha256", None)
    metrics = json.loads((run / "metrics.json").read_text())
    for stored, read in ((manifest, read_records(run).manifest.as_json()), (metrics, read_metrics(run).as_json())):
        assert is_within(stored | {"format_version": FORMAT_VERSION}, read)
        assert (stored == read) == (stored["format_version"] == FORMAT_VERSION)


@every_run
def test_a_manifest_gives_valid_settings(run):
    manifest = read_records(run).manifest.as_json()
    settings = validate(Settings, manifest["settings"] | {"recipe": manifest["recipe"]}, "manifest")
    if run == STORED / "v1/modelopt":  # made before the corrections for engines, and so without them
        then = UNCORRECTED | {"gptq": GptqOptions(damping=0.1, shifts_rows=False)}
        assert settings.recipe == load_recipe(str(run.parent / "recipe.yaml")).model_copy(update=then)


@every_run
def test_a_stored_run_verifies_and_loads(run, monkeypatch):
    if run == STORED / "v1/modelopt":  # its logits were taken before queries were rounded beside an FP8 cache
        monkeypatch.setattr(FakeQuantHooks, "queries", lambda self, block, queries: queries)
    expected = json.loads((run.parent / "logits.json").read_text())[run.name]
    assert quantize.verify(run).ok and main(["inspect", str(run)]) == 0
    logits = quantize.load(run)(torch.tensor([[40, 50, 60]])).logits[0, -1, :8]
    torch.testing.assert_close(logits, torch.tensor(expected), atol=2e-3, rtol=0)


@every_run
def test_a_stored_run_takes_new_scores_and_keeps_its_own(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")
    assert main(["eval", str(copy), f"model={source_of(run)}", *SCORING]) == 0
    latest, *earlier = read_metrics(copy).scorings
    assert latest.scores.kl > 0 and earlier == read_metrics(run).scorings
    card = copy / "checkpoint/README.md"
    assert f"{latest.scores.kl:.4f}" in (copy / "report.html").read_text()
    assert (f"{latest.scores.kl:.4f}" in card.read_text()) == is_unedited(card)
    assert (copy / "checkpoint/manifest.json").read_bytes() == (run / "checkpoint/manifest.json").read_bytes()
    assert quantize.verify(copy).ok


def test_runs_of_all_releases_are_compared(tmp_path, capsys):
    assert main(["compare", *map(str, RUNS), f"out={tmp_path}", "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["runs"]) == len(RUNS)


@every_run
def test_a_stored_run_is_reproduced_or_the_cause_is_given(run, tmp_path, monkeypatch):
    """The last bits of calibration depend on the processor, and calibrators improve, so equal bytes are not asked."""
    monkeypatch.chdir(run.parent)  # one was calibrated on a file there
    extras = ["export.state=false", "export.summary=false"] if run.name == "modelopt" else []
    status = main(["reproduce", str(run), f"model={source_of(run)}", f"out={tmp_path}", *extras])
    report = json.loads((tmp_path / "reproduction.json").read_text())
    assert report["shards"]["compared"] == 1 and not report["assignment"]["differences"]
    assert status == (1 if report["shards"]["differences"] else 0)
    if status:
        assert any(cause.startswith("release:") for cause in report["causes"]) == run.parent.name.startswith("v1")


def test_bytes_that_differ_from_an_earlier_releases_are_put_down_to_it(tmp_path, capsys):
    run = STORED / "v1-0.2.0/mlx"
    assert main(["reproduce", str(run), f"model={source_of(run)}", f"out={tmp_path}", "recipe.calibrator=max"]) == 1
    printed = capsys.readouterr().out
    assert "calibrator was ['mse'] and is ['max']" in printed and "release: an earlier one" in printed


def test_the_same_command_leaves_an_earlier_releases_run_alone_and_says_why(tmp_path, capsys):
    run = shutil.copytree(STORED / "v1-0.2.0/sinq", tmp_path / "run")
    before, command = contents(run), ["recipe=sinq_4bit", f"model={source_of(run)}", f"out={run}", "eval=none"]
    assert main(command) == 2 and "a run of an earlier release" in capsys.readouterr().err
    assert contents(run) == before
    assert main([*command, "overwrite=true"]) == 0 and read_records(run).manifest.upgraded_from is None


def test_the_same_command_reuses_a_stored_run_of_the_current_format(tmp_path, capsys):
    run = shutil.copytree(STORED / "v2/sinq", tmp_path / "run")
    then = ["recipe=sinq_4bit", "recipe.calibrator=sinq"]  # its calibrator when the run was stored
    assert main([*then, f"model={source_of(run)}", f"out={run}", "eval=none"]) == 0
    assert "already holds this run" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("file", "command"),
    [("checkpoint/manifest.json", "verify {}"), ("metrics.json", "compare {}"), ("run.json", "recipe=int4 out={} {}")],
)
def test_a_later_format_is_refused(file, command, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = shutil.copytree(STORED / "v1-0.2.0/sinq", tmp_path / "run")
    tiny.edit_json(run / file, lambda content: content.update(format_version=FORMAT_VERSION + 1))
    assert main(command.format("run", f"model={STORED / 'v1/source'}").split(maxsplit=2)) == 2
    assert f"has format_version {FORMAT_VERSION + 1}" in capsys.readouterr().err
