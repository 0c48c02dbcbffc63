"""Which runs may be set side by side, what tells them apart, and which of them no other beats."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from quantize.jsonfile import Json, digest
from quantize.records.manifest import Manifest
from quantize.records.metrics import Metrics
from quantize.report import facts

_SCORES = ("kl", "kl_stderr", "top1_agreement", "perplexity", "source_perplexity")
_MOST_KEYS = 4  # in a label


@dataclass(frozen=True)
class Entry:
    """All that a comparison needs of a run."""

    folder: str
    model: str
    source_id: str  # of the source's bytes, wherever they lay
    text: str | None  # that it was scored on
    text_id: str | None
    recipe: str
    settings: dict[str, str]
    export: str
    size_bytes: int
    bits_per_weight: float
    seconds: float
    peak_memory_bytes: int
    kl: float | None
    kl_stderr: float | None
    top1_agreement: float | None
    perplexity: float | None
    source_perplexity: float | None


@dataclass(frozen=True)
class Group:
    """Runs of one source, scored on the same tokens. The smallest comes first."""

    model: str
    detail: str
    entries: list[Entry]
    labels: list[str]
    front: list[int]  # positions in `entries`


def entry(folder: Path, manifest: Manifest, metrics: Metrics) -> Entry:
    scoring = metrics.eval
    figures: Json = {key: scoring and getattr(scoring.scores, key) for key in _SCORES}
    return Entry(
        folder=str(folder),
        model=facts.model_name(manifest),
        source_id=source_id(manifest),
        text=facts.scoring_text(scoring) if scoring else None,
        text_id=digest([scoring.data.sha256, scoring.scores.tokens])[:12] if scoring else None,
        recipe=manifest.recipe_name,
        settings=_settings(manifest),
        export=manifest.export,
        size_bytes=metrics.output_bytes,
        bits_per_weight=metrics.bits_per_weight,
        seconds=round(sum(metrics.seconds.values()), 2),
        peak_memory_bytes=metrics.peak_memory_bytes,
        **figures,
    )


def source_id(manifest: Manifest) -> str:
    return digest(sorted(manifest.source.files.items()) or manifest.source.model)[:12]


def grouped(entries: Iterable[Entry]) -> list[Group]:
    alike: dict[tuple[str, str | None], dict[str, Entry]] = defaultdict(dict)
    for run in entries:
        alike[run.source_id, run.text_id][run.folder] = run
    members = [sorted(by_folder.values(), key=_rank) for by_folder in alike.values()]
    titles = Counter((runs[0].model, runs[0].text) for runs in members)
    groups = []
    for runs in sorted(members, key=lambda runs: (runs[0].model, runs[0].text is None)):
        first = runs[0]
        detail = f"Scored on {first.text}" if first.text else "Not scored"
        if titles[first.model, first.text] > 1:
            detail += f" (source {first.source_id}{f', text {first.text_id}' if first.text_id else ''})"
        groups.append(Group(first.model, detail, runs, _labels(runs), _front(runs)))
    return groups


def _rank(run: Entry) -> tuple[int, float, str]:
    return run.size_bytes, float("inf") if run.kl is None else run.kl, run.folder


def _front(runs: Sequence[Entry]) -> list[int]:
    points = {at: (run.size_bytes, run.kl) for at, run in enumerate(runs) if run.kl is not None}
    return [
        at
        for at, point in points.items()
        if not any(other != point and other[0] <= point[0] and other[1] <= point[1] for other in points.values())
    ]


def _labels(runs: Sequence[Entry]) -> list[str]:
    """Label each run with its recipe and the settings in which it differs, and if need be with its folder's name."""
    labels = []
    for run in runs:
        namesakes = [other for other in runs if other.recipe == run.recipe]
        keys = [
            key
            for key, value in run.settings.items()
            if any(other.settings.get(key, value) != value for other in (runs if key == "calibrator" else namesakes))
        ]
        labels.append(" ".join([run.recipe, *(f"{key}={run.settings[key]}" for key in keys[:_MOST_KEYS])]))
    counts = Counter(labels)
    return [
        label if counts[label] == 1 else f"{label} ({PurePath(run.folder).name})"
        for label, run in zip(labels, runs, strict=True)
    ]


def _settings(manifest: Manifest) -> dict[str, str]:
    """Return the settings that decide a checkpoint's bytes, by the names that labels give them."""
    settings = manifest.settings
    chosen = manifest.recipe.model_dump(exclude={"description", "demo_model"}) | {"export": manifest.export}
    chosen["rules"] = chosen.pop("rules")  # last, since a label has only the first few keys that differ
    if manifest.calibration and not manifest.is_custom:
        sources = dict.fromkeys(
            PurePath(task.path).name
            if task.path
            else task.hub or getattr(task, "memory", None) or ("self" if task.written_by else "builtin")
            for task in settings.data.tasks.values()
        )
        chosen |= {"data": list(sources), "calib": settings.calib, "seed": settings.seed}
    options = {key: value for key, value in settings.export.items() if key != "name"}
    rest = {"export": options, "shard_size": settings.shard_size, "device": settings.device}
    return dict([*_flat(chosen), *_flat(rest)])


def _flat(value: Any, key: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for name, inner in value.items():
            yield from _flat(inner, f"{key}.{name}" if key else name)
    elif isinstance(value, list):
        yield key, "+".join(map(str, value))
    else:
        yield key, json.dumps(value) if isinstance(value, bool | None) else str(value)
