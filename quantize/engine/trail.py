"""The latest layer's output of each forward pass, on disk, so that a later pass can go straight there.

The model's own code still runs between the layers that are skipped. A mark tells whether that brought the pass to
where the first one was.
"""

import math
from collections.abc import Mapping, MutableMapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from quantize.engine.lockstep import Call, Lockstep
from quantize.errors import is_full_disk
from quantize.jsonfile import Json


class OffTrailError(Exception):
    """The model keeps something between layers that the trail does not hold, or the trail's files are damaged."""


class Trail:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.marks: Json = {}  # by job: how many layers it has passed, and the sizes of what it brings to the next

    def advance(self, passes: Lockstep, job: int, output: Any, depth: int) -> None:
        """Answer a job's call to its `depth`-th layer, and keep the answer."""
        self.folder.mkdir(parents=True, exist_ok=True)
        # Gemma 4's layers share keys and values through a mapping among their arguments.
        shared = {place: dict(mapping) for place, mapping in _mappings(passes.waiting[job]).items()}
        with (self.folder / _name(job, depth)).open("wb") as file:
            try:
                torch.save(tree_map(_storable, (output, shared)), file)
            except RuntimeError as error:  # torch hides the cause, such as a full disk
                raise error.__context__ or error from None
        passes.answer(job, output)
        self.marks[str(job)] = {"depth": depth, "sizes": _sizes(passes.waiting.get(job))}

    def follow(self, passes: Lockstep, job: int, mark: Json, device: torch.device) -> None:
        """Take a job that waits at its first layer to where it was marked."""
        path = self.folder / _name(job, mark["depth"])
        try:
            output, _ = torch.load(path, map_location=device)
            for _ in range(mark["depth"] - 1):
                passes.answer(job, output)
            output, shared = torch.load(path, map_location=device)  # the model may have changed the first in place
            for place, mapping in _mappings(passes.waiting[job]).items():
                mapping.update(shared[place])
            passes.answer(job, output)
        except Exception as error:  # from torch's reader, or from the model's code
            if isinstance(error, MemoryError | torch.OutOfMemoryError) or is_full_disk(error):
                raise
            raise OffTrailError(f"{type(error).__name__} on following {path.name}") from error
        sizes = _sizes(passes.waiting.get(job))
        if len(sizes) != len(mark["sizes"]) or not all(map(_is_close, sizes, mark["sizes"])):
            raise OffTrailError("the next layer's inputs are not what they were")
        self.marks[str(job)] = mark


def files(marks: Mapping[str, Json]) -> set[str]:
    return {_name(int(job), mark["depth"]) for job, mark in marks.items()}


def _name(job: int, depth: int) -> str:
    return f"{job}-{depth}.pt"


def _mappings(call: Call) -> dict[int, MutableMapping[Any, Any]]:
    return {place: value for place, value in enumerate(call.values) if isinstance(value, MutableMapping)}


def _storable(leaf: Any) -> Any:
    return leaf if isinstance(leaf, Tensor | int | float | str) else None


def _sizes(call: Call | None) -> list[float]:
    """Norms, not a hash: another machine may round the model's own arithmetic differently."""
    leaves = tree_leaves(call.values) if call else ()
    return [
        torch.linalg.vector_norm(leaf if leaf.is_complex() else leaf.float()).item()
        for leaf in leaves
        if isinstance(leaf, Tensor)
    ]


def _is_close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-3) or (math.isnan(a) and math.isnan(b))
