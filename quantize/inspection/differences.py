"""How two descriptions differ, in whatever both of them tell."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from quantize.formats.description import NONE, Description, Shape, Storage, agree, key_of, split_expert
from quantize.inspection import dump
from quantize.inspection.overview import places_of
from quantize.jsonfile import Json
from quantize.module_names import condense

Pair = tuple[str, str, str]  # a name, and what each side has there
_KV = re.compile(r"\.[kv]_(bmm_quantizer|scale)$")


def differences(first: Description, second: Description) -> Json:
    """Compare two descriptions. A section is None unless both of them tell it."""
    return {
        "assignment": assignments(_storages(first, second)),
        "kv_cache": kv_caches(first.kv_cache, second.kv_cache),
        "shapes": shapes(first.shapes, second.shapes),
        "tensors": tensors(first, second),
        "ranges": calibrated_ranges(first.ranges, second.ranges),
    }


def tally(pairs: Iterable[Pair]) -> Json:
    """Count the equal pairs, and gather the others by how they differ."""
    compared, groups = 0, defaultdict(list)
    for name, first, second in pairs:
        compared += 1
        if first != second:
            groups[first, second].append(name)
    return {
        "compared": compared,
        "equal": compared - sum(map(len, groups.values())),
        "differences": [
            {"first": first, "second": second, "count": len(names), "names": condense(names)}
            for (first, second), names in groups.items()
        ],
    }


def assignments(storages: Iterable[tuple[str, Storage | None, Storage | None]]) -> Json:
    def label(storage: Storage | None) -> str:
        return storage.label if storage else NONE

    return tally((name, label(a), label(a if agree(a, b) else b)) for name, a, b in storages if a or b)


def kv_caches(first: str | None, second: str | None) -> Json | None:
    return tally([("the KV cache", first, second)]) if first and second else None


def shapes(first: Mapping[str, Shape], second: Mapping[str, Shape]) -> Json | None:
    common = [name for name in first if name in second]
    return tally((name, str(list(first[name])), str(list(second[name]))) for name in common) if common else None


def tensors(first: Description, second: Description) -> Json | None:
    def header(side: Description, name: str) -> str:
        return f"{side.tensors[name][1]} {list(side.tensors[name][0])}" if name in side.tensors else "absent"

    if not first.tensors or not second.tensors:
        return None
    return tally((name, header(first, name), header(second, name)) for name in {**first.tensors, **second.tensors})


def calibrated_ranges(first: Mapping[str, float], second: Mapping[str, float]) -> Json | None:
    """Give the second side's ranges as multiples of the first's, for weights, inputs and the KV cache."""
    kinds: dict[str, dict[str, float]] = defaultdict(dict)
    for name in (name for name in first if name in second):
        kind = "weights" if "weight_quantizer" in name else "kv_cache" if _KV.search(name) else "inputs"
        kinds[kind][name] = _ratio(first[name], second[name])
    return {kind: _spread(ratios) for kind, ratios in kinds.items()} or None


def _ratio(first: float, second: float) -> float:
    if first == second:
        return 1.0
    return second / first if 0 < first < math.inf and 0 < second < math.inf else math.inf


def _spread(ratios: Mapping[str, float]) -> Json:
    """Sum up the ratios. A figure is None where one side is zero or not finite."""
    worst = max(ratios, key=lambda name: abs(math.log(ratios[name])))
    figures = {"median_ratio": statistics.median(ratios.values()), "worst_ratio": ratios[worst]}
    counts = {"compared": len(ratios), "equal": sum(ratio == 1 for ratio in ratios.values()), "worst": worst}
    return counts | {key: value if math.isfinite(value) else None for key, value in figures.items()}


def _storages(first: Description, second: Description) -> Iterator[tuple[str, Storage | None, Storage | None]]:
    """Yield how both sides store each module. Where only one side lists experts singly, so does this."""
    named = {key_of(name): name for side in (second, first) for name in side.modules}
    for side, other in ((first, second), (second, first)):
        if other.default and side.plain:
            linear = places_of(side)
            named |= {key_of(name): name for name in side.plain if is_linear(linear[name].role)}
    coarse = set()
    for key in named:
        block, index, leaf = split_expert(key)
        coarse |= {block, f"{block}.{leaf}"} if index else {block} if leaf else set()
    tells_packing = dump.KIND not in (first.kind, second.kind)
    for name in (name for key, name in named.items() if key not in coarse):
        pair = (side.storage_of(name) for side in (first, second))
        a, b = (replace(storage, scale_encoding=None) if storage and not tells_packing else storage for storage in pair)
        yield name, a, b
    if first.default and second.default:
        yield "linear layers", first.default, second.default
        for glob in sorted({*first.excluded} ^ {*second.excluded}):
            yield glob, first.storage_of(glob), second.storage_of(glob)


def is_linear(role: str | None) -> bool:
    """Tell whether a config that names no module means this one. ModelOpt leaves routers alone, and may not say so."""
    return role not in (None, "embedding", "conv", "router")
