"""Presents checkpoints that were scored together, and keeps the result on each text in scores.json."""

from collections.abc import Sequence
from pathlib import Path

from quantize.jsonfile import Json, read_sealed, write_sealed
from quantize.report.evidence import difference_cells
from quantize.report.facts import AGREEMENT_COLUMN, KL_COLUMNS, describe_text
from quantize.report.pages import REPORT, is_page, require_replaceable, write_page
from quantize.report.terminal import figure, one_line, print_notes, say, size, table

RESULTS = "scores.json"
_KIND = "contest"  # the template, and the mark by which a page on disk is known as ours
_HEADER = ("checkpoint", "format", "scheme", "size", *KL_COLUMNS, AGREEMENT_COLUMN, "perplexity")
_PAIR_HEADER = ("against", "closer?", "the first's KL minus this one's (nats)", "95% interval (nats)")
_SCORE_FORMATS = {"kl": ".4f", "kl_stderr": ".4f", "top1_agreement": ".1%", "perplexity": ",.2f"}
_SIMILAR_SIZE = 0.02


def earlier_results(folder: Path) -> list[Json]:
    """Return the results that a folder holds. Raise if anything but an earlier comparison's files would be replaced."""
    require_replaceable(folder, {RESULTS: read_sealed, REPORT: lambda page: is_page(page, _KIND)})
    return stored["results"] if (stored := read_sealed(folder / RESULTS)) else []


def save_result(folder: Path, result: Json) -> list[Json]:
    """Save a result and its page, and return those of the same checkpoints on other tokens, the latest first."""
    folder.mkdir(parents=True, exist_ok=True)
    kept = [old for old in earlier_results(folder) if _identity(old) != _identity(result)]
    write_sealed(folder / RESULTS, {"results": [result, *kept]})
    earlier = [old for old in kept if old["entrants_id"] == result["entrants_id"]]
    sections = [(_text(shown), _rows(shown), _pair_rows(shown), shown["warnings"]) for shown in (result, *earlier)]
    headers = {"header": _HEADER, "pair_header": _PAIR_HEADER}
    write_page(folder, _KIND, result=result, verdicts=_verdicts(result), sections=sections, **headers)
    return earlier


def print_result(folder: Path, result: Json, earlier: Sequence[Json]) -> None:
    say("", one_line(f"Against {result['model']}, on {_text(result)}."))
    table(_HEADER, _rows(result), left=3)
    if result["pairs"]:
        say("", one_line(f"Is {result['pairs'][0]['ours']} closer to the source? A lower KL is closer."))
        say(*(one_line(f"  {verdict}") for verdict in _verdicts(result)))
    if earlier:
        say("", "KL in nats on each text so far, and whether the first is closer")
        names = [checkpoint["name"] for checkpoint in result["checkpoints"]]
        table(("text", *names), ((_text(shown), *_kl_cells(shown)) for shown in (result, *earlier)))
    print_notes(map(one_line, result["warnings"]))
    say("", f"Scores    {folder / RESULTS}", f"Report    {folder / REPORT}")


def _identity(result: Json) -> tuple[object, ...]:
    return result["entrants_id"], result["data"]["sha256"], result["scored"]


def _text(result: Json) -> str:
    return describe_text(result["settings"]["data"], result["scored"], result["checkpoints"][0]["scores"]["tokens"])


def _rows(result: Json) -> list[tuple[str, ...]]:
    rows = []
    for row in result["checkpoints"]:
        schemes = "+".join(row["schemes"][:2]) + ("+..." if len(row["schemes"]) > 2 else "")
        scores = (figure(row["scores"][key], spec) for key, spec in _SCORE_FORMATS.items())
        rows.append((row["name"], row["format"], schemes, size(row["size_bytes"]), *scores))
    return rows


def _pair_rows(result: Json) -> list[tuple[str, ...]]:
    return [(pair["theirs"], pair["verdict"], *difference_cells(pair["kl_difference"])) for pair in result["pairs"]]


def _kl_cells(result: Json) -> list[str]:
    first, *others = (figure(checkpoint["scores"]["kl"], ".4f") for checkpoint in result["checkpoints"])
    return [first, *(f"{kl} ({pair['verdict']})" for kl, pair in zip(others, result["pairs"], strict=True))]


def _verdicts(result: Json) -> list[str]:
    ours, *others = result["checkpoints"]
    return [
        " ".join([f"Than {pair['theirs']}: {pair['verdict']}.", *_grounds(pair), *_unequal_terms(ours, theirs)])
        for pair, theirs in zip(result["pairs"], others, strict=True)
    ]


def _grounds(pair: Json) -> list[str]:
    gap = pair["kl_difference"]
    if pair["verdict"] == "another model":
        return ["One of the two was not made from this source, so their scores do not compare."]
    if gap["mean"] is None:
        return ["A checkpoint's scores are not finite."]
    if pair["verdict"] == "no" and not gap["mean"]:
        return ["They score exactly alike."]
    mean, interval = difference_cells(gap)
    within = "on too few samples for an interval" if gap["low"] is None else f"95% interval {interval}"
    needed = [f"About {pair['tokens_needed']:,} tokens might tell."] if pair["tokens_needed"] else []
    return [f"Its KL minus the other's is {mean} nats ({within}).", *needed]


def _unequal_terms(ours: Json, theirs: Json) -> list[str]:
    ratio = ours["size_bytes"] / theirs["size_bytes"] - 1
    terms = [f"It is {abs(ratio):.0%} {'larger' if ratio > 0 else 'smaller'}."] if abs(ratio) > _SIMILAR_SIZE else []
    for first, other, subject in ((ours, theirs, "It"), (theirs, ours, "The other")):
        if alone := [what for what in first["rounds"] if what not in other["rounds"]]:
            terms.append(f"{subject} also rounds the {' and '.join(alone)}.")
    return terms
