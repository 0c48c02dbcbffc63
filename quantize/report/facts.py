"""What the summary, the report and the card all say of a run, as plain text."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import yaml

from quantize.config.recipe import UNCORRECTED, Recipe
from quantize.evaluation.fixture_prompts import FIXTURES
from quantize.jsonfile import Json
from quantize.records.manifest import Manifest
from quantize.records.metrics import Metrics, OverallScores, Scores, Scoring
from quantize.report import agreement
from quantize.report.terminal import counted, figure

KL_COLUMNS = ("KL (nats)", "std. error (nats)")
AGREEMENT_COLUMN = "same next token"
_PERPLEXITY_COLUMNS = ("perplexity", "source's perplexity")
SCORE_HEADER = ("text", "tokens", *KL_COLUMNS, "KL, 99th percentile (nats)", AGREEMENT_COLUMN, *_PERPLEXITY_COLUMNS)
FLATTERED = "so the scores flatter the result"  # in the warning about text that was both calibrated and scored on
_VERDICT_WORDS = {"regression": "only the source passes", "source_fails_too": "the source fails too"}
_MOST_DECIMALS = 8
_CALIBRATOR_OPTIONS = {"awq", "gptq", "sinq"}


def model_name(manifest: Manifest) -> str:
    """Return a hub id, or a folder's name without the path to it."""
    name = manifest.source.model
    return PurePath(name).name if PurePath(name).is_absolute() else name


def hub_repository(manifest: Manifest) -> str | None:
    """Return the id of the source's repository, of which the source may be one file. A local model has none."""
    return "/".join(manifest.source.model.split("/")[:2]) if manifest.source.revision else None


def load_call(manifest: Manifest, where: str) -> str:
    return f"quantize.load({where!r}{', into=model' if manifest.is_custom else ''})"


def in_transformers(manifest: Manifest, metrics: Metrics) -> str:
    """Say whether stock transformers loads the checkpoint, or else which export it would. Empty if that is unknown."""
    if not (stock := metrics.transformers):
        return ""
    if stock.loads:
        needs = ", if compressed-tensors is installed" if manifest.export == "compressed_tensors" else ""
        return f"Stock transformers loads it with from_pretrained{needs}."
    refused = "Stock transformers cannot load this checkpoint"
    if not stock.instead:
        return f"{refused}, nor any export of this model with all its layers quantized."
    recipes = " or ".join(f"recipe={name}" for name in stock.instead)
    return f"{refused}. It loads this model's compressed_tensors export, from {recipes}."


def matrix_tally(manifest: Manifest) -> str:
    """Count the matrices by scheme and by the calibrator that made them, which after a fallback is not the recipe's."""
    kinds = Counter((module.scheme, module.calibrator) for module in manifest.modules.values())
    return ", ".join(f"{count:,} {scheme} by {calibrator}" for (scheme, calibrator), count in kinds.most_common())


def tuning(manifest: Manifest) -> str:
    """Say what `recipe.tune` did. Empty if it was off."""
    if not (done := manifest.tuning):
        return ""
    start, held_out = f"on {done.tokens:,} tokens", f"on {done.held_out_tokens:,} held-out tokens"
    if not done.kept_tokens:
        return f"{start}, and undone: no state had less KL than the fit's {nats(done.start_kl)} {held_out}"
    kept = f", by the state after {done.kept_tokens:,}" if done.kept_tokens < done.tokens else ""
    return f"{start}: KL went from {nats(done.start_kl)} to {nats(done.kept_kl)} {held_out}{kept}"


def score_rows(scores: OverallScores) -> list[list[str]]:
    tasks = scores.tasks if len(scores.tasks) > 1 else {}
    return [[name, *_score_cells(row)] for name, row in (*tasks.items(), ("all", scores))]


def score_table(scoring: Scoring) -> tuple[Sequence[str], list[list[str]]]:
    """Return the header and the rows of a result's scores, whichever kind of model they are of."""
    if scoring.agreement:
        return agreement.header(scoring.agreement), agreement.rows(scoring.agreement)
    return SCORE_HEADER, score_rows(scoring.scores)


def _score_cells(row: Scores) -> list[str]:
    kl = [figure(row.kl, ".4f"), figure(row.kl_stderr, ".4f"), figure(row.kl_p99, ".3f")]
    perplexities = [figure(row.perplexity, ",.2f"), figure(row.source_perplexity, ",.2f")]
    return [f"{row.tokens:,}", *kl, figure(row.top1_agreement, ".1%"), *perplexities]


def scoring_text(scoring: Scoring) -> str:
    text = describe_text(scoring.settings.data, scoring.scored, scoring.scores.tokens)
    if scoring.images is None:
        return text
    return f"{text}, with {counted(scoring.images, 'image') if scoring.images else 'no images'}"


def describe_text(data: str | None, scored: Mapping[str, str], tokens: int) -> str:
    """Say how many tokens were scored, of which text, and whose they were."""
    text = f"{tokens:,} tokens of {(PurePath(data).name or data) if data else 'the built-in scoring text'}"
    if "assistant" not in scored.values():
        return text
    return f"{text}, the assistant's only{' in conversations' if 'all' in scored.values() else ''}"


def kl_verdict(scoring: Scoring) -> str:
    """Return a sentence on the KL, and on eval.max_kl if that was set."""
    if scoring.agreement:
        return agreement.headline(scoring.agreement)
    kl, limit = scoring.scores.kl, scoring.max_kl
    measured = "KL could not be measured" if kl is None else f"KL is {kl:.4g} nats"
    if not limit:
        return f"{measured}."
    relation = "within" if limit.passed else "so it is not within" if kl is None else "above"
    return f"{measured}, {relation} eval.max_kl={limit.limit}."


def decimals(*values: float | None) -> int:
    """Return four decimal places, or as many more as keep each of the values from being shown as zero."""
    needed = (math.ceil(-math.log10(abs(value))) for value in values if value)
    return min(max([4, *needed]), _MOST_DECIMALS)


def nats(value: float) -> str:
    return f"{value:.{decimals(value)}f}"


def verdict_words(verdict: str) -> str:
    return _VERDICT_WORDS.get(verdict, verdict)


def fixture_tally(verdicts: Mapping[str, str]) -> str:
    """Count the test prompts that pass, name those that only the source passes, and count those that both fail."""
    counts, titles = Counter(verdicts.values()), {fixture.id: fixture.title for fixture in FIXTURES}
    parts = [f"{counts['passed']} of {len(verdicts)} passed"]
    if broken := [titles.get(name, name) for name, verdict in verdicts.items() if verdict == "regression"]:
        parts.append(f"{len(broken)} that only the source passes ({', '.join(broken)})")
    if counts["source_fails_too"]:
        parts.append(f"{counts['source_fails_too']} that the source fails too")
    return "; ".join(parts)


def recipe(manifest: Manifest) -> Json:
    """Return the recipe as it ran, without the keys that had no say. It is valid as a recipe file."""
    whole: Json = manifest.recipe.as_json() | {"export": manifest.export}
    rules = {name: dict(filter(_has_a_say, rule.items())) for name, rule in whole.pop("rules").items()}
    used = {name for holder in (whole, *rules.values()) for name in holder.get("calibrator", ())}
    idle = {"demo_model", *UNCORRECTED, *(_CALIBRATOR_OPTIONS - used)}
    if not (whole.get("bits") or whole.get("size")):
        idle.add("ladder")
    shown = {key: value for key, value in whole.items() if key not in idle and value not in (None, "")}
    unusual = {
        key: whole[key] for key in UNCORRECTED if key in whole and whole[key] != Recipe.model_fields[key].default
    }
    return shown | unusual | {"rules": rules}


def _has_a_say(setting: tuple[str, object]) -> bool:
    return setting == ("symmetric", False) or (bool(setting[1]) and setting != ("part", "text"))


class _Dumper(yaml.SafeDumper):
    """Writes lists on one line, and mappings as blocks, as in the shipped recipes."""

    def represent_sequence(self, tag: str, sequence: Any, flow_style: bool | None = None) -> yaml.SequenceNode:
        return super().represent_sequence(tag, sequence, flow_style=True)


def as_yaml(content: Json) -> str:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=120).rstrip("\n")


def duration(seconds: float) -> str:
    """Format a measured time, in the two largest units that it has."""
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes} min {rest} s" if minutes else f"{rest} s"
    return f"{minutes // 60} h {minutes % 60} min"
