import json
from collections import Counter

import pytest
import torch

from quantize.data import overlap, scoring
from quantize.errors import QuantizeError
from tests.data.helpers import draw, jsonl, texts, write


def documents(count, name="row"):
    return [" ".join(f"{name}{at}w{word}" for word in range(3 + at * 7 % 40)) for at in range(count)]


def test_the_order_of_rows_does_not_matter(tmp_path, encoder):
    rows = documents(200)
    forward = draw(encoder, 4, 64, path=jsonl(tmp_path / "a.jsonl", rows))
    backward = draw(encoder, 4, 64, path=jsonl(tmp_path / "a.jsonl", rows[::-1]))
    assert forward.record == backward.record
    assert texts(forward, encoder) == texts(backward, encoder)
    assert draw(encoder, 4, 64, seed=1, path=tmp_path / "a.jsonl").record["sha256"] != forward.record["sha256"]


def test_an_over_long_row_is_cut_and_counted(tmp_path, bare_encoder):
    samples = draw(bare_encoder, 2, 16, path=jsonl(tmp_path / "a.jsonl", ["".join(map(str, range(10, 60)))]))
    assert samples.record["tasks"]["data"]["tokens"] == {"used": 32, "cut": 68, "dropped": 0}
    assert texts(samples, bare_encoder) == ["1011121314151617", "1819202122232425"]
    assert samples.warnings == ()


def test_too_few_rows_are_used_once_and_reported(tmp_path, bare_encoder):
    samples = draw(bare_encoder, 8, 16, path=jsonl(tmp_path / "a.jsonl", ["abcde", "ABCDEFGHIJKLMNOPQRSTUVWXYZ"] * 3))
    letters = Counter("".join(texts(samples, bare_encoder)).replace("\n", ""))
    tokens = samples.record["tasks"]["data"]["tokens"]
    assert set(letters.values()) == {1}
    assert len(letters) + tokens["dropped"] == 31
    assert tokens["used"] == sum(batch.tokens for batch in samples.batches)
    assert "repeat another (at least 4)" in samples.warnings[0]
    assert "fewer than the 128 asked for (8 x 16)" in samples.warnings[1]


def test_data_of_one_token_is_an_error(tmp_path, bare_encoder):
    with pytest.raises(QuantizeError, match="less than two tokens"):
        draw(bare_encoder, 2, 16, path=write(tmp_path / "a.txt", "a"))


def test_rows_that_begin_alike_do_not_give_identical_samples(tmp_path, bare_encoder):
    samples = draw(bare_encoder, 3, 8, path=jsonl(tmp_path / "a.jsonl", [f"preamble{at * 8}" for at in "abc"]))
    assert len(set(texts(samples, bare_encoder))) == 3
    assert samples.record["tasks"]["data"]["tokens"]["dropped"] == 16
    assert "identical samples" in samples.warnings[0]


def test_samples_do_not_depend_on_batch_size_or_padding_side(tmp_path, encoder, monkeypatch):
    path = jsonl(tmp_path / "a.jsonl", documents(6))
    single = draw(encoder, 100, 60, batch_size=1, path=path)
    monkeypatch.setattr(encoder.tokenizer, "padding_side", "left")
    paired = draw(encoder, 100, 60, batch_size=2, path=path)
    assert texts(single, encoder) == texts(paired, encoder)
    assert single.record == paired.record
    assert {len(batch.inputs["input_ids"]) for batch in paired.batches} == {1, 2}
    assert all(batch.inputs["input_ids"].dtype == torch.int64 for batch in paired.batches)


def test_a_batch_holds_2048_tokens_by_default(tmp_path, encoder):
    samples = draw(encoder, 9, 256, path=jsonl(tmp_path / "a.jsonl", documents(100)))
    assert [batch.tokens for batch in samples.batches] == [2048, 256]


def test_a_very_long_row_fills_many_samples(tmp_path, bare_encoder):
    samples = draw(bare_encoder, 20, 64, path=jsonl(tmp_path / "a.jsonl", [" ".join(map(str, range(40_000)))]))
    assert samples.record["tokens"] == 20 * 64


def test_tasks_get_samples_by_weight_and_at_least_one(tmp_path, encoder):
    weights = {"a": 75, "b": 25, "c": 0.01}
    tasks = {k: {"path": jsonl(tmp_path / f"{k}.jsonl", documents(50, k)), "weight": w} for k, w in weights.items()}
    samples = draw(encoder, 13, 32, tasks=tasks)
    assert {name: task["samples"] for name, task in samples.record["tasks"].items()} == {"a": 9, "b": 3, "c": 1}
    assert all(text.startswith("<s>b") for text in texts(samples, encoder, "b"))
    assert "No calibration sample came from c" in draw(encoder, 2, 32, tasks=tasks).warnings[0]


def test_a_task_that_runs_out_leaves_its_share_to_the_others(tmp_path, encoder):
    tasks = {
        "few": {"path": write(tmp_path / "a.txt", "x" * 31)},
        "many": {"path": jsonl(tmp_path / "b.jsonl", documents(50))},
    }
    samples = draw(encoder, 8, 32, tasks=tasks)
    assert samples.record["tasks"]["many"]["samples"] == 7
    assert "Task few ran out" in samples.warnings[0]


def test_a_short_last_sample_gives_way_to_a_full_one(tmp_path, bare_encoder):
    tasks = {
        "few": {"path": write(tmp_path / "a.txt", "x" * 40)},
        "many": {"path": jsonl(tmp_path / "b.jsonl", documents(50))},
    }
    record = draw(bare_encoder, 8, 32, tasks=tasks).record
    assert record["tokens"] == 8 * 32
    assert record["tasks"]["few"]["tokens"] == {"used": 32, "cut": 8, "dropped": 0}


def test_the_record_holds_no_text_and_no_folder(tmp_path, encoder):
    record = json.dumps(draw(encoder, 2, 32, path=jsonl(tmp_path / "rows.jsonl", documents(9, "secret"))).record)
    assert '"file": "rows.jsonl"' in record
    assert "secret" not in record
    assert tmp_path.name not in record


def test_overlap_is_the_share_of_scoring_text_that_was_calibrated_on(tmp_path, encoder):
    seen, unseen = documents(12, "seen")[4:], documents(12, "else")[4:]
    calibrated = draw(encoder, 100, 512, path=jsonl(tmp_path / "a.jsonl", seen))

    def share(rows):
        return overlap(calibrated, scoring(str(jsonl(tmp_path / "b.jsonl", rows)), encoder, samples=100, seq_len=400))

    assert share(seen) > 0.9
    assert share(unseen) == 0
    assert share(seen + unseen) == pytest.approx(0.5, abs=0.06)


def test_scoring_takes_a_data_config_and_names_it_as_the_way_out(tmp_path, encoder):
    rows = write(tmp_path / "a.csv", "foo,bar\nleft,right\n")
    with pytest.raises(QuantizeError, match=r"`column: NAME` in a data \.yaml"):
        scoring(str(rows), encoder, samples=1, seq_len=6)
    config = write(tmp_path / "a.yaml", json.dumps({"path": str(rows), "column": "bar"}))
    assert texts(scoring(str(config), encoder, samples=1, seq_len=6), encoder) == ["<s>right"]
    for content, message in {"path: [": "not valid YAML", "pth: a": "Did you mean path", "": "not a data"}.items():
        with pytest.raises(QuantizeError, match=message):
            scoring(str(write(config, content)), encoder, samples=1, seq_len=6)
