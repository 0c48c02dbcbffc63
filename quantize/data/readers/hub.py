"""Streams datasets from the Hugging Face Hub through `datasets`, at one commit."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from quantize.config.data import DataSettings, TaskSettings
from quantize.data.readers.parts import Entries, Entry, Part, size_of
from quantize.errors import QuantizeError, brief

_COMMIT = re.compile(r"[0-9a-f]{40}")
_SECONDS_TO_ANSWER = 5


class HubDataError(QuantizeError):
    """A set on the hub could not be read. Its arguments are the set's name and the cause."""

    @property
    def cause(self) -> str:
        return f"{self.args[0]}: {brief(self.args[1], 120)}"

    def __str__(self) -> str:
        return (
            f"Cannot read the dataset {self.args[0]} ({brief(self.args[1], 400)}). Check its name, revision, subset "
            "and split, the network, and `hf auth login` if it is gated. With no network, give a local file."
        )


def require_reachable(data: DataSettings) -> None:
    """Ask the hub once for each set, and raise at the first failure. `datasets` would go on trying for minutes."""
    import huggingface_hub as hf

    offline = "HF_HUB_OFFLINE" if hf.constants.HF_HUB_OFFLINE else None
    if os.environ.get("HF_DATASETS_OFFLINE", "").upper() in hf.constants.ENV_VARS_TRUE_VALUES:
        offline = offline or "HF_DATASETS_OFFLINE"
    for task in {(task.hub, task.revision): task for task in data.tasks.values() if task.hub}.values():
        if offline:
            raise HubDataError(task.hub, f"{offline} is set")
        with _reading(task):
            hf.dataset_info(str(task.hub), revision=task.revision, timeout=_SECONDS_TO_ANSWER, expand=["sha"])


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
        raise HubDataError(task.hub, " ".join(str(error).split()) or type(error).__name__) from error
