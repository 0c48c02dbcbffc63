"""Where each task's rows come from."""

import hashlib
from pathlib import Path

from quantize.config.data import DataSettings
from quantize.config.text import read_text
from quantize.data import builtin
from quantize.data.request import Request
from quantize.data.rows import Pool, Row


def check(data: DataSettings) -> None:
    for task in data.tasks.values():
        if task.path:
            read_text(task.path)


def fingerprint(data: DataSettings) -> str:
    return hashlib.sha256(data.model_dump_json().encode()).hexdigest()


def pools(data: DataSettings, request: Request) -> dict[str, Pool]:
    return {
        name: builtin.pool(task.builtin, request)
        if task.builtin
        else Pool((Row(task.path, read_text(str(task.path))),), {"file": Path(str(task.path)).name})
        for name, task in data.tasks.items()
    }
