"""What `inspect` and `reproduce` print."""

import math
from collections.abc import Iterable

from quantize.errors import some
from quantize.jsonfile import Json
from quantize.report.terminal import figure, say, table

_TALLIES = {
    "assignment": ("Assignment", "quantized modules"),
    "kv_cache": ("KV cache", "settings"),
    "shapes": ("Shapes", "matrices"),
    "tensors": ("Tensors", "names, shapes and dtypes"),
    "shards": ("Shards", "SHA-256 hashes"),
}
_MOST_LINES = 12


def print_overview(content: Json) -> None:
    _print_heading(content)
    if default := content["default"]:
        say("", f"Every linear layer is {default['scheme']}, except: {some(default['excluded'], 12) or 'none'}")
    if content["schemes"]:
        say("")
        table(("part", "role", "scheme", "layers", "names", "modules"), map(_scheme_cells, content["schemes"]), left=5)
    say("", f"KV cache: {content['kv_cache'] or 'not told'}")
    _print_list("Suspect", content["suspects"])


def _scheme_cells(row: Json) -> tuple[str, ...]:
    return row["part"], row["role"], row["scheme"], _short(row["layers"]), some(row["names"]), f"{row['modules']:,}"


def print_differences(content: Json) -> None:
    _print_heading(content["first"])
    _print_heading(content["second"])
    say("")
    _print_match(content)


def print_reproduction(report: Json) -> None:
    say(f"{report['origin']}: {report['kind']}", f"Source: {report['model']}", "", f"{report['recipe']['path']}:")
    say(*(f"  {line}" for line in report["recipe"]["text"].splitlines()), "")
    _print_match(report)
    if "causes" in report:
        _print_list("Why they differ", report["causes"] or ["Nothing that the manifest records has changed."])
    _print_list("Suspect in the original", report.get("suspects", ()))
    _print_list("Cannot be recovered", report.get("unknown", ()))
    say("", _verdict(report))


def _verdict(report: Json) -> str:
    if not report["checkpoint"]:
        return f"The plan {'matches' if report['ok'] else 'differs'}. Nothing was run."
    if not report["ok"]:
        return f"{report['checkpoint']} differs from the original."
    if "shards" in report:
        return f"{report['checkpoint']} has the same shards, byte for byte."
    if not report["contents"]:
        return f"{report['checkpoint']} has the structure that the file describes."
    joint = "but not all" if report["contents"]["differing_tensors"] else "and all"
    return f"{report['checkpoint']} has the original's structure, {joint} of its weight bytes."


def _print_heading(content: Json) -> None:
    counts = "; ".join(f"{name}: {count:,}" for name, count in content["counts"].items())
    say(f"{content['origin']}: {content['kind']}", f"  {counts}")


def _print_match(content: Json) -> None:
    """Print each tally, with its differences as they read from the first side to the second."""
    for key, (title, unit) in _TALLIES.items():
        if tally := content.get(key):
            say(f"{title:11} {tally['equal']:,} of {tally['compared']:,} {unit} are equal")
            lines = [f"  {row['first']} -> {row['second']}: {some(row['names'], 3)}" for row in tally["differences"]]
            say(*lines[:_MOST_LINES])
            if len(lines) > _MOST_LINES:
                say("  More are listed by --json.")
    _print_ratios("Ranges", content.get("ranges"))
    if values := content.get("contents"):
        share = math.floor(1e4 * values["equal_bytes"] / max(values["bytes"], 1)) / 1e4  # never rounds up to 100%
        say(f"{'Weights':11} {values['equal_bytes']:,} of {values['bytes']:,} bytes are equal ({share:.2%})")
        if values["differing_tensors"]:
            say(f"  They differ in {some(values['differing_tensors'], 3)}")
        if decoded := values["decoded"]:
            say(
                f"  Decoded, the quantized matrices are {figure(decoded['distance'], '.2%')} apart; "
                f"{decoded['worst']} most, by {figure(decoded['worst_distance'], '.2%')}"
            )
        _print_ratios("Scales", values["scales"])


def _print_ratios(title: str, kinds: Json | None) -> None:
    for kind, ratios in (kinds or {}).items():
        line = f"{title:11} {kind}: {ratios['equal']:,} of {ratios['compared']:,} are equal"
        median, worst = (figure(ratios[key], ".4g") for key in ("median_ratio", "worst_ratio"))
        spread = f"; the median ratio is {median}, and the farthest {worst}, in {ratios['worst']}"
        say(line + spread if ratios["equal"] < ratios["compared"] else line)


def _print_list(title: str, lines: Iterable[str]) -> None:
    if indented := [f"  {line}" for line in lines]:
        say("", f"{title}:", *indented)


def _short(layers: str) -> str:
    runs = layers.split(",")
    return layers if len(runs) <= 5 else ",".join([*runs[:3], "…", runs[-1]])
