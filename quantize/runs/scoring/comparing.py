"""Scores several checkpoints of one source on the same tokens, and sets the first against each of the others."""

import math
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from calibrators.products import products_of
from quantize import data
from quantize.config.settings import ScoringSettings
from quantize.data.sampling.answers import scored_tokens
from quantize.engine.model.meta_model import MetaModel
from quantize.engine.ranks import launched_ranks
from quantize.engine.store.activations import ActivationStore
from quantize.errors import CheckError, QuantizeError, some
from quantize.evaluation.paired import FEWEST_SAMPLES, difference
from quantize.evaluation.requantizing import requantizing_warnings
from quantize.evaluation.scores import Tables, kl_by_sample, measure, summarise
from quantize.formats.base import Checkpoint
from quantize.jsonfile import Json, digest
from quantize.module_names import condense
from quantize.progress import log
from quantize.records.integrity import open_intact
from quantize.records.manifest import Manifest
from quantize.runs.scoring import subjects
from quantize.runs.scoring.scorer import Scorer, overlap_warnings, prepare_scorer
from quantize.runs.workspace.batches import load_tokens
from quantize.source.heads import require_next_token_head
from quantize.source.identity import identity
from quantize.source.weights import Weights

YES, NO, TOO_FEW, ANOTHER_MODEL = "yes", "no", "too few tokens", "another model"


@products_of()
def score_together(paths: Sequence[str], settings: ScoringSettings) -> Json:
    """Score the checkpoints with one pass through the source. Nothing is written into them or their runs."""
    _check_settings(settings)
    opened = {path: open_intact(path) for path in paths}
    weights = {path: checkpoint.weights for path, (checkpoint, _) in opened.items()}
    first, trust_remote_code = paths[0], settings.trust_remote_code
    source = subjects.find_source(first, settings, opened[first][1])
    require_next_token_head(source, "Scoring checkpoints together")
    for path in opened:
        subjects.require_same_model(source, weights[path], path, trust_remote_code)
    scorer = prepare_scorer(settings, source, data.Encoder(source.files.folder(), trust_remote_code=trust_remote_code))
    doubts = [doubt for path in opened for doubt in _doubts(path, weights[path], opened[path][1], scorer)]
    other_models = {path: subjects.other_model_warning(source, weights[path], path, opened[path][1]) for path in opened}
    with tempfile.TemporaryDirectory(prefix="quantize-compare-") as scratch:
        tables = {path: _measure(path, weights[path], scorer, Path(scratch)) for path in opened}
    verdicts = []
    for path in paths[1:]:
        verdict = {"ours": first, "theirs": path} | judge(kl_by_sample(tables[first]), kl_by_sample(tables[path]))
        if other_models[first] or other_models[path]:
            verdict |= {"verdict": ANOTHER_MODEL, "tokens_needed": None}
        verdicts.append(verdict)
    return {
        "model": source.files.name,
        "entrants_id": digest([identity(source), *(identity(weights[path]) for path in paths), paths]),
        "settings": settings.eval.model_dump(mode="json", include={"data", "samples", "seq_len", "tokens"}),
        "data": scorer.samples.record,
        "scored": scored_tokens(scorer.samples),
        "checkpoints": [_described(path, opened[path][0], tables[path]) for path in paths],
        "pairs": verdicts,
        "warnings": [*scorer.warnings, *doubts, *filter(None, other_models.values())],
    }


def judge(ours: tuple[list[float], list[int]], theirs: tuple[list[float], list[int]]) -> Json:
    """Say whether ours is closer to the source. Each argument holds its samples' sums of KL, and their token counts."""
    gap, sizes = difference(ours[0], theirs[0], ours[1]), ours[1]
    verdict, needed = TOO_FEW, None
    if gap["mean"] is None:  # One of them gives NaN.
        verdict = YES if all(map(math.isfinite, ours[0])) else NO
    elif ours == theirs:
        verdict = NO
    elif gap["low"] is None:
        needed = math.ceil(sum(sizes) * FEWEST_SAMPLES / len(sizes))
    elif gap["high"] < 0 or gap["low"] > 0:
        verdict = YES if gap["high"] < 0 else NO
    elif gap["mean"]:
        # An interval narrows with the root of the tokens. Twice the bare need gives about four chances in five.
        needed = math.ceil(2 * sum(sizes) * ((gap["high"] - gap["mean"]) / gap["mean"]) ** 2)
    return {"kl_difference": gap, "verdict": verdict, "tokens_needed": needed}


def _check_settings(settings: ScoringSettings) -> None:
    options = settings.eval
    given: Json = {"eval=none": not options.enabled, "eval.max_kl": options.max_kl, "eval.tasks": options.tasks}
    given |= {"eval.prompts": options.prompts, "keep_source=false": not settings.keep_source}
    given["eval.long_answers"] = options.long_answers is True
    if key := next((key for key, value in given.items() if value), None):
        raise QuantizeError(f"`quantize compare` does not take {key}. Leave it out, or give it to `quantize eval`.")
    if launched_ranks() > 1:
        raise QuantizeError("`quantize compare` runs as one process. Start it without a launcher.")


def _doubts(path: str, weights: Weights, manifest: Manifest | None, scorer: Scorer) -> Iterator[str]:
    """Yield what bears on how far a checkpoint's scores can be trusted. Raise if it does not fit its architecture."""
    unused = MetaModel(weights, trust_remote_code=scorer.settings.trust_remote_code).unused_tensors()
    # AutoGPTQ gives every layer a bias, of zeros where the model has none.
    if extra := [name for name in unused if name not in scorer.source.tensors and weights.tensors[name].read().any()]:
        yield f"{path} holds {some(condense(extra), 3)}, which the model has no place for. Its scores ignore that."
    yield from subjects.source_warnings(scorer.source, manifest, path)
    calibration = load_tokens(run) if (run := subjects.run_around(weights.files)) else None
    for warning in (*overlap_warnings(calibration, scorer.samples), *requantizing_warnings(weights, manifest)):
        yield f"{path}: {warning}"


def _measure(path: str, weights: Weights, scorer: Scorer, scratch: Path) -> Tables:
    log.info("Scoring %s", path)
    store, memo = partial(ActivationStore, scorer.activation_limit // 2, scratch), scratch / "source"
    trust_remote_code = scorer.settings.trust_remote_code
    try:
        return measure(scorer.source, weights, scorer.samples, scorer.device, trust_remote_code, store, memo)
    except ValueError as error:  # as `Packed.load` raises
        raise CheckError(f"{path} cannot be decoded: {error}. `quantize verify` names the module.") from error


def _described(path: str, checkpoint: Checkpoint, tables: Tables) -> Json:
    weights = checkpoint.weights
    schemes = Counter(module.scheme for module in weights.packed.values())
    rounded = {"weights": True, "activations": any(scheme.inputs for scheme in schemes), "KV cache": weights.kv_scales}
    return {
        "name": path,
        "format": checkpoint.format.name,
        "schemes": list(dict.fromkeys(scheme.label for scheme, _ in schemes.most_common())),
        "rounds": [what for what, is_rounded in rounded.items() if is_rounded],
        "size_bytes": sum(weights.files.sizes[shard] for shard in weights.shards),
        "scores": summarise(tables),
    }
