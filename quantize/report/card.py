"""checkpoint/README.md: a model card that is fit to upload."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from urllib.parse import quote

from quantize.jsonfile import Json
from quantize.report import facts
from quantize.report.terminal import one_line, size
from quantize.source.licence import Licence

CARD = "README.md"
_SEAL = "\n<!-- Written by quantize. `quantize eval` refreshes this card until it is edited. {} -->\n"
_IDENTIFIER = re.compile(r"[\w.+-]+")
# An underscore inside a word is no markup, and names are full of those.
_MARKUP = re.compile(r"[\\`*\[\]<>|&~$#!@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")


def write_card(checkpoint: Path, manifest: Json, metrics: Json, licence: Licence) -> None:
    blocks = [
        f"---\n{facts.as_yaml(_front_matter(manifest, licence))}\n---",
        *_overview(manifest, metrics),
        *_use(manifest, metrics),
        *_scores(metrics["eval"]),
        *_recipe(manifest),
        *_licence(licence),
    ]
    facts.write_text(checkpoint / CARD, _sealed("\n\n".join(blocks) + "\n"))


def is_unedited(card: Path) -> bool:
    text = card.read_text("utf-8", "replace")
    return text == _sealed(text[: -len(_sealed(""))])


def _sealed(body: str) -> str:
    return body + _SEAL.format(hashlib.sha256(body.encode()).hexdigest()[:16])


def _front_matter(manifest: Json, licence: Licence) -> Json:
    ids = list(filter(_IDENTIFIER.fullmatch, licence.ids))
    keys = {
        "license": ids[0] if len(ids) == 1 else ids,
        "license_name": licence.name if _IDENTIFIER.fullmatch(licence.name or "") else None,
        "license_link": licence.link and _address(licence.link),
        "tags": ["quantized", manifest["export"]],
    }
    if manifest["source"]["revision"]:
        keys |= {"base_model": manifest["source"]["model"], "base_model_relation": "quantized"}
    return {key: value for key, value in keys.items() if value}


def _overview(manifest: Json, metrics: Json) -> Iterator[str]:
    name, revision = _text(facts.model_name(manifest)), manifest["source"]["revision"]
    yield f"# Quantized {name}: {_text(manifest['recipe_name'])}"
    yield (
        f"This is {name}{f' at revision {_text(revision)}' if revision else ''}, in the {_text(manifest['export'])} "
        f"format. Its weights take {size(metrics['output_bytes'])} in place of {size(metrics['source_bytes'])}: "
        f"{metrics['bits_per_weight']:.2f} bits a weight. manifest.json says how it was made, and validation.json "
        "how it was checked."
    )


def _use(manifest: Json, metrics: Json) -> Iterator[str]:
    yield "## Use"
    if command := facts.serve_command(manifest, metrics, "."):
        yield from ("In this folder:", _fenced("sh", command))
    if metrics["serving"]:
        yield "These verdicts come from each engine's rules. No engine was run on this checkpoint."
        yield _table(("engine", "serves it", "details"), facts.serving_rows(metrics["serving"]))
    yield "To check it in Python, with the `quantize` package:"
    yield _fenced("python", f"model = {facts.load_call(manifest, '.')}")


def _scores(result: Json | None) -> Iterator[str]:
    yield "## Scores"
    if not result:
        yield "It has not been scored."
        return
    yield (
        f"Against the source, on {_text(facts.scoring_text(result))}. KL is the divergence of the next token's "
        "distribution from the source's, in nats. These are no benchmark of any task."
    )
    yield _table(facts.SCORE_HEADER, facts.score_rows(result["scores"]))
    if result["fixtures"]:
        yield f"Short prompts, as a smoke test: {_text(facts.fixture_tally(result['fixtures']))}."
    yield from (f"Note: {_text(warning)}" for warning in result["warnings"])


def _recipe(manifest: Json) -> Iterator[str]:
    yield "## Recipe"
    yield _fenced("yaml", facts.as_yaml(facts.recipe(manifest)))
    schemes = Counter(module["scheme"] for module in manifest["modules"].values())
    yield f"Matrices: {_text(', '.join(f'{count:,} {scheme}' for scheme, count in schemes.most_common()))}."
    if calibration := manifest["calibration"]:
        tasks = (f"{_text(name)} ({task['tokens']['used']:,})" for name, task in calibration["tasks"].items())
        yield f"Calibrated on these tasks (tokens): {', '.join(tasks)}."
    else:
        yield "It needed no calibration data."


def _licence(licence: Licence) -> Iterator[str]:
    yield "## Licence"
    stated = licence.name or ", ".join(licence.ids)
    links = [f"[{_text(file)}]({quote(file, errors='replace')})" for file in licence.files]
    if licence.link and licence.link not in licence.files:
        links.append(f"[{_text(licence.link)}]({_address(licence.link)})")
    if not stated and not links:
        yield "No licence was found in the source's card or files. Ask its owner before you share this checkpoint."
        return
    opening = f"The source's licence is {_text(stated)}." if stated else "The source has a licence of its own."
    yield f"{opening} These weights derive from the source's." + (f" See {', '.join(links)}." if links else "")


def _address(link: str) -> str:
    return quote(link, safe=":/?=&#%+", errors="replace")


def _text(text: object) -> str:
    """Markdown that reads as `text`, anywhere but at the start of a line."""
    return _MARKUP.sub(r"\\\g<0>", one_line(text))


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *([_text(cell) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _fenced(language: str, code: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", code))])
    return f"{fence}{language}\n{code}\n{fence}"
