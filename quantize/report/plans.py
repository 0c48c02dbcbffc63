"""Presents what `plan` has found."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict

from quantize.engine.cost.footprint import Footprint
from quantize.jsonfile import Json
from quantize.module_names import condense
from quantize.planning.plan import Plan
from quantize.records.metrics import HardwareFit
from quantize.report import serving
from quantize.report.terminal import duration, figure, print_notes, say, size, table
from quantize.serving.deployment import Deployment


def plan_json(
    plan: Plan,
    footprint: Footprint,
    seconds: Mapping[str, float] | None,
    deployment: Deployment | None,
    calibration: Json | None = None,
) -> Json:
    """Return the output of `plan --json`. `seconds` are by stage."""
    verdicts = {engine: verdict.as_json() for engine, verdict in plan.verdicts.items()}
    hardware = HardwareFit(**deployment.as_json()) if deployment else None
    command = serving.command_for(
        plan.export, plan.invocation.files, serving.as_verdicts(verdicts), hardware, "CHECKPOINT"
    )
    command = command and " ".join([command, *plan.invocation.options])
    return {
        "model": plan.source.files.name,
        "revision": plan.source.files.revision,
        "export": plan.export,
        "kv_cache": plan.recipe.kv_cache,
        "needs_data": plan.needs_data,
        "calibration": calibration,
        "parameters": plan.parameters,
        "source_bytes": plan.source_bytes,
        "output_bytes": plan.output_bytes,
        "bits_per_weight": plan.bits_per_weight,
        "estimates": {f"{name}_bytes": amount for name, amount in asdict(footprint).items()}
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
        "serving": verdicts,
        "hardware": deployment and deployment.as_json(),
        "warnings": list(plan.warnings),
        "serve_command": command or None,
    }


def print_plan(
    plan: Plan,
    footprint: Footprint,
    seconds: Mapping[str, float] | None = None,
    deployment: Deployment | None = None,
    calibration: Json | None = None,
) -> None:
    content = plan_json(plan, footprint, seconds, deployment)
    say(f"{plan.source.files.name}: {plan.parameters:,} weights in {plan.source.layers} layers", "")
    header = ("rule", "scheme", "calibrator", "matrices", "weights", "bits in these", "size")
    table(header, map(_rule_cells, content["rules"]), left=3)
    names = [rule["name"] for rule in content["rules"]]
    for rule in content["rules"]:
        which = f", in {rule['scheme']}" if names.count(rule["name"]) > 1 else ""  # a mix has a row for each type
        say("", f"{rule['name']} takes" + (which if rule["modules"] else " nothing"))
        say(*(f"  {line}" for line in condense(rule["modules"])))
    taken = {name for rule in content["rules"] for name in rule["modules"]}
    if untouched := [name for name, matrix in plan.source.matrices.items() if name not in taken and matrix.role]:
        say("", "Not quantized", *(f"  {line}" for line in condense(untouched)))
    fates = Counter(content["tensors"].values())
    say(
        "",
        f"Tensors   {', '.join(f'{count:,} {kind}' for kind, count in fates.most_common())}",
        f"KV cache  {plan.recipe.kv_cache}",
        f"Data      {calibration['description'] if calibration else 'none needed'}",
        f"Size      {size(plan.source_bytes)} -> {size(plan.output_bytes)}, {plan.bits_per_weight:.2f} bits a weight "
        f"over all tensors, in the {plan.export} format",
        f"Memory    about {size(footprint.memory)} at the peak"
        + (f", and {size(footprint.scoring_memory)} to score" if footprint.scoring_memory else ""),
        f"Disk      about {size(footprint.disk)} in the run's folder at the peak"
        + (f", and {size(footprint.download)} to download into the hub's cache" if footprint.download else ""),
    )
    if seconds:
        stages = ", ".join(f"{duration(amount)} to {stage}" for stage, amount in seconds.items())
        say(f"Time      about {duration(sum(seconds.values()))} on this device, downloads aside: {stages}")
    serving.print_verdicts(serving.as_verdicts(content["serving"]))
    if deployment:
        serving.print_fit(HardwareFit(**content["hardware"]))
    if deployment and content["serve_command"]:
        say(f"  {'serve':18} {content['serve_command']}")
    print_notes(plan.warnings)


def _rule_cells(rule: Json) -> tuple[str, ...]:
    counts = f"{len(rule['modules']):,}", f"{rule['weights']:,}", figure(rule["bits_per_weight"], ".2f")
    return rule["name"], rule["scheme"], rule["calibrator"], *counts, size(rule["bytes"])
