"""What a KL means, where it comes from and what would lower it, as plain text."""

import math
import shlex
from collections import defaultdict
from pathlib import PurePath

from quantize.planning.advice import measured
from quantize.records.metrics import Losses, Scoring
from quantize.report.terminal import one_line, say, size

KIND_HEADER = ("group", "weights", "activations", "of the KL", "its worst layer")
REMEDY_HEADER = ("add to the command", "KL becomes", "size")
_YARDSTICKS = ("int8", "fp8_dynamic", "int4_gptq", "int4", "nvfp4")


def meaning(kl: float) -> str:
    known = measured()
    figures = ", ".join(f"{name} {known[name]['kl']:.2g}" for name in _YARDSTICKS)
    return (
        f"A KL of {kl:.3g} means that the checkpoint finds a token of the source's {1 - math.exp(-kl):.1%} less likely "
        f"than the source does, on average. For scale, our recipes on {PurePath(known[_YARDSTICKS[0]]['model']).name} "
        f"have: {figures}. Other models and texts differ."
    )


def sides(losses: Losses) -> str:
    """Say how the KL divides among weights, activations and the KV cache."""
    shares: dict[str, float] = defaultdict(float)
    for group in losses.groups:
        shares["weights"] += group.weights
        shares["the KV cache" if group.kind == "KV cache" else "activations"] += group.activations
    ranked = sorted(shares.items(), key=lambda item: -item[1])
    return ", ".join(f"{share:.0%} from {side}" for side, share in ranked if share) or "too small to trace"


def kind_rows(losses: Losses) -> list[tuple[str, ...]]:
    rows = []
    for kind in dict.fromkeys(group.kind for group in losses.groups):
        groups = [group for group in losses.groups if group.kind == kind]
        weights, activations = sum(group.weights for group in groups), sum(group.activations for group in groups)
        worst = max(groups, key=lambda group: group.weights + group.activations)
        where = "" if worst.layer is None else f"{worst.layer}, with {worst.weights + worst.activations:.1%}"
        total = weights + activations
        rows.append((total, (kind, f"{weights:.1%}", f"{activations:.1%}", f"{total:.1%}", where)))
    return [row for _, row in sorted(rows, reverse=True)]


def remedy_rows(losses: Losses, kl: float) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = []
    for remedy in losses.remedies:
        outcome = f"{'at best' if remedy.is_upper_bound else 'about'} {kl * (1 - remedy.gain):.4f} ({-remedy.gain:.0%})"
        rows.append((shlex.quote(remedy.override), outcome, f"+{size(remedy.bytes)}"))
    return rows


def cautions(losses: Losses) -> list[str]:
    caution = "Fitted matrices already make up for each other's errors, so expect a part of such a gain."
    return [caution] if any(remedy.is_upper_bound for remedy in losses.remedies) else []


def print_losses(scoring: Scoring) -> None:
    if not (losses := scoring.losses) or scoring.scores.kl is None:
        return
    most = "".join(f"; most in {kind} ({share})" for kind, _, _, share, _ in kind_rows(losses)[:1])
    say("", one_line(f"Loss      {sides(losses)}{most}"))
    if rows := remedy_rows(losses, scoring.scores.kl):
        say("To lower the KL, add any of these to the command:")
        say(*(f"  to {kl}, for {cost}: {override}" for override, kl, cost in rows), *cautions(losses))
