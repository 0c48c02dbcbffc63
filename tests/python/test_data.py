"""Rows in memory give the samples that a file of the same rows gives."""

import copy
import itertools
import json

import datasets
import pandas
import pytest
import torch
from PIL import Image

import quantize
from quantize import QuantizeError
from quantize.config.data import DataSettings
from quantize.data.readers.memory import Rows
from quantize.data.rows import Request
from quantize.data.sampling import sources
from quantize.lending import lend
from tests.data.helpers import jsonl, pool
from tests.python.conftest import SCORED

TEXTS = [f"Account {number} owes {number * 37} crowns, as of last week." for number in range(40)]
CHATS = [[{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": text}] for n, text in enumerate(TEXTS)]
GPTQ = "int4_gptq"


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = iter(rows)

    def __iter__(self):
        return self.rows


def pool_of(given, samples=64, **keys):
    with lend("rows in memory", Rows(given, "data")) as name:
        return sources.pools(DataSettings(memory=name, **keys), Request("calibration", samples, 256, 0))["data"]


def contents(drawn):
    return [row.content() for row in drawn.rows]


@pytest.mark.parametrize(("column", "cells"), [("text", TEXTS), ("messages", CHATS)])
def test_every_form_gives_the_rows_of_the_file(tmp_path, column, cells):
    rows = [{column: cell, "label": 1} for cell in cells]
    before, expected = copy.deepcopy(rows), contents(pool(jsonl(tmp_path / "rows.jsonl", rows)))
    table = datasets.Dataset.from_list(rows)
    forms = [cells, tuple(cells), rows, iter(rows), Stream(rows), table, table[column], table.shuffle(seed=1)]
    forms += [table.with_format("torch"), table.with_format("pandas"), table.to_iterable_dataset(num_shards=3)]
    forms += [table.to_iterable_dataset().map(lambda row: row), table.to_iterable_dataset()[column]]
    for form in forms:
        assert contents(pool_of(form)) == expected, type(form)
    assert len(expected) == 40 and rows == before


def test_a_datasets_selection_and_transform_count():
    table = datasets.Dataset.from_dict({"text": TEXTS}).select([3, 1])
    assert sorted(contents(pool_of(table))) == [TEXTS[1], TEXTS[3]]
    loud = table.with_transform(lambda batch: {"text": [text.upper() for text in batch["text"]]})
    assert sorted(contents(pool_of(loud))) == [TEXTS[1].upper(), TEXTS[3].upper()]


def test_pictures_are_read_from_objects_and_from_paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (picture := Image.linear_gradient("L")).save("a.png")
    row = {"image": picture, "question": "What is it?", "answer": "Grey."}
    for form in ([row], datasets.Dataset.from_list([row])):
        assert pool_of(form).rows[0].images[0].content == (tmp_path / "a.png").read_bytes()
    assert pool_of([row | {"image": "a.png"}]).rows[0].images[0].content.resolve() == tmp_path / "a.png"


def test_a_long_set_is_sampled_from_end_to_end_and_an_endless_stream_ends(monkeypatch):
    monkeypatch.setattr(sources.scanning, "scan_size", lambda *_, **__: 50_000)
    numbers = [int(row.text) for row in pool_of(list(map(str, range(100_000)))).rows]
    assert len(numbers) < 1000 and max(numbers) - min(numbers) > 50_000
    (warning,) = pool_of(map(str, itertools.count())).warnings
    assert "only the beginning of the stream" in warning


def test_a_run_reads_a_generator_once_and_writes_what_it_writes_for_the_file(model, call, tmp_path):
    files = {"data": jsonl(tmp_path / "a.jsonl", TEXTS), "eval_data": jsonl(tmp_path / "b.jsonl", CHATS)}
    theirs = call(GPTQ, model("llama"), SCORED, **files)
    for _ in range(2):  # the second finds the run, for which it draws the samples and scores again
        rows = iter(TEXTS)
        ours = call(GPTQ, model("llama"), SCORED, data=rows, eval_data=iter(CHATS), out=tmp_path / "out")
        assert ours.manifest["files"] == theirs.manifest["files"] and ours.scores == theirs.scores
    assert ours.metrics["eval"]["scored"] == {"data": "assistant"}
    with pytest.raises(QuantizeError, match="A generator is empty once it has been read"):
        call(GPTQ, model("llama"), data=rows)
    with pytest.raises(QuantizeError, match="other settings or inputs"):
        call(GPTQ, model("llama"), data=[text.upper() for text in TEXTS], out=tmp_path / "out")


def test_a_bad_row_is_named_by_its_index_and_columns_can_be_chosen():
    with pytest.raises(QuantizeError, match=r"data\[1\]: this row is not text"):
        pool_of(["Fine.", 7])
    with pytest.raises(QuantizeError, match=r"data\[0\]: .*input_ids"):
        pool_of(datasets.Dataset.from_dict({"input_ids": [[1, 2]], "attention_mask": [[1, 1]]}))
    assert contents(pool_of([{"one": "First.", "two": "Second."}], column="two")) == ["Second."]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": 7}, "data takes a path, a list of strings, .* not int"),
        ({"data": {"text": TEXTS}}, "not dict"),
        ({"data": b"text"}, "not bytes"),
        ({"eval_data": pandas.DataFrame({"text": TEXTS})}, "eval_data takes .* not DataFrame. Use its to_dict"),
        ({"data": datasets.DatasetDict(train=datasets.Dataset.from_dict({"text": TEXTS}))}, "one split .* train"),
        ({"data": [__file__]}, "files' names"),
        ({"recipe": None}, "recipe takes a name, a path or a mapping, not NoneType"),
        ({"recipe": {"extends": "int4", "rulez": {}}}, "the recipe in memory: unknown key rulez"),
        ({"recipe": {"extends": "int4", "calibrator": "gtpq"}}, "the recipe in memory: .*gtpq"),
        ({"out": 7}, "out takes a path"),
        ({"overrides": 7}, "overrides takes a mapping or a list"),
        ({"overrides": [("eval", "none")]}, "not tuple"),
        ({"overrides": {"compute_dtype": torch.float32}}, r"overrides\['compute_dtype'\] takes text, .* not dtype"),
    ],
)
def test_any_other_type_is_told_what_is_taken(model, tmp_path, arguments, message):
    with pytest.raises(QuantizeError, match=message):
        quantize.run(**{"recipe": GPTQ, "model": model("llama"), "out": tmp_path} | arguments)


def test_mappings_mean_what_files_and_words_mean(model, call, tmp_path):
    recipe = {"extends": "int4", "calibrator": ("max",), "rules": {"spared": {"scheme": "none", "layers": [0]}}}
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe))
    text, out = "It's ${not}, a [key] \\", tmp_path / "a, 'b' ${c}"
    nested = {
        "recipe": {"description": text, "serve": [], "gptq": {"damping": 0.02}},
        "shard_size": "200KB",
        "tp": None,
    }
    ours = call(recipe, model("llama"), nested, out=out)
    words = [
        f"recipe.description={text}",
        "recipe.serve=[]",
        "recipe.gptq.damping=0.02",
        "shard_size=200KB",
        "eval=none",
    ]
    theirs = quantize.run(tmp_path / "recipe.yaml", model("llama"), out=tmp_path / "theirs", overrides=words)
    assert ours.manifest["recipe"] == theirs.manifest["recipe"] and ours.manifest["files"] == theirs.manifest["files"]
    assert ours.manifest["recipe"]["description"] == text and ours.checkpoint.parent == out
