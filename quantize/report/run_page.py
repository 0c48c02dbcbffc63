"""report.html of one run."""

import heapq
from collections import defaultdict
from pathlib import Path

import numpy as np

from quantize.jsonfile import Json
from quantize.report import facts, grids, losses
from quantize.report.pages import write_page
from quantize.report.terminal import figure

_WORST_MATRICES = 5
_MOST_SCORED_TASKS = 20


def write_report(folder: Path, manifest: Json, metrics: Json, validation: Json) -> None:
    from quantize.report import charts  # matplotlib takes a while to import

    result = metrics["eval"]
    scores = result["scores"] if result else None
    routing, ranges = grids.routing(manifest), grids.ranges(manifest)
    tasks = _scored_tasks(scores) if scores else []
    shares = result and "losses" in result and grids.losses(result["losses"])
    sizes = metrics["source_bytes"], metrics["output_bytes"]
    write_page(
        folder,
        "run",
        facts=facts,
        manifest=manifest,
        metrics=metrics,
        validation=validation,
        scores=scores,
        verdict=_verdict(metrics, validation),
        notes=[*metrics["warnings"], *(result["warnings"] if result else ())],
        losses=losses,
        loss_map=shares and charts.loss_map(shares),
        error_map=charts.error_map(grids.errors(manifest)),
        rules=_rules(manifest),
        worst=_worst(manifest),
        routing_maps=routing and charts.routing_maps(routing),
        tasks_drawn=charts.MOST_TASKS,
        calibration=_calibration(manifest["calibration"], routing) if manifest["calibration"] else None,
        range_lines=ranges and charts.range_lines(ranges),
        score_chart=charts.run_scores(*sizes, scores["kl"], tasks) if scores and tasks else None,
    )


def _verdict(metrics: Json, validation: Json) -> tuple[str, str]:
    """A level and a sentence."""
    if not validation["ok"]:
        return "bad", "The checkpoint failed its checks."
    passed = f"Checks passed, at {metrics['output_bytes'] / metrics['source_bytes']:.0%} of the source's size"
    if not metrics["eval"]:
        return "open", f"{passed}. It has not been scored."
    scores = metrics["eval"]["scores"]
    if reason := facts.first_failure(facts.results(metrics)):
        return "bad", reason
    sentence = f"{passed}. It picks the source's next token {scores['top1_agreement']:.0%} of the time."
    if count := validation.get("functional_regressions"):
        return "open", f"{sentence} It fails {count} fixture{'s' * (count > 1)} that the source passes."
    return "fine", sentence


def _scored_tasks(scores: Json) -> list[tuple[str, float, float]]:
    """The worst first. Empty if the scores are not finite."""
    tasks = [
        (name, task["kl"], task["kl_stderr"] or 0) for name, task in scores["tasks"].items() if task["kl"] is not None
    ]
    return heapq.nlargest(_MOST_SCORED_TASKS, tasks, key=lambda task: task[1]) if scores["kl"] is not None else []


def _rules(manifest: Json) -> list[tuple[str, ...]]:
    errors = defaultdict(list)
    for module in manifest["modules"].values():
        errors[module["rule"], module["scheme"], module["calibrator"]].append(module["error"])
    return [(*key, f"{len(all_):,}", f"{np.mean(all_):.2%}", f"{max(all_):.2%}") for key, all_ in errors.items()]


def _worst(manifest: Json) -> list[tuple[str, ...]]:
    worst = heapq.nlargest(_WORST_MATRICES, manifest["modules"].items(), key=lambda item: item[1]["error"])
    return [(name, module["scheme"], module["calibrator"], f"{module['error']:.2%}") for name, module in worst]


def _calibration(calibration: Json, routing: grids.Routing | None) -> tuple[list[str], list[list[str]]]:
    header = ["task", "samples", "tokens", "matrices reached"]
    rows = [
        [
            *(name, figure(task.get("samples"), ","), f"{task['tokens']['used']:,}"),
            f"{calibration['matrices_reached'][name]:,} of {calibration['matrices']:,}",
        ]
        for name, task in calibration["tasks"].items()
    ]
    if routing:
        header += ["experts reached", "by this task alone"]
        reached, experts = routing.tokens > 0, np.isfinite(routing.tokens[0]).sum()
        alone = reached & (reached.sum(0) == 1)
        for row, found, only in zip(rows, reached, alone, strict=True):
            row += [f"{found.sum():,} of {experts:,}", f"{only.sum():,}"]
    return header, rows
