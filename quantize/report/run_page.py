"""Writes a run's report.html."""

import heapq
from collections import defaultdict
from pathlib import Path

import numpy as np

from quantize.jsonfile import Json
from quantize.records.manifest import Calibration, Manifest
from quantize.records.metrics import Metrics, OverallScores
from quantize.report import grids, verdict
from quantize.report.pages import write_page
from quantize.report.terminal import figure

_WORST_MATRICES = 5
_MOST_SCORED_TASKS = 20


def write_report(folder: Path, manifest: Manifest, metrics: Metrics, validation: Json) -> None:
    from quantize.report import charts  # matplotlib takes a while to import

    scoring, routing, ranges = metrics.eval, grids.routing(manifest), grids.ranges(manifest)
    shares = grids.losses(scoring.losses) if scoring and scoring.losses else None
    score_chart = None
    if scoring and scoring.scores.kl is not None and (tasks := _worst_tasks(scoring.scores)):
        score_chart = charts.run_scores(metrics.source_bytes, metrics.output_bytes, scoring.scores.kl, tasks)
    write_page(
        folder,
        "run",
        manifest=manifest,
        metrics=metrics,
        validation=validation,
        scores=scoring and scoring.scores,
        heading=_heading(metrics, validation),
        notes=[*metrics.warnings, *(scoring.warnings if scoring else ())],
        loss_map=shares and charts.loss_map(shares),
        error_map=charts.error_map(grids.errors(manifest)),
        rules=_rules(manifest),
        worst=_worst_matrices(manifest),
        routing_maps=routing and charts.routing_maps(routing),
        tasks_drawn=charts.MOST_TASKS,
        calibration=manifest.calibration and _calibration(manifest.calibration, routing),
        range_lines=ranges and charts.range_lines(ranges),
        score_chart=score_chart,
    )


def _heading(metrics: Metrics, validation: Json) -> tuple[str, str]:
    """Return the CSS class of the page's colour, and its heading."""
    if not validation["ok"]:
        return "bad", "The checkpoint failed its checks."
    passed = f"Checks passed, at {metrics.output_bytes / metrics.source_bytes:.0%} of the source's size."
    if not (scoring := metrics.latest):
        return "open", f"{passed} It has not been scored."
    if metrics.failure:
        return "bad", metrics.failure
    return grade.colour if (grade := verdict.grade(scoring)) else "open", f"{verdict.headline(scoring)} {passed}"


def _worst_tasks(scores: OverallScores) -> list[tuple[str, float, float]]:
    tasks = [(name, task.kl, task.kl_stderr or 0) for name, task in scores.tasks.items() if task.kl is not None]
    return heapq.nlargest(_MOST_SCORED_TASKS, tasks, key=lambda task: task[1])


def _rules(manifest: Manifest) -> list[tuple[str, ...]]:
    errors = defaultdict(list)
    for module in manifest.modules.values():
        errors[module.rule, module.scheme, module.calibrator].append(module.error)
    return [
        (*key, f"{len(values):,}", f"{np.mean(values):.2%}", f"{max(values):.2%}") for key, values in errors.items()
    ]


def _worst_matrices(manifest: Manifest) -> list[tuple[str, ...]]:
    worst = heapq.nlargest(_WORST_MATRICES, manifest.modules.items(), key=lambda item: item[1].error)
    return [(name, module.scheme, module.calibrator, f"{module.error:.2%}") for name, module in worst]


def _calibration(calibration: Calibration, routing: grids.Routing | None) -> tuple[list[str], list[list[str]]]:
    header = ["task", "samples", "tokens", "matrices reached"]
    rows = []
    for name, task in calibration.tasks.items():
        matrices = f"{calibration.matrices_reached[name]:,} of {calibration.matrices:,}"
        rows.append([name, figure(task.samples, ","), f"{task.tokens.used:,}", matrices])
    if routing:
        header += ["experts reached", "by this task alone"]
        reached, experts = routing.tokens > 0, np.isfinite(routing.tokens[0]).sum()
        alone = reached & (reached.sum(0) == 1)
        for row, by_task, only in zip(rows, reached, alone, strict=True):
            row += [f"{by_task.sum():,} of {experts:,}", f"{only.sum():,}"]
    return header, rows
