"""Other tools' calibrators, run on a CPU.

Each of `METHODS` takes a dense float32 transformers model, calibration tokens `[samples, length]` and the source's
folder. It quantizes every linear layer but the head to weight-only NVFP4, and leaves the decoded weights in the model,
which is otherwise as it was. The first call to a tool imports it: warm it up before timing it.

Each tool's `write` saves an NVFP4 checkpoint, as its own export does.
"""

import contextlib
import sys
from collections.abc import Callable
from importlib import import_module
from pathlib import Path

import torch

Method = Callable[[torch.nn.Module, torch.Tensor, Path], None]
BATCH_SIZE = 8


def _method(tool: str, recipe: str) -> Method:
    """Return a method that imports its tool only when called, so that no tool adds to another's time or memory."""

    def run(model: torch.nn.Module, ids: torch.Tensor, folder: Path) -> None:
        with contextlib.redirect_stdout(sys.stderr):
            import_module(f"{__name__}.{tool}").quantize(recipe, model, ids.long(), folder)

    return run


METHODS: dict[str, Method] = {
    f"{tool}-{recipe}": _method(tool, recipe)
    for tool, recipes in {
        "modelopt": ("local_hessian", "gptq"),
        "llmcompressor": ("gptq", "awq"),
    }.items()
    for recipe in recipes
}
