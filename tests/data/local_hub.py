"""A stand-in for the hub's datasets: `datasets` streams local folders that are laid out like their repositories."""

import gzip
import json
from types import SimpleNamespace

import datasets
import huggingface_hub
import pandas as pd

from tests.data.helpers import write

COMMIT = "1" * 40


def serve(tmp_path, monkeypatch):
    """Serves `tmp_path/NAME` for the set `OWNER/NAME`, and gives the revisions that were asked for."""
    load, revisions = datasets.load_dataset, []

    def load_locally(name, *args, revision, **options):
        revisions.append(revision)
        folder = tmp_path / name.split("/")[1]
        if not folder.is_dir():
            raise FileNotFoundError(name)
        return load(str(folder), *args, cache_dir=str(tmp_path / "cache"), **options)

    monkeypatch.delenv("HF_DATASETS_OFFLINE")
    monkeypatch.setattr(datasets, "load_dataset", load_locally)
    monkeypatch.setattr(huggingface_hub, "dataset_info", lambda name, **_: SimpleNamespace(sha=COMMIT))
    return revisions


def lay_out(root, task):
    """Files with the names and columns that `task` expects."""
    folder = root / task.hub.split("/")[1]
    words = [f"{task.files} row {at} " * 9 for at in range(20)]
    if task.files:
        name = task.files.replace("?", "0")
        write(folder / name, gzip.compress("".join(json.dumps({"text": w, "url": "u"}) + "\n" for w in words).encode()))
        return
    cells = [[{"role": "user", "content": w}] for w in words] if task.column == "messages" else words
    columns = {name: cells for name in (task.column, task.prompt_column, task.response_column) if name}
    write(folder / "data/part.parquet", pd.DataFrame(columns).to_parquet())
    config = {"config_name": task.subset or "default", "data_files": [{"split": task.split, "path": "data/*"}]}
    write(folder / "README.md", f"---\nconfigs: {json.dumps([config])}\n---\n")
