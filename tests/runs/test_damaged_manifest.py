"""A manifest of any damaged shape is refused in one message, by every command that reads it."""

import copy
import json
import shutil
from pathlib import Path

import pytest

import quantize
from quantize.cli import main
from quantize.errors import QuantizeError
from quantize.records.files import read_manifest, read_metrics
from quantize.records.public import public_manifest
from quantize.report.comparison import entry
from quantize.report.summary import print_run
from quantize.source.files import locate
from tests import tiny

STORED = Path(__file__).parents[1] / "stored/v1"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Path(shutil.copytree(STORED / "modelopt", tmp_path / "run"))


@pytest.mark.parametrize("command", ["verify", "eval", "reproduce", "compare", "compare eval.samples=2", "generate Hi"])
def test_every_command_refuses_an_empty_source(stored, capsys, command):
    tiny.edit_json(stored / "checkpoint/manifest.json", lambda manifest: manifest.update(source={}))
    verb, *rest = command.split()
    assert main([verb, str(stored), *rest]) == 2
    assert "is damaged: source.model is missing" in " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize("key", ["format_version", "recipe_name"])
def test_a_manifest_that_lost_a_key_is_not_taken_for_another_tools(stored, key):
    tiny.edit_json(stored / "checkpoint/manifest.json", lambda manifest: manifest.pop(key))
    with pytest.raises(QuantizeError, match=f"{key} is missing"):
        quantize.load(stored)


def test_another_tools_manifest_is_passed_over(stored):
    (stored / "checkpoint/manifest.json").write_text('{"format_version": 3, "files": ["a"], "source": "b"}')
    assert quantize.verify(stored).ok


def places(content, path=()):
    """Every key, but only the first of those that are alike."""
    items = list(content.items())[: 1 if path[-1:] in [("modules",), ("tensors",), ("tasks",), ("rules",)] else None]
    for key, value in items:
        yield (*path, key)
        yield from places(value, (*path, key)) if isinstance(value, dict) else ()


def test_whatever_is_accepted_can_be_summarized_compared_and_published(stored, monkeypatch):
    monkeypatch.setattr("quantize.report.summary.say", lambda *lines: None)
    monkeypatch.setattr("quantize.report.summary.table", lambda header, rows: list(rows))
    path, files = stored / "checkpoint/manifest.json", locate(str(stored / "checkpoint"))
    sound, metrics = json.loads(path.read_text()), read_metrics(stored)
    refused = 0
    for *parents, key in places(sound):
        for value in (None, 7, "text", [7], {}, ...):
            section = manifest = copy.deepcopy(sound)
            for parent in parents:
                section = section[parent]
            section.pop(key) if value is ... else section.update({key: value})
            path.write_text(json.dumps(manifest))
            try:
                accepted = read_manifest(files)
            except QuantizeError:
                refused += 1
            else:
                print_run(path.parent, accepted, metrics)
                entry(stored, public_manifest(accepted), metrics)
    assert refused > 200


def test_a_damaged_private_manifest_costs_only_the_way_to_the_source(model, run, capsys, caplog):
    folder = run("int4", model("llama")).checkpoint.parent
    tiny.edit_json(folder / "private_manifest.json", lambda manifest: manifest.update(source={}))
    assert quantize.verify(folder).ok and "private_manifest.json is damaged" in caplog.text
    assert main(["eval", str(folder)]) == 2 and "add model=" in capsys.readouterr().err


@pytest.mark.parametrize("value", [None, 7, "text", [7]])
def test_damaged_metrics_are_refused_by_their_key(value, tmp_path):
    sound = json.loads((STORED.with_name("v1-0.2.0") / "modelopt/metrics.json").read_text())
    sound["eval"]["scores"]["tasks"] = value
    (tmp_path / "metrics.json").write_text(json.dumps(sound))
    with pytest.raises(QuantizeError, match=r"metrics.json is damaged: eval.scores.tasks has a value"):
        read_metrics(tmp_path)
