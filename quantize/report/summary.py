"""The closing summary of a run, and the results of `verify` and `eval`."""

import shlex
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from quantize.evaluation.verification import Validation
from quantize.jsonfile import Json
from quantize.report import facts
from quantize.report.evidence import print_evidence
from quantize.report.hardware import print_fit
from quantize.report.losses import print_losses
from quantize.report.pages import REPORT
from quantize.report.terminal import figure, one_line, say, size, table
from quantize.source.heads import NOT_SCORED


def print_run(checkpoint: Path, manifest: Json, metrics: Json) -> None:
    before, after = metrics["source_bytes"], metrics["output_bytes"]
    schemes = Counter(module["scheme"] for module in manifest["modules"].values())
    elapsed = facts.duration(sum(metrics["seconds"].values()))
    where = shlex.quote(str(checkpoint.absolute() if str(checkpoint).startswith("-") else checkpoint))
    checks = "of the files only" if facts.first_failure(facts.results(metrics)) else "passed"
    print_failure(facts.results(metrics))
    say(
        "",
        f"{manifest['source']['model']}, recipe {manifest['recipe_name']}",
        "",
        f"Size      {size(before)} -> {size(after)} ({after / before:.0%}), "
        f"{metrics['bits_per_weight']:.2f} bits a weight over all tensors",
        f"Matrices  {', '.join(f'{count:,} {scheme}' for scheme, count in schemes.most_common())}; "
        f"KV cache {manifest['recipe']['kv_cache']}",
        f"Checks    {checks}: every file hashed, every module decoded",
        f"Time      {elapsed}, with a peak of {size(metrics['peak_memory_bytes'])} in memory",
    )
    if resumed := manifest.get("resumed_layers"):
        say(f"Resumed   {resumed:,} layer{'s' * (resumed > 1)} taken over from an interrupted run")
    if manifest["calibration"]:
        _print_calibration(manifest["calibration"])
    if metrics["eval"]:
        print_scores(metrics["eval"])
    elif manifest["source"]["files"] and not any(note.startswith(NOT_SCORED) for note in metrics["warnings"]):
        say("", f"Not scored. To score it: python -m quantize eval {where}")
    print_serving(metrics["serving"])
    if metrics.get("hardware"):
        print_fit(metrics["hardware"])
    print_notes(metrics["warnings"])
    if manifest["recipe_name"] == "nvfp4_moe" and manifest["recipe"]["calibrator"] == ["mse"]:
        say("", f"Tip: nvfp4_moe {facts.IMATRIX_TIP}")
    say("", f"Files     {checkpoint}")
    if (checkpoint.parent / REPORT).is_file():
        say(f"Report    {checkpoint.parent / REPORT}")
    if command := facts.serve_command(manifest, metrics, where):
        say(f"Serve     {command}")
    say(f"Load      {facts.load_call(manifest, str(checkpoint))}")


def print_failure(scorings: Iterable[Json]) -> None:
    """A KL past its limit is the first thing that is printed."""
    if reason := facts.first_failure(scorings):
        say(reason)


def print_scores(result: Json) -> None:
    say("", one_line(f"Scored on {facts.scoring_text(result)}."))
    table(facts.SCORE_HEADER, facts.score_rows(result["scores"]))
    print_losses(result)
    print_evidence(result)
    if result["fixtures"]:
        say("", f"Fixtures  {facts.fixture_tally(result['fixtures'])}")
    print_notes(result["warnings"])


def print_validation(path: str, validation: Validation) -> None:
    report = validation.report
    reloaded = {True: "passed", False: "failed", None: "skipped"}[report["strict_stock_reload"]]
    say(
        f"{path}: {'passed' if validation.ok else 'FAILED'}",
        f"  {report['export']} format, {size(report['weight_bytes'])}, {len(report['tensor_checks']):,} tensors read, "
        f"{len(report['quantized_modules']):,} modules decoded, strict reload {reloaded}",
        *(f"  error: {error}" for error in validation.errors),
    )
    print_serving(report["serving"])
    print_notes(validation.warnings)


def print_serving(verdicts: Json) -> None:
    say(*["", "Serving, by each engine's rules"] if verdicts else [])
    for engine, verdict in verdicts.items():
        first, *rest = facts.serving_lines(verdict) or [""]
        say(
            f"  {facts.ENGINES[engine][0]:13} {verdict['status']:8} {first}".rstrip(),
            *(f"{'':25}{one}" for one in rest),
        )


def print_notes(notes: Iterable[str]) -> None:
    lines = [f"Note: {note}" for note in notes]
    say(*["", *lines] if lines else [])


def _print_calibration(calibration: Json) -> None:
    say("")
    table(
        ("calibrated on", "samples", "tokens", "cut", "dropped", "matrices reached"),
        (
            (
                *(name, figure(task.get("samples"), ",")),
                *(figure(task["tokens"].get(key), ",") for key in ("used", "cut", "dropped")),
                f"{calibration['matrices_reached'][name]:,} of {calibration['matrices']:,}",
            )
            for name, task in calibration["tasks"].items()
        ),
    )
    if few := calibration["experts_with_few_tokens"]:
        say(f"{len(few):,} of {calibration['experts']:,} experts saw few tokens or none; the manifest lists them.")
