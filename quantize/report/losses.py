"""What a KL means, where it comes from and what would lower it, as plain text."""

import math
import shlex
from collections import Counter
from pathlib import PurePath

from quantize.jsonfile import Json
from quantize.planning.advice import measured
from quantize.report.terminal import one_line, say, size

KIND_HEADER = ("group", "weights", "activations", "of the KL", "its worst layer")
REMEDY_HEADER = ("add to the command", "KL becomes", "size")
_YARDSTICKS = ("gguf_q8_0", "fp8_dynamic", "int4_gptq", "int4", "nvfp4")


def meaning(kl: float) -> str:
    known = measured()
    figures = ", ".join(f"{name} {known[name]['kl']:.2g}" for name in _YARDSTICKS)
    return (
        f"A KL of {kl:.3g} means that the checkpoint finds a token of the source's {1 - math.exp(-kl):.1%} less likely "
        f"than the source does, on average. For scale, our recipes on {PurePath(known[_YARDSTICKS[0]]['model']).name} "
        f"have: {figures}. Other models and texts differ."
    )


def sides(losses: Json) -> str:
    shares = Counter[str]()
    for group in losses["groups"]:
        shares["weights"] += group["weights"]
        shares["the KV cache" if group["kind"] == "KV cache" else "activations"] += group["activations"]
    return (
        ", ".join(f"{share:.0%} from {side}" for side, share in shares.most_common() if share) or "too small to trace"
    )


def kind_rows(losses: Json) -> list[tuple[str, ...]]:
    rows = []
    for kind in dict.fromkeys(group["kind"] for group in losses["groups"]):
        own = [group for group in losses["groups"] if group["kind"] == kind]
        weights, activations = (sum(group[side] for group in own) for side in ("weights", "activations"))
        worst = max(own, key=lambda group: group["weights"] + group["activations"])
        where = (
            "" if worst["layer"] is None else f"{worst['layer']}, with {worst['weights'] + worst['activations']:.1%}"
        )
        rows.append(
            (
                weights + activations,
                (kind, *(f"{one:.1%}" for one in (weights, activations, weights + activations)), where),
            )
        )
    return [row for _, row in sorted(rows, reverse=True)]


def remedy_rows(result: Json) -> list[tuple[str, ...]]:
    return [
        (
            shlex.quote(one["override"]),
            f"{'at best' if one.get('is_upper_bound') else 'about'} "
            f"{result['scores']['kl'] * (1 - one['gain']):.4f} ({-one['gain']:.0%})",
            f"+{size(one['bytes'])}",
        )
        for one in result["losses"]["remedies"]
    ]


def cautions(losses: Json) -> list[str]:
    is_fitted = any(one.get("is_upper_bound") for one in losses["remedies"])
    return ["Fitted matrices already make up for each other's errors, so expect a part of such a gain."] * is_fitted


def print_losses(result: Json) -> None:
    if not (losses := result.get("losses")):
        return
    most = "".join(f"; most in {kind} ({share})" for kind, _, _, share, _ in kind_rows(losses)[:1])
    say("", one_line(f"Loss      {sides(losses)}{most}"))
    if rows := remedy_rows(result):
        say("To lower the KL, add any of these to the command:")
        say(*(f"  to {kl}, for {cost}: {override}" for override, kl, cost in rows))
        say(*map(one_line, cautions(losses)))
