"""Turns the arguments of a Python call into the command line's words. What is in memory is lent under a name."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn

from quantize.config.mappings import as_arguments, as_yaml
from quantize.data.readers.memory import Rows
from quantize.errors import QuantizeError, full_gpu_explained
from quantize.lending import lend, name_for
from quantize.progress import in_notebook
from quantize.report.log_lines import log_to_stderr
from quantize.runs.preparing.custom import Custom
from quantize.runs.preparing.live_model import is_live_model, lend_model

PathLike = str | os.PathLike[str]
Recipe = PathLike | Mapping[str, Any]
Model = PathLike | nn.Module
Data = PathLike | Iterable[Any]
Overrides = Iterable[str] | Mapping[str, Any]

# By argument: its key for a path, its key for rows, and what the rows are called.
_DATA_KEYS = {"data": ("data", "data.memory", "the data"), "eval_data": ("eval.data", "eval.data", "the scoring data")}


@dataclass(frozen=True)
class Call:
    arguments: list[str]
    custom: Custom | None

    def refuse_custom(self, function: str) -> None:
        if self.custom:
            raise QuantizeError(f"{function} takes a path, a hub id or a transformers model, and no custom module.")


@contextmanager
def calling(overrides: Overrides, model: Any, tokenizer: Any, tasks: Any = None, **named: Any) -> Iterator[Call]:
    """Yield the call, whose words hold until the block ends. `named` are the other arguments, by their names."""
    with ExitStack() as stack:
        stack.enter_context(full_gpu_explained())
        if in_notebook():
            stack.enter_context(log_to_stderr())
        settings: dict[str, Any] = {}
        for name, value in named.items():
            settings |= _settings(name, value, stack) if value is not None or name == "recipe" else {}
        words, custom = _words(overrides), _custom(model, tokenizer, tasks)
        if model is not None and not custom:
            is_live = isinstance(model, nn.Module)
            settings["model"] = stack.enter_context(lend_model(model, tokenizer)) if is_live else model
        yield Call([*as_arguments(settings), *words], custom)


def _settings(name: str, value: Any, stack: ExitStack) -> dict[str, Any]:
    """Return the keys that one argument sets."""
    is_path = isinstance(value, str | os.PathLike)
    if name in _DATA_KEYS:
        of_path, of_rows, title = _DATA_KEYS[name]
        return {of_path: value} if is_path else {of_rows: stack.enter_context(lend(name_for(title), Rows(value, name)))}
    if name == "recipe" and isinstance(value, Mapping):
        return {name: stack.enter_context(lend(name_for("the recipe"), as_yaml(value))), "recipe_name": "custom"}
    if not is_path:
        taken = {"recipe": "a name, a path or a mapping", "out": "a path"}.get(name, "a string")
        raise QuantizeError(f"{name} takes {taken}, not {type(value).__name__}.")
    return {name: value}


def _words(overrides: Any) -> list[str]:
    if isinstance(overrides, Mapping):
        return as_arguments(overrides)
    if isinstance(overrides, str):
        raise QuantizeError(f"overrides is a mapping or a list of strings: write [{overrides!r}].")
    words = list(overrides) if isinstance(overrides, Iterable) else [overrides]
    if odd := [word for word in words if not isinstance(word, str)]:
        raise QuantizeError(f"overrides takes a mapping or a list of key=value strings, not {type(odd[0]).__name__}.")
    return words


def _custom(model: Any, tokenizer: Any, tasks: Any) -> Custom | None:
    """Return the custom model, if it is one. Raise if the three arguments do not go together."""
    if not isinstance(model, nn.Module):
        if not (model is None or isinstance(model, str | os.PathLike)):
            raise QuantizeError(
                f"model takes a path, a hub id, a transformers or PEFT model, or a torch module, not "
                f"{type(model).__name__}.{' Give its .model.' if hasattr(model, 'model') else ''}"
            )
        if tasks is not None:
            raise QuantizeError("tasks goes with a torch module as the model. For a checkpoint, give data.")
        if tokenizer is not None:
            raise QuantizeError("tokenizer goes with a model in memory. A folder or a hub id has its own.")
        return None
    if tasks is None and is_live_model(model):
        return None
    if tokenizer is not None:
        cause = (
            "With tasks, the module" if tasks is not None else f"{type(model).__name__} is no transformers model, so it"
        )
        raise QuantizeError(f"{cause} is a custom model, which takes no tokenizer.")
    return Custom(model, {} if tasks is None else tasks)
