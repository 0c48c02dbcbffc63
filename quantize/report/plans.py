"""A plan, as JSON and as a table."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict

from quantize.engine.cost.footprint import Footprint
from quantize.jsonfile import Json
from quantize.module_names import condense
from quantize.planning.plan import Plan
from quantize.report.facts import serve_command
from quantize.report.hardware import print_fit
from quantize.report.summary import print_notes, print_serving
from quantize.report.terminal import duration, figure, say, size, table
from quantize.serving.deployment import Fit


def plan_json(plan: Plan, needs: Footprint, seconds: Mapping[str, float] | None = None, fit: Fit | None = None) -> Json:
    """`seconds` are by stage."""
    content = {
        "model": plan.source.files.name,
        "revision": plan.source.files.revision,
        "export": plan.export,
        "kv_cache": plan.recipe.kv_cache,
        "needs_data": plan.needs_data,
        "parameters": plan.parameters,
        "source_bytes": plan.source_bytes,
        "output_bytes": plan.output_bytes,
        "bits_per_weight": plan.bits_per_weight,
        "estimates": {f"{name}_bytes": amount for name, amount in asdict(needs).items()}
        | ({"seconds": dict(seconds)} if seconds else {}),
        "rules": [
            {
                "name": rule.name,
                "scheme": rule.scheme,
                "calibrator": rule.calibrator,
                "weights": rule.weights,
                "bytes": rule.nbytes,
                "bits_per_weight": 8 * rule.nbytes / rule.weights if rule.weights else None,
                "modules": [matrix.name for matrix in rule.matrices],
            }
            for rule in plan.rules
        ],
        "tensors": {name: fate.kind for name, fate in plan.fates.items()},
        "serve": list(plan.serve),
        "serving": {engine: verdict.as_json() for engine, verdict in plan.verdicts.items()},
        "hardware": fit and fit.as_json(),
        "warnings": list(plan.warnings),
    }
    return content | {"serve_command": serve_command(content, content, "CHECKPOINT") or None}


def print_plan(
    plan: Plan, needs: Footprint, seconds: Mapping[str, float] | None = None, fit: Fit | None = None
) -> None:
    content = plan_json(plan, needs, fit=fit)
    say(f"{plan.source.files.name}: {plan.parameters:,} weights in {plan.source.layers} layers", "")
    table(
        ("rule", "scheme", "calibrator", "matrices", "weights", "bits in these", "size"),
        (
            (
                *(rule["name"], rule["scheme"], rule["calibrator"]),
                *(f"{len(rule['modules']):,}", f"{rule['weights']:,}"),
                *(figure(rule["bits_per_weight"], ".2f"), size(rule["bytes"])),
            )
            for rule in content["rules"]
        ),
        left=3,
    )
    for rule in content["rules"]:
        say("", f"{rule['name']} takes" + ("" if rule["modules"] else " nothing"))
        say(*(f"  {line}" for line in condense(rule["modules"])))
    taken = {name for rule in content["rules"] for name in rule["modules"]}
    if untouched := [name for name, matrix in plan.source.matrices.items() if name not in taken and matrix.role]:
        say("", "Not quantized", *(f"  {line}" for line in condense(untouched)))
    fates = Counter(content["tensors"].values())
    say(
        "",
        f"Tensors   {', '.join(f'{count:,} {kind}' for kind, count in fates.most_common())}",
        f"KV cache  {plan.recipe.kv_cache}",
        f"Data      {'needed, to calibrate' if plan.needs_data else 'none needed'}",
        f"Size      {size(plan.source_bytes)} -> {size(plan.output_bytes)}, {plan.bits_per_weight:.2f} bits a weight "
        f"over all tensors, in the {plan.export} format",
        f"Memory    about {size(needs.memory)} at the peak"
        + (f", and {size(needs.scoring_memory)} to score" if needs.scoring_memory else ""),
        f"Disk      about {size(needs.disk)} in the run's folder at the peak"
        + (f", and {size(needs.download)} to download into the hub's cache" if needs.download else ""),
    )
    if seconds:
        stages = ", ".join(f"{duration(amount)} to {stage}" for stage, amount in seconds.items())
        say(f"Time      about {duration(sum(seconds.values()))} on this device, downloads aside: {stages}")
    print_serving(content["serving"])
    if fit:
        print_fit(content["hardware"])
        say(*[f"  {'serve':18} {content['serve_command']}"] * bool(content["serve_command"]))
    print_notes(plan.warnings)
