import re
from pathlib import Path

import pytest
import yaml
from pydantic import ValidationError

from quantize.config.data import CalibSettings, DataSettings
from quantize.config.text import read_text
from quantize.errors import QuantizeError
from tests.data.helpers import write

PRESETS = {path.stem: path for path in (Path(__file__).parents[2] / "conf" / "data").glob("*.yaml")}
del PRESETS["auto"]  # it has no tasks of its own


def preset(name):
    return yaml.safe_load(read_text(PRESETS[name]))


@pytest.mark.parametrize("name", sorted(PRESETS))
def test_presets_survive_a_round_trip_and_pin_a_commit(name):
    data = DataSettings.model_validate(preset(name))
    assert DataSettings.model_validate(data.model_dump(mode="json")) == data
    assert all(
        task.builtin or task.written_by or re.fullmatch("[0-9a-f]{40}", task.revision) for task in data.tasks.values()
    )


def test_the_default_is_the_builtin_preset():
    assert DataSettings() == DataSettings.model_validate(preset("builtin"))


def test_top_level_keys_describe_one_task():
    data = DataSettings(path=Path("rows.csv"), column=3, image_column=False)
    assert data == DataSettings(tasks={"data": {"path": "rows.csv", "column": "3", "image_column": False}})
    assert DataSettings.model_validate(data.model_dump(mode="json")) == data


def test_a_source_on_top_of_the_builtin_preset_replaces_it():
    assert DataSettings(**preset("builtin"), hub="a/b") == DataSettings(hub="a/b")


def test_top_level_keys_override_every_task_and_null_removes_one():
    assert DataSettings(**preset("gsm8k"), split="test").tasks["gsm8k"].split == "test"
    assert list(DataSettings(tasks={"a": {"path": "a.txt"}, "b": None}).tasks) == ["a"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"path": "a", "colum": "b"}, "Did you mean column"),
        ({"path": "a", "hub": "b"}, "exactly one"),
        ({"path": "a", "split": "b"}, "split applies to a task with hub"),
        ({"column": "b"}, "not to one with builtin"),
        ({"path": "a", "weight": 0}, "greater than 0"),
        ({"path": "a", "encoding": "hex"}, "not an encoding"),
        ({"path": "a", "column": "b", "prompt_column": "c"}, "either column"),
        ({"tasks": {}}, "at least 1"),
        ({"tasks": {"a": "a.txt"}}, "valid dictionary"),
    ],
)
def test_bad_settings_are_refused(keys, message):
    with pytest.raises(ValidationError, match=message):
        DataSettings(**keys)


@pytest.mark.parametrize("keys", [{"samples": 0}, {"seq_len": 1}, {"batch_size": -1}])
def test_bad_sizes_are_refused(keys):
    with pytest.raises(ValidationError):
        CalibSettings(**keys)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_small_files_read_the_same_however_saved(tmp_path, encoding, mark, end):
    path = write(tmp_path / "a.yaml", f"{mark}name: é一😀{end}bits: 4{end}".encode(encoding))
    assert read_text(path) == "name: é一😀\nbits: 4\n"


def test_a_small_file_that_is_not_unicode_is_refused_with_its_line(tmp_path):
    with pytest.raises(QuantizeError, match="line 2: this is not UTF-8"):
        read_text(write(tmp_path / "a.yaml", "a: 1\nb: é\n".encode("cp1252")))
    with pytest.raises(QuantizeError, match="Cannot read"):
        read_text(tmp_path / "absent.yaml")
