"""Infers a short recipe that gives an assignment: by role where that is enough, then by name, then by layer."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from quantize.config.recipe import Rule
from quantize.formats.description import NONE, Description, Storage
from quantize.inspection.assignment import Assignment
from quantize.jsonfile import Json
from quantize.module_names import condense, ranges
from quantize.planning.select import Selector
from quantize.source.matrices import Matrix
from quantize.source.weights import Weights

MOST_RULES = 25
_UP_TO_LAYER = re.compile(r".+?\.\d+\.")

Grid = Mapping[str, Mapping[int | None, Storage | None]]  # one role's matrices, by name within a layer and by layer


@dataclass(frozen=True)
class _Draft:
    """A rule in the making."""

    part: str
    storage: Storage | None
    roles: tuple[str, ...] = ()
    names: tuple[str, ...] = ()
    layers: frozenset[int] = frozenset()


def infer_recipe(
    description: Description, wanted: Assignment, source: Weights, calibrator: tuple[str, ...] | None = None
) -> Json:
    """Return the content of a recipe file that stores the source's matrices as `wanted` says.

    The recipe's own calibrator is `calibrator`, or else that of most rules.
    """
    drafts = _by_role(wanted, source)
    if drafts is None or len(drafts) > MOST_RULES or _outcome(drafts, source) != wanted:
        drafts = _by_name(wanted, source)
    told = Counter(draft.storage.calibrator for draft in drafts if draft.storage and draft.storage.calibrator)
    untold = ("sinq",) if description.export == "sinq" else ("max",)
    default = calibrator or next(iter(dict(told.most_common())), untold)
    rules: dict[str, Json] = {}
    for draft in drafts:
        titles = (f"{_title(draft)}_{number}" if number > 1 else _title(draft) for number in itertools.count(1))
        rules[next(title for title in titles if title not in rules)] = _rule(draft, default)
    keys = {"export": description.export, "calibrator": list(default), "kv_cache": description.kv_cache or NONE}
    return keys | description.recipe | {"rules": rules}


def _by_role(wanted: Assignment, source: Weights) -> list[_Draft] | None:
    """Return rules by role with exceptions, or None if the experts of one layer differ, which only names can say."""
    grids: dict[tuple[str, str | None], dict[str, dict[int | None, Storage | None]]] = defaultdict(dict)
    for matrix in source.matrices.values():
        if matrix.part:
            row, storage = grids[matrix.part, matrix.role].setdefault(_local_name(matrix), {}), wanted.get(matrix.name)
            if row.setdefault(matrix.layer, storage) != storage:
                return None
    whole, exceptions = [], []
    for (part, role), grid in grids.items():
        # What has no role is selected by name alone, so no rule can take all of it.
        bases = dict.fromkeys([None, *(storage for row in grid.values() for storage in row.values() if role)])
        options = {base: list(_exceptions(_Draft(part, base, (role,) if role else ()), grid)) for base in bases}
        base = min(options, key=lambda base: (len(options[base]) + bool(base), _words(options[base])))
        whole += [_Draft(part, base, (role,))] if base and role else []
        exceptions += options[base]
    return sorted([*_merged(whole), *_merged(exceptions)], key=lambda draft: draft.part != "text")


def _local_name(matrix: Matrix) -> str:
    if matrix.expert:
        return matrix.name.rpartition(".")[2]
    return _UP_TO_LAYER.sub("", matrix.name, count=1)


def _exceptions(base: _Draft, grid: Grid) -> Iterator[_Draft]:
    """Yield rules for what `base` gets wrong. Names that are stored alike in the same layers share one."""
    alike = defaultdict(list)
    for name, row in grid.items():
        for storage in (storage for storage in dict.fromkeys(row.values()) if storage != base.storage):
            layers = frozenset(layer for layer, other in row.items() if other == storage and layer is not None)
            alike[storage, frozenset() if len(set(row.values())) == 1 else layers].append(name)
    leaves = Counter(name.rpartition(".")[2] for name in grid)
    for (storage, layers), names in alike.items():
        ends = (name.rpartition(".")[2] for name in names)
        short = [end if base.roles and leaves[end] == 1 else name for name, end in zip(names, ends, strict=True)]
        is_all = base.roles and len(names) == len(grid)
        yield replace(base, storage=storage, names=() if is_all else tuple(short), layers=layers)


def _words(drafts: Iterable[_Draft]) -> int:
    return sum(len(draft.names) + len(draft.layers) for draft in drafts)


def _merged(drafts: Iterable[_Draft]) -> list[_Draft]:
    """Merge the rules that differ only in their roles."""
    roles: dict[tuple[_Draft, bool], tuple[str, ...]] = defaultdict(tuple)
    for draft in drafts:
        roles[replace(draft, roles=()), bool(draft.roles)] += draft.roles
    return [replace(draft, roles=merged) for (draft, _), merged in roles.items()]


def _by_name(wanted: Assignment, source: Weights) -> list[_Draft]:
    """Return one rule for each way of storing, in each part."""
    blocks = source.expert_blocks.items()
    whole = {block for block, members in blocks if len({wanted.get(matrix.name) for matrix in members}) == 1}
    names: dict[tuple[str, Storage], dict[str, None]] = defaultdict(dict)
    for name, storage in wanted.items():
        matrix = source.matrices[name]
        if matrix.part:
            is_whole = matrix.expert and matrix.expert.block in whole
            names[matrix.part, storage][matrix.expert.block if matrix.expert and is_whole else name] = None
    return [_Draft(part, storage, names=tuple(condense(taken))) for (part, storage), taken in names.items()]


def _outcome(drafts: Iterable[_Draft], source: Weights) -> Assignment:
    select = Selector(source).select
    taken = {m.name: draft.storage for draft in drafts for m in select(_title(draft), Rule(**_rule(draft)))}
    return {name: storage for name, storage in taken.items() if storage}


def _title(draft: _Draft) -> str:
    scheme = re.sub(r"\W+", "_", draft.storage.format.partition("+")[0]) if draft.storage else "kept"
    subject = f"{draft.roles[0]}_{scheme}" if len(draft.roles) == 1 else scheme
    return subject if draft.part == "text" else f"{draft.part}_{subject}"


def _rule(draft: _Draft, default: tuple[str, ...] | None = None) -> Json:
    storage = draft.storage or Storage(NONE)
    rule = {
        "part": draft.part if draft.part != "text" else None,
        "roles": list(draft.roles),
        "names": list(draft.names),
        "layers": [int(run) if run.isdigit() else run for run in ranges(draft.layers).split(",") if run],
        "scheme": storage.scheme,
        "bits": storage.bits,
        "group_size": storage.group_size,
        "scale_encoding": storage.scale_encoding,
        "calibrator": list(storage.calibrator or ()) if storage.calibrator != default else None,
    }
    return {key: value for key, value in rule.items() if value} | ({} if storage.symmetric else {"symmetric": False})
