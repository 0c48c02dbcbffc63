"""A manifest's matrices, gathered by layer. A report's size then depends on the depth, and hardly on the experts."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from quantize.records.manifest import Manifest, Module
from quantize.records.metrics import Losses

_EXPERT = re.compile(r"\.experts\.(\d+)\.")
_LAYER = re.compile(r"\.(\d+)\.")
_PARTS = ("text", "mtp", "vision")
_MOST_ROWS = 20  # above this, a role's matrices share a row

Place = tuple[int, int]  # an index into _PARTS, and the layer; -1 outside the layers


@dataclass(frozen=True)
class Grid:
    rows: list[str]
    layers: list[str]
    values: np.ndarray  # [rows, layers]; NaN where there is no matrix


@dataclass(frozen=True)
class Routing:
    tasks: list[str]
    layers: list[str]
    tokens: np.ndarray  # [tasks, layers, experts]; NaN where no expert is quantized


def errors(manifest: Manifest) -> dict[str, Grid]:
    """Return, by scheme, the mean relative error of each kind of matrix. All have the same layers."""
    modules = manifest.modules
    rows = {name: _kind(name, module) for name, module in modules.items()}
    if len(set(rows.values())) > _MOST_ROWS:
        rows = {name: _role(module) for name, module in modules.items()}
    schemes: dict[str, dict[tuple[str, Place], list[float]]] = defaultdict(lambda: defaultdict(list))
    for name, module in modules.items():
        schemes[module.scheme][rows[name], _place(module)].append(module.error)
    places = {place for cells in schemes.values() for _, place in cells}
    return {
        scheme: _grid({cell: sum(values) / len(values) for cell, values in cells.items()}, places)
        for scheme, cells in sorted(schemes.items())
    }


def losses(traced: Losses) -> dict[str, Grid]:
    """Return each group's share of the KL, for weights and for activations. Both have the same layers."""
    cells = {(group.kind, (0, -1 if group.layer is None else group.layer)): group for group in traced.groups}
    sides = {
        "weights": {cell: group.weights for cell, group in cells.items() if group.weights},
        "activations": {cell: group.activations for cell, group in cells.items() if group.activations},
    }
    return {side: _grid(shares, {place for _, place in cells}) for side, shares in sides.items() if shares}


def ranges(manifest: Manifest) -> Grid | None:
    """Return the largest calibrated input of each kind of matrix, and the KV cache's. Equal rows are joined."""
    cells: dict[tuple[str, Place], float] = defaultdict(float)
    for name, module in manifest.modules.items():
        if module.input_amax:
            cell = _kind(name, module), _place(module)
            cells[cell] = max(cells[cell], module.input_amax)
    for block, amaxes in manifest.kv_amax.items():
        layer = _LAYER.search(block)
        cells |= {(f"KV cache: {kind}", (0, int(layer[1]) if layer else -1)): amax for kind, amax in amaxes.items()}
    if not any(cells.values()):
        return None
    grid = _grid(cells, {place for _, place in cells})
    alike = defaultdict(list)
    for row, values in zip(grid.rows, grid.values, strict=True):
        role, _, leaf = row.partition(": ")
        alike[role, values.tobytes()].append(leaf)
    rows = [f"{role}: {', '.join(leaves)}" for (role, _), leaves in alike.items()]
    return Grid(rows, grid.layers, np.stack([np.frombuffer(values) for _, values in alike]))


def routing(manifest: Manifest) -> Routing | None:
    """Return each expert's tokens, or None unless calibration text went through quantized experts."""
    experts = {
        (_place(module), int(match[1])): module.tokens
        for name, module in manifest.modules.items()
        if module.tokens is not None and module.role == "routed_expert" and (match := _EXPERT.search(name))
    }
    if not manifest.calibration or not any(experts.values()):
        return None
    tasks = list(manifest.calibration.tasks)
    places = {place: row for row, place in enumerate(sorted({place for place, _ in experts}))}
    tokens = np.full((len(tasks), len(places), 1 + max(index for _, index in experts)), np.nan)
    for (place, index), counts in experts.items():
        tokens[:, places[place], index] = [counts.get(task, 0) for task in tasks]
    return Routing(tasks, _labels(list(places)), tokens)


def _role(module: Module) -> str:
    return (module.role or "other").replace("_", " ")


def _kind(name: str, module: Module) -> str:
    return f"{_role(module)}: {name.rpartition('.')[2]}"


def _place(module: Module) -> Place:
    return _PARTS.index(module.part or "text"), -1 if module.layer is None else module.layer


def _labels(places: Sequence[Place]) -> list[str]:
    return [f"{_PARTS[part] if part else ''} {layer if layer >= 0 else 'other'}".strip() for part, layer in places]


def _grid(cells: Mapping[tuple[str, Place], float], columns: set[Place]) -> Grid:
    rows, places = sorted({row for row, _ in cells}), sorted(columns)
    values = np.array([[cells.get((row, place), np.nan) for place in places] for row in rows], dtype=np.float64)
    return Grid(rows, _labels(places), values)
