"""Prints the closing summary of a run, and the results of `verify` and `eval`."""

import shlex
from collections import Counter
from pathlib import Path

from quantize.evaluation.verification import Validation
from quantize.records.manifest import Calibration, Manifest
from quantize.records.metrics import Metrics, Scoring
from quantize.report import facts, serving, verdict
from quantize.report.evidence import print_evidence
from quantize.report.losses import print_losses
from quantize.report.pages import REPORT
from quantize.report.terminal import counted, figure, labelled, one_line, print_notes, say, size, table
from quantize.source.heads import NOT_SCORED


def print_run(checkpoint: Path, manifest: Manifest, metrics: Metrics) -> None:
    before, after = metrics.source_bytes, metrics.output_bytes
    schemes = Counter(module.scheme for module in manifest.modules.values())
    matrices = ", ".join(f"{count:,} {scheme}" for scheme, count in schemes.most_common())
    elapsed = facts.duration(sum(metrics.seconds.values()))
    where = shlex.quote(str(checkpoint.absolute() if str(checkpoint).startswith("-") else checkpoint))
    checks = "of the files only" if metrics.failure else "passed"
    if metrics.failure:
        say(metrics.failure)
    say("", f"{manifest.source.model}, recipe {manifest.recipe_name}", "")
    if scoring := metrics.latest:
        _print_verdict(scoring, metrics.failure, manifest.recipe_name)
    elif manifest.is_custom or any(note.startswith(NOT_SCORED) for note in metrics.warnings):
        say(*labelled("Result", "Not scored, so its quality is unknown."))
    else:
        say(
            *labelled(
                "Result", "Not scored, so its quality is unknown.", f"To score it: python -m quantize eval {where}"
            )
        )
    say(
        "",
        f"Size      {size(before)} -> {size(after)} ({after / before:.0%}), "
        f"{metrics.bits_per_weight:.2f} bits a weight over all tensors",
        f"Matrices  {matrices}; KV cache {manifest.recipe.kv_cache}",
        f"Checks    {checks}: every file was read back, and every matrix decodes",
        f"Time      {elapsed}, with a peak of {size(metrics.peak_memory_bytes)} in memory"
        + (f" and {size(metrics.peak_gpu_memory_bytes)} on a GPU" if metrics.peak_gpu_memory_bytes else ""),
    )
    if manifest.tuning:
        say(f"Tuned     {facts.tuning(manifest)}")
    if manifest.resumed_layers:
        say(f"Resumed   {counted(manifest.resumed_layers, 'layer')} taken over from an interrupted run")
    if manifest.calibration:
        _print_calibration(manifest.calibration)
    if metrics.eval:
        _print_scores(metrics.eval)
    serving.print_verdicts(metrics.serving)
    if metrics.hardware:
        serving.print_fit(metrics.hardware)
    print_notes(metrics.warnings)
    say("", f"Files     {checkpoint}")
    if (checkpoint.parent / REPORT).is_file():
        say(f"Report    {checkpoint.parent / REPORT}")
    if command := serving.serve_command(manifest, metrics, where):
        say(f"Serve     {command}")
    say(
        *labelled(
            "Load",
            facts.load_call(manifest, str(checkpoint)),
            *filter(None, [facts.in_transformers(manifest, metrics)]),
        )
    )


def print_eval(scoring: Scoring) -> None:
    if scoring.failure:
        say(scoring.failure)
    say("")
    _print_verdict(scoring, scoring.failure)
    _print_scores(scoring)


def _print_verdict(scoring: Scoring, failure: str | None, recipe: str | None = None) -> None:
    """A `failure` has been printed already. It may be from another text than this scoring's, and rules out a grade."""
    say(*labelled("Result", "Failed." if failure else verdict.headline(scoring), *verdict.grounds(scoring)))
    if (kl := scoring.scores.kl) is not None:
        rows = verdict.scale_rows(kl, recipe)
        say("")
        table(("", *verdict.SCALE_HEADER), ((">" if row[0] == verdict.OURS else "", *row) for row in rows), left=3)
        say(verdict.SCALE_CAUTION)


def _print_scores(scoring: Scoring) -> None:
    say("", one_line(f"Scored on {facts.scoring_text(scoring)}."))
    table(*facts.score_table(scoring))
    print_losses(scoring)
    print_evidence(scoring)
    print_notes(scoring.warnings)


def print_validation(path: str, validation: Validation) -> None:
    report = validation.report
    reloaded = {True: "passed", False: "failed", None: "skipped"}[report["strict_stock_reload"]]
    say(
        f"{path}: {'passed' if validation.ok else 'FAILED'}",
        f"  {report['export']} format, {size(report['weight_bytes'])}, {len(report['tensor_checks']):,} tensors read, "
        f"{len(report['quantized_modules']):,} modules decoded, strict reload {reloaded}",
        *(f"  error: {error}" for error in validation.errors),
    )
    serving.print_verdicts(serving.as_verdicts(report["serving"]))
    print_notes(validation.warnings)


def _print_calibration(calibration: Calibration) -> None:
    rows = []
    for name, task in calibration.tasks.items():
        counts = (
            figure(count, ",") for count in (task.samples, task.tokens.used, task.tokens.cut, task.tokens.dropped)
        )
        rows.append((name, *counts, f"{calibration.matrices_reached[name]:,} of {calibration.matrices:,}"))
    say("")
    table(("calibrated on", "samples", "tokens used", "tokens cut off", "tokens dropped", "matrices reached"), rows)
    if few := calibration.experts_with_few_tokens:
        say(f"{len(few):,} of {calibration.experts:,} experts saw few tokens or none; the manifest lists them.")
