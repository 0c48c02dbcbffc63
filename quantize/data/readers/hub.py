"""Streams datasets from the Hugging Face Hub through `datasets`, at one commit."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from quantize.config.data import TaskSettings
from quantize.data.readers.parts import Entries, Entry, Part, size_of
from quantize.errors import QuantizeError

_COMMIT = re.compile(r"[0-9a-f]{40}")


def open_set(task: TaskSettings) -> tuple[list[Part], dict[str, Any]]:
    """Return one part for each shard, and the source as the manifest gives it, with a branch or tag resolved."""
    import datasets

    split = task.split or "train"
    with _reading(task):
        revision = _commit(task)
        files = {split: task.files} if task.files else None
        stream = datasets.load_dataset(
            task.hub, task.subset, data_files=files, split=split, revision=revision, streaming=True
        )
        if stream.features:
            stream = stream.decode(False)
    parts = [Part(str(index), partial(_shard, task, stream, index), None) for index in range(stream.num_shards)]
    source = {"hub": task.hub, "revision": revision, "subset": task.subset, "split": split, "files": task.files}
    return parts, {key: value for key, value in source.items() if value}


def _commit(task: TaskSettings) -> str:
    if _COMMIT.fullmatch(task.revision or ""):
        return str(task.revision)
    import huggingface_hub

    return str(huggingface_hub.dataset_info(str(task.hub), revision=task.revision).sha)


def _shard(task: TaskSettings, stream: Any, index: int) -> Entries:
    with _reading(task):
        for number, row in enumerate(stream.shard(stream.num_shards, index), 1):
            yield Entry(f"{task.hub}, shard {index}, row {number}", row, size_of(row))


@contextmanager
def _reading(task: TaskSettings) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # datasets passes on the errors of its HTTP client, fsspec and pyarrow as they are.
        raise QuantizeError(
            f"Cannot read the dataset {task.hub} ({' '.join(str(error).split())[:400]}). Check its name, revision, "
            "subset and split, the network, and `hf auth login` if it is gated. With no network, give a local file."
        ) from error
