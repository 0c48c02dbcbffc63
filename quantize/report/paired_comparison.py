"""Checkpoints that were scored together: on the terminal, as a page, and as the file that keeps each text's result."""

from collections.abc import Sequence
from pathlib import Path

from quantize.errors import QuantizeError
from quantize.jsonfile import Json, read_sealed, write_sealed
from quantize.report import facts
from quantize.report.evidence import interval
from quantize.report.pages import REPORT, is_page, write_page
from quantize.report.summary import print_notes
from quantize.report.terminal import figure, one_line, say, size, table

RESULTS = "scores.json"
_KIND = "contest"
_HEADER = ("checkpoint", "format", "scheme", "size", "KL", "std. error", "top-1", "perplexity")
_PAIR_HEADER = ("against", "closer?", "KL difference", "95% interval")
_SIMILAR_SIZE = 0.02


def earlier_results(folder: Path) -> list[Json]:
    """Refuses a folder in which anything but an earlier comparison's files would be replaced."""
    if folder.exists() and not folder.is_dir():
        raise QuantizeError(f"out={folder} is a file. Give a folder.")
    kept, page = read_sealed(folder / RESULTS), folder / REPORT
    for path, is_ours in ((folder / RESULTS, kept is not None), (page, page.is_file() and is_page(page, _KIND))):
        if path.is_symlink() or (path.exists() and not is_ours):
            raise QuantizeError(f"The comparison would replace {path}, which it did not write. Choose another out.")
    return kept["results"] if kept else []


def save_contest(folder: Path, result: Json) -> list[Json]:
    """Returns the earlier results of the same checkpoints on other tokens, the latest first."""
    folder.mkdir(parents=True, exist_ok=True)
    kept = [one for one in earlier_results(folder) if _identity(one) != _identity(result)]
    write_sealed(folder / RESULTS, {"results": [result, *kept]})
    earlier = [one for one in kept if one["entrants_id"] == result["entrants_id"]]
    sections = [(_text(one), _rows(one), _pair_rows(one), one["warnings"]) for one in (result, *earlier)]
    headers = {"header": _HEADER, "pair_header": _PAIR_HEADER}
    write_page(folder, _KIND, result=result, verdicts=_verdicts(result), sections=sections, **headers)
    return earlier


def print_contest(folder: Path, result: Json, earlier: Sequence[Json]) -> None:
    say("", one_line(f"Against {result['model']}, on {_text(result)}."))
    table(_HEADER, _rows(result), left=3)
    if result["pairs"]:
        say("", one_line(f"Is {result['pairs'][0]['ours']} closer to the source?"))
        say(*(one_line(f"  {verdict}") for verdict in _verdicts(result)))
    if earlier:
        say("", "KL on each text so far, with the verdict against each")
        names = [one["name"] for one in result["checkpoints"]]
        table(("text", *names), ((_text(one), *_by_checkpoint(one)) for one in (result, *earlier)))
    print_notes(map(one_line, result["warnings"]))
    say("", f"Scores    {folder / RESULTS}", f"Report    {folder / REPORT}")


def _identity(result: Json) -> tuple[object, ...]:
    return result["entrants_id"], result["data"]["sha256"], result["scored"]


def _text(result: Json) -> str:
    return facts.scoring_text(result | {"scores": result["checkpoints"][0]["scores"]})


def _rows(result: Json) -> list[tuple[str, ...]]:
    return [
        (
            *(one["name"], one["format"], "+".join(one["schemes"][:2]) + "+..." * (len(one["schemes"]) > 2)),
            *(size(one["size_bytes"]), figure(one["scores"]["kl"], ".4f"), figure(one["scores"]["kl_stderr"], ".4f")),
            *(figure(one["scores"]["top1_agreement"], ".1%"), figure(one["scores"]["perplexity"], ",.2f")),
        )
        for one in result["checkpoints"]
    ]


def _pair_rows(result: Json) -> list[tuple[str, ...]]:
    return [
        (
            pair["theirs"],
            pair["verdict"],
            figure(pair["kl_difference"]["mean"], "+.4f"),
            interval(pair["kl_difference"]),
        )
        for pair in result["pairs"]
    ]


def _by_checkpoint(result: Json) -> list[str]:
    verdicts = ["", *(f" ({pair['verdict']})" for pair in result["pairs"])]
    return [figure(one["scores"]["kl"], ".4f") + end for one, end in zip(result["checkpoints"], verdicts, strict=True)]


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
    within = "on too few samples for an interval" if gap["low"] is None else f"95% interval {interval(gap)}"
    needed = [f"About {pair['tokens_needed']:,} tokens might tell."] if pair["tokens_needed"] else []
    return [f"Its KL is {abs(gap['mean']):.4f} {'lower' if gap['mean'] < 0 else 'higher'} ({within}).", *needed]


def _unequal_terms(ours: Json, theirs: Json) -> list[str]:
    ratio = ours["size_bytes"] / theirs["size_bytes"] - 1
    terms = [f"It is {abs(ratio):.0%} {'larger' if ratio > 0 else 'smaller'}."] * (abs(ratio) > _SIMILAR_SIZE)
    for one, other, subject in ((ours, theirs, "It"), (theirs, ours, "The other")):
        if alone := [what for what in one["rounds"] if what not in other["rounds"]]:
            terms.append(f"{subject} also rounds the {' and '.join(alone)}.")
    return terms
