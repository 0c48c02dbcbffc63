"""Several checkpoints of one source, scored on the same tokens, with the first set against each of the others."""

import math
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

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
from quantize.runs.scoring.counterparts import other_model_warning, require_same_tokens
from quantize.runs.scoring.evaluating import Evaluation, overlap_warnings, prepare_evaluation
from quantize.runs.scoring.subjects import find_source, open_intact, require_same_model, run_around, source_warnings
from quantize.runs.workspace.batches import load_tokens
from quantize.source.identity import identity
from quantize.source.weights import Weights

YES, NO, TOO_FEW, ANOTHER_MODEL = "yes", "no", "too few tokens", "another model"


@dataclass(frozen=True)
class _Entrant:
    name: str
    checkpoint: Checkpoint
    manifest: Json | None

    @property
    def weights(self) -> Weights:
        return self.checkpoint.weights


def contest(paths: Sequence[str], settings: ScoringSettings) -> Json:
    """Nothing is written into the checkpoints or their runs. The source is run once."""
    _check_settings(settings)
    entrants = [_Entrant(path, *open_intact(path)) for path in paths]
    source = find_source(paths[0], settings, entrants[0].manifest)
    for one in entrants:
        require_same_model(source, one.weights, one.name)
        require_same_tokens(source, one.weights, one.name, settings.trust_remote_code)
    encoder = data.Encoder(source.files.folder(), trust_remote_code=settings.trust_remote_code)
    evaluation = prepare_evaluation(settings, source, encoder)
    warnings = [*evaluation.warnings, *(warning for one in entrants for warning in _doubts(one, evaluation))]
    strangers = {entrant.name: other_model_warning(source, entrant.weights, entrant.name) for entrant in entrants}
    warnings += filter(None, strangers.values())
    with tempfile.TemporaryDirectory(prefix="quantize-compare-") as scratch:
        tables = [_measure(one, evaluation, Path(scratch)) for one in entrants]
    return {
        "model": source.files.name,
        "entrants_id": digest([identity(source), *(identity(entrant.weights) for entrant in entrants), paths]),
        "settings": settings.eval.model_dump(mode="json", include={"data", "samples", "seq_len", "tokens"}),
        "data": evaluation.samples.record,
        "scored": scored_tokens(evaluation.samples),
        "checkpoints": [
            _described(one) | {"scores": summarise(own)} for one, own in zip(entrants, tables, strict=True)
        ],
        "pairs": [
            {"ours": paths[0], "theirs": path}
            | judge(kl_by_sample(tables[0]), kl_by_sample(theirs))
            | ({"verdict": ANOTHER_MODEL, "tokens_needed": None} if strangers[paths[0]] or strangers[path] else {})
            for path, theirs in zip(paths[1:], tables[1:], strict=True)
        ],
        "warnings": warnings,
    }


def judge(ours: tuple[list[float], list[int]], theirs: tuple[list[float], list[int]]) -> Json:
    """Is ours closer to the source? Each is its samples' sums of KL, and their tokens."""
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
    given = {
        **{"eval=none": not options.enabled, "eval.max_kl": options.max_kl, "eval.tasks": options.tasks},
        **{"eval.prompts": options.prompts, "keep_source=false": not settings.keep_source},
    }
    if key := next((key for key, value in given.items() if value), None):
        raise QuantizeError(f"`quantize compare` does not take {key}. Leave it out, or give it to `quantize eval`.")
    if launched_ranks() > 1:
        raise QuantizeError("`quantize compare` runs as one process. Start it without a launcher.")


def _doubts(entrant: _Entrant, evaluation: Evaluation) -> Iterator[str]:
    """What bears on how far its scores can be trusted. A checkpoint that does not fit its architecture is refused."""
    weights, name = entrant.weights, entrant.name
    unused = MetaModel(weights, trust_remote_code=evaluation.trust_remote_code).unused_tensors()
    # AutoGPTQ gives every layer a bias, of zeros where the model has none.
    if extra := [one for one in unused if one not in evaluation.source.tensors and weights.tensors[one].read().any()]:
        yield f"{name} holds {some(condense(extra), 3)}, which the model has no place for. Its scores ignore that."
    yield from source_warnings(evaluation.source, entrant.manifest, name)
    calibration = load_tokens(run) if (run := run_around(weights.files)) else None
    for warning in (*overlap_warnings(calibration, evaluation.samples), *requantizing_warnings(weights)):
        yield f"{name}: {warning}"


def _measure(entrant: _Entrant, evaluation: Evaluation, scratch: Path) -> Tables:
    log.info("Scoring %s", entrant.name)
    store = partial(ActivationStore, evaluation.activation_limit // 2, scratch)
    models, device = (evaluation.source, entrant.weights), evaluation.device
    try:
        return measure(*models, evaluation.samples, device, evaluation.trust_remote_code, store, scratch / "source")
    except ValueError as error:  # as `Packed.load` raises
        raise CheckError(f"{entrant.name} cannot be decoded: {error}. `quantize verify` names the module.") from error


def _described(entrant: _Entrant) -> Json:
    weights = entrant.weights
    schemes = Counter(module.scheme for module in weights.packed.values())
    rounded = {"weights": True, "activations": any(one.inputs for one in schemes), "KV cache": bool(weights.kv_scales)}
    return {
        "name": entrant.name,
        "format": entrant.checkpoint.export.name,
        "schemes": list(dict.fromkeys(scheme.label for scheme, _ in schemes.most_common())),
        "rounds": [what for what, is_rounded in rounded.items() if is_rounded],
        "size_bytes": sum(weights.files.sizes[shard] for shard in weights.shards),
    }
