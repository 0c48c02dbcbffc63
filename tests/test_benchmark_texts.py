"""benchmarks/texts.py, with local files in the hub's form standing in for the hub."""

import json

import datasets
import pandas as pd
import pytest

from benchmarks import texts

PROBLEMS = [{"question": f"René has {count} figs.", "answer": f"Count them.\n#### {count}"} for count in range(1005)]
ARTICLES = {
    split: [{"text": text} for text in ("", f" = {split} = \n", "", " A café . \n")] for split in ("validation", "test")
}
SETS = {("Salesforce/wikitext", "wikitext-2-raw-v1"): ARTICLES, ("openai/gsm8k", "main"): {"train": PROBLEMS}}


@pytest.fixture
def revisions(tmp_path, monkeypatch):
    """Serve `SETS` from local Parquet files, and return the list of the revisions that were asked for."""
    asked, load = [], datasets.load_dataset

    def load_locally(name, subset, *, split, revision):
        asked.append(revision)
        folder = tmp_path / "hub" / subset
        folder.mkdir(parents=True, exist_ok=True)
        for part, rows in SETS[name, subset].items():
            pd.DataFrame(rows).to_parquet(folder / f"{part}-00000-of-00001.parquet")
        return load(str(folder), split=split, cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(datasets, "load_dataset", load_locally)
    return asked


def test_missing_texts_are_downloaded_once_at_a_pinned_commit(tmp_path, revisions):
    for _ in range(2):
        content = {name: texts.text_file(tmp_path / "data", name).read_text("utf-8") for name in texts.SOURCES}
    assert content[texts.WIKITEXT_VALID] == " \n = validation = \n \n A café . \n"
    assert content[texts.WIKITEXT_TEST] == " \n = test = \n \n A café . \n"
    assert [json.loads(line) for line in content[texts.GSM8K].splitlines()] == PROBLEMS[:1000]
    assert [len(revision) for revision in revisions] == [40, 40, 40]


def test_a_failed_download_names_the_option_and_leaves_no_file(tmp_path, monkeypatch):
    def unreachable(*args, **options):
        raise ConnectionError("no network")

    monkeypatch.setattr(datasets, "load_dataset", unreachable)
    with pytest.raises(SystemExit, match=r"no network.*--data"):
        texts.text_file(tmp_path, texts.GSM8K)
    assert list(tmp_path.iterdir()) == []
