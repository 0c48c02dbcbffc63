"""Where a KL comes from and what would lower it, as plain text."""

import shlex
from collections import defaultdict

from quantize.records.metrics import Losses, Scoring
from quantize.report.facts import nats
from quantize.report.terminal import labelled, say, size

KIND_HEADER = ("matrices", "share from weights", "from activations", "from both", "worst layer, and its share")
REMEDY_LEAD = "More bits for a few matrices would lower the KL. Add any of these lines to the run's command."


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


def remedies(losses: Losses, kl: float) -> list[tuple[str, str]]:
    """Return what each override costs and gains, and the override, quoted for a shell."""
    rows = []
    for remedy in losses.remedies:
        outcome = f"{'at best' if remedy.is_upper_bound else 'about'} {nats(kl * (1 - remedy.gain))} nats"
        terms = f"For {size(remedy.bytes)} more, the KL falls to {outcome} ({remedy.gain:.0%} lower):"
        rows.append((terms, shlex.quote(remedy.override)))
    return rows


def cautions(losses: Losses) -> list[str]:
    caution = "Calibrated matrices already make up for each other's errors, so expect a part of such a gain."
    return [caution] if any(remedy.is_upper_bound for remedy in losses.remedies) else []


def print_losses(scoring: Scoring) -> None:
    if not (losses := scoring.losses) or scoring.scores.kl is None:
        return
    most = [f"The largest share, {share}, is in {kind}." for kind, _, _, share, _ in kind_rows(losses)[:1]]
    say("", *labelled("Causes", f"The KL is {sides(losses)}.", *most))
    if rows := remedies(losses, scoring.scores.kl):
        say("", REMEDY_LEAD, *cautions(losses))
    for terms, override in rows:
        say(f"  {terms}", f"    {override}")  # never in a table, which would fold it
