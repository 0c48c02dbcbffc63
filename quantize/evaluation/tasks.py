"""Task scores through lm-eval, for a checkpoint beside its source."""

import copy
import gc
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from importlib.metadata import version
from numbers import Real
from pathlib import Path
from typing import Any

import torch

from quantize.config.files import YAML_SUFFIXES
from quantize.config.text import user_path
from quantize.data import Encoder
from quantize.engine.model.resident import load_resident
from quantize.errors import QuantizeError, brief, some, suggest
from quantize.evaluation.paired import difference
from quantize.jsonfile import Json
from quantize.progress import log
from quantize.source.weights import Weights

_BATCH = 8
_INSTALL = 'pip install ".[lm-eval]" && pip install --no-deps lm_eval==0.4.13'


class Tasks:
    """Loads lm-eval's tasks, groups and tags, or YAML files, and fetches their data."""

    def __init__(self, names: Sequence[str], limit: int | None) -> None:
        try:
            from lm_eval.tasks import TaskManager
        except ImportError as error:
            raise QuantizeError(f"eval.tasks needs lm-eval ({error}). Install it, in a clone: {_INSTALL}") from None
        files = {name: user_path(name) for name in names if Path(name).suffix.lower() in YAML_SUFFIXES}
        if absent := [name for name, path in files.items() if not path.is_file()]:
            raise QuantizeError(f"eval.tasks: there is no file {some(absent)}.")
        self._names, self._limit = [str(files.get(name, name)) for name in names], limit
        self._manager = TaskManager(include_defaults=any(name not in files for name in names))
        for name in names:
            if name not in files and name not in (known := self._manager.all_tasks):
                raise QuantizeError(f"eval.tasks: lm-eval has no task {name!r}.{suggest(name, known)}")
        with self._errors("load"):
            loaded = self._manager.load(self._names)["tasks"]
        if unsafe := [name for name, task in loaded.items() if getattr(task, "UNSAFE_CODE", False)]:
            raise QuantizeError(
                f"eval.tasks: {some(unsafe)} would run code that the model writes. Run lm-eval yourself, in a sandbox."
            )

    def run(
        self, source: Weights, quantized: Weights, encoder: Encoder, device: torch.device, trust_remote_code: bool
    ) -> Json:
        """Run the tasks on both models. Both compute in float32, so quantization is all that differs."""
        from lm_eval import simple_evaluate
        from lm_eval.models.huggingface import HFLM

        def results(label: str, weights: Weights) -> Any:
            gc.collect()
            log.info("Running %s on %s", some(self._names), label)
            model = load_resident(weights, device, trust_remote_code)
            with self._errors("run"):
                tokenizer = copy.deepcopy(encoder.tokenizer)  # lm-eval sets a pad token
                wrapped = HFLM(model, tokenizer=tokenizer, batch_size=_BATCH)
                return simple_evaluate(
                    wrapped, tasks=self._names, task_manager=self._manager, limit=self._limit, bootstrap_iters=0
                )

        theirs, ours = results("the source", source), results("the checkpoint", quantized)
        return {"lm_eval": version("lm_eval"), "limit": self._limit, "rows": list(_rows(ours, theirs))}

    @contextmanager
    def _errors(self, verb: str) -> Iterator[None]:
        try:
            with redirect_stdout(sys.stderr):
                yield
        except Exception as error:  # A task is a program, and datasets passes on the errors of its HTTP client.
            reason = brief(" ".join(f"{type(error).__name__}: {error}".split()), 400)
            raise QuantizeError(
                f"lm-eval cannot {verb} {some(self._names)} ({reason}). Check the task and where its data lies."
            ) from error


def _rows(ours: Json, theirs: Json) -> Iterator[Json]:
    for task, figures in ours["results"].items():
        for key, value in figures.items():
            metric, comma, answer_filter = key.partition(",")
            if not comma or metric.endswith("_stderr") or not isinstance(value, Real):
                continue
            figure, original = float(value), float(theirs["results"][task][key])
            mine, others = (_by_item(results, task, metric, answer_filter) for results in (ours, theirs))
            gap = difference([figure], [original], [1])
            # Only a metric that is the mean of its items' can be paired, and items that all agree show no spread.
            if mine and mine != others and len(mine) == len(others) and math.isclose(sum(mine) / len(mine), figure):
                gap = difference(mine, others, [1] * len(mine))
            yield {
                "task": task,
                "metric": metric if answer_filter == "none" else f"{metric}, {answer_filter}",
                "items": ours["n-samples"].get(task, {}).get("effective"),
                "source": original if math.isfinite(original) else None,
                "checkpoint": figure if math.isfinite(figure) else None,
                "difference": gap,
            }


def _by_item(results: Json, task: str, metric: str, answer_filter: str) -> list[float]:
    items = [item for item in results["samples"].get(task, ()) if item["filter"] == answer_filter]
    values = [item.get(metric) for item in sorted(items, key=lambda item: item["doc_id"])]
    return [float(value) for value in values] if all(isinstance(value, Real) for value in values) else []
