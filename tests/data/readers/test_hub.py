"""The hub path, with `datasets` streaming a local folder laid out like a dataset's repository."""

import pytest

from quantize.config.data import DataSettings
from quantize.errors import QuantizeError
from tests.config.test_data import preset
from tests.data.helpers import draw, jsonl, texts
from tests.data.local_hub import COMMIT, lay_out, serve


@pytest.fixture
def repository(tmp_path, monkeypatch):
    return serve(tmp_path, monkeypatch)


@pytest.mark.parametrize("name", ["wikitext2", "c4", "cnn_dailymail", "ultrachat", "gsm8k", "code", "production"])
def test_each_preset_streams_files_of_its_form_at_its_commit(tmp_path, repository, encoder, name):
    tasks = DataSettings(**preset(name)).tasks
    for task in tasks.values():
        lay_out(tmp_path, task)
    samples = draw(encoder, 12, 32, **preset(name))
    assert samples.record["tokens"] == 12 * 32
    assert repository == [task.revision for task in tasks.values()]
    assert [task["source"]["revision"] for task in samples.record["tasks"].values()] == repository


def test_every_shard_is_read_as_local_files_would_be_and_a_branch_is_resolved(tmp_path, repository, encoder):
    for shard in range(3):
        jsonl(tmp_path / f"set/train-{shard}.jsonl", [{"text": f"shard {shard} row {at}"} for at in range(9)])
    streamed = draw(encoder, 9, 32, hub="someone/set", revision="main")
    assert texts(streamed, encoder) == texts(draw(encoder, 9, 32, path=tmp_path / "set"), encoder)
    assert streamed.record["tasks"]["data"]["source"]["revision"] == repository[0] == COMMIT


def test_a_hub_row_may_not_name_a_local_image(tmp_path, repository, encoder):
    jsonl(tmp_path / "set/train.jsonl", [{"text": "a", "image": "a.png"}])
    with pytest.raises(QuantizeError, match="row 1: an image is a path"):
        draw(encoder, 1, 32, hub="someone/set")


def test_a_set_that_cannot_be_reached_is_an_error_with_the_way_out(repository, encoder):
    with pytest.raises(QuantizeError, match=r"someone/absent.*give a local file"):
        draw(encoder, 1, 32, hub="someone/absent")


def test_a_local_folder_is_not_taken_for_a_hub_set(tmp_path, encoder):
    with pytest.raises(QuantizeError, match=r"use data\.path="):
        draw(encoder, 1, 32, hub=str(tmp_path))
