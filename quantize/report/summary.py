"""The closing summary of a run, and the results of `verify` and `eval`."""

import shlex
from collections import Counter
from collections.abc import Iterable
from datetime import timedelta
from pathlib import Path

from quantize.check.verification import Validation
from quantize.export.registry import EXPORTS
from quantize.jsonfile import Json
from quantize.report.terminal import figure, say, size, table

_ENGINES = {
    "vllm": ("vLLM", "vllm serve {}"),
    "sglang": ("SGLang", "python -m sglang.launch_server --model-path {}"),
    "tensorrt_llm": ("TensorRT-LLM", "trtllm-serve {}"),
}


def print_run(checkpoint: Path, manifest: Json, metrics: Json) -> None:
    before, after = metrics["source_bytes"], metrics["output_bytes"]
    schemes = Counter(module["scheme"] for module in manifest["modules"].values())
    elapsed = timedelta(seconds=round(sum(metrics["seconds"].values())))
    where = shlex.quote(str(checkpoint.absolute() if str(checkpoint).startswith("-") else checkpoint))
    say(
        "",
        f"{manifest['source']['model']}, recipe {manifest['recipe_name']}",
        "",
        f"Size      {size(before)} -> {size(after)} ({after / before:.0%}), "
        f"{metrics['bits_per_weight']:.2f} bits a weight",
        f"Matrices  {', '.join(f'{count:,} {scheme}' for scheme, count in schemes.most_common())}; "
        f"KV cache {manifest['recipe']['kv_cache']}",
        "Checks    passed: every file hashed, every module decoded",
        f"Time      {elapsed}, with a peak of {size(metrics['peak_memory_bytes'])} in memory",
    )
    if manifest["calibration"]:
        _print_calibration(manifest["calibration"])
    if metrics["eval"]:
        print_scores(metrics["eval"])
    elif manifest["source"]["files"]:
        say("", f"Not scored. To score it: python -m quantize eval {where}")
    print_serving(metrics["serving"])
    print_notes(metrics["warnings"])
    say("", f"Files     {checkpoint}")
    engine = next((name for name, verdict in metrics["serving"].items() if verdict["status"] == "yes"), None)
    if command := _ENGINES[engine][1] if engine else EXPORTS[manifest["export"]].command:
        say(f"Serve     {command.format(where)}")
    say(f"Load      quantize.load({str(checkpoint)!r}{'' if manifest['source']['files'] else ', into=model'})")


def print_scores(result: Json) -> None:
    scores = result["scores"]
    rows = ([*scores["tasks"].items()] if len(scores["tasks"]) > 1 else []) + [("all", scores)]
    say("")
    table(
        ("scored on", "tokens", "KL", "std. error", "KL, 99th pct", "top-1 agreement", "perplexity", "source's"),
        (
            (
                *(task, f"{row['tokens']:,}", figure(row["kl"], ".4f"), figure(row["kl_stderr"], ".4f")),
                *(figure(row["kl_p99"], ".3f"), figure(row["top1_agreement"], ".1%")),
                *(figure(row["perplexity"], ",.2f"), figure(row["source_perplexity"], ",.2f")),
            )
            for task, row in rows
        ),
    )
    if fixtures := result["fixtures"]:
        line = f"Fixtures  {sum(verdict == 'passed' for verdict in fixtures.values())} of {len(fixtures)} passed"
        for verdict, words in (("regression", "regressions"), ("source_fails_too", "the source fails too")):
            if names := [name for name in fixtures if fixtures[name] == verdict]:
                line += f"; {words}: {', '.join(names)}"
        say("", line)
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
    say(*["", "Serving, by each engine's loading rules"] if verdicts else [])
    for engine, verdict in verdicts.items():
        first, *rest = verdict["reasons"] or [""]
        say(f"  {_ENGINES[engine][0]:13} {verdict['status']:8} {first}".rstrip(), *(f"{'':25}{one}" for one in rest))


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
