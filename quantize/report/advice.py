"""Presents what `advise` has found."""

import re
from pathlib import PurePath

from quantize.jsonfile import Json
from quantize.report.serving import machine
from quantize.report.terminal import duration, figure, print_notes, say, size, table

_HEADER = ("recipe", "served by", "arithmetic", "needs data", "size", "room for cache", "sequences", "time here")
_OTHER_GOAL = {"speed": "goal=quality puts the least KL first.", "quality": "goal=speed puts the fastest first."}


def print_advice(advice: Json) -> None:
    tower = f", with {size(advice['vision_bytes'])} of vision tower" if advice["vision_bytes"] else ""
    say(
        f"{advice['model']} on {machine(**advice['hardware'])}: {size(advice['usable_bytes'])} usable, "
        f"sequences of {advice['context']:,} tokens",
        f"In 16 bits it is {size(advice['source_bytes'])}{tower}, "
        f"and {'fits' if advice['source_fits'] else 'does not fit'}.",
        "",
    )
    if rows := advice["recipes"]:
        if advice["context"] != advice["context_wanted"]:
            say(f"Nothing fits with {advice['context_wanted']:,} tokens, so these are for {advice['context']:,}.", "")
        table((*_HEADER, "benchmark KL"), map(_cells, rows), left=4)
        say("", f"{advice['order']} {_OTHER_GOAL[advice['goal']]}", "", *(row["command"] for row in rows))
    elif advice["shortfall"]:
        _print_shortfall(advice["shortfall"])
    else:
        say("This model is not supported here, and more memory would not help.")
        say(*(f"  {program}: {why}" for program, why in advice["unsupported"].items()))
        return
    print_notes(_notes(advice))


def _print_shortfall(shortfall: Json) -> None:
    recipe = " ".join([f"recipe={shortfall['recipe']}", *shortfall["overrides"]])
    say(
        f"Nothing fits. The smallest choice needs {size(shortfall['needed_bytes'])} with its cache, which is "
        f"{size(shortfall['missing_bytes'])} too much:",
        f"  {recipe}",
    )
    if shortfall["would_fit"]:
        say(f"It would fit hardware={shortfall['would_fit']}.")


def _notes(advice: Json) -> list[str]:
    rows = advice["recipes"]
    notes = [f"{program} is left out: {why}" for program, why in advice["unsupported"].items()]
    if advice["cannot_run"]:
        notes.append(f"Only recipes that need no data are listed, with no scores: {advice['cannot_run']}")
    if blind := [row["recipe"] for row in rows if row["drops_vision"]]:
        notes.append(f"These leave out the vision tower, and read text only: {', '.join(blind)}.")
    doubts = dict.fromkeys(why for row in rows for why in row["doubts"])
    return notes + [f"Whether vLLM serves all of these is unknown: {why}." for why in doubts]


def _cells(row: Json) -> tuple[str, ...]:
    fit, needs_data = row["fit"], "yes" if row["needs_data"] else "no"
    weights_only = "weights only" + (", by a fallback" if fit["support"] == "fallback" else "")
    arithmetic = f"native {row['products'].upper()}" if row["products"] else weights_only
    name = " ".join([row["recipe"], *(re.sub(r"^[\w.]*\.", "", override) for override in row["overrides"])])
    memory = size(fit["weight_bytes"]), size(fit["room_bytes"]), figure(fit["sequences"], ",")
    kl = f"{row['kl']:.3f} on {PurePath(row['kl_measured_on']).name}" if row["kl"] is not None else "not measured"
    return name, row["served_by"], arithmetic, needs_data, *memory, duration(row["seconds"]), kl
