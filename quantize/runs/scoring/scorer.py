"""Scores one checkpoint against its source: KL, fixtures, the traced loss, and the user's prompts and tasks."""

import gc
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

from quantize import data, heap
from quantize.config.settings import EvalSettings, ScoringSettings
from quantize.config.text import user_path
from quantize.data.prompts import Prompt, read_prompts
from quantize.data.sampling.answers import choose_tokens, scored_tokens
from quantize.engine.compute import Compute
from quantize.engine.following import Follower
from quantize.engine.logits import ModelPass
from quantize.engine.ranks import ALONE, Communicator
from quantize.engine.store.activations import ActivationStore
from quantize.errors import QuantizeError
from quantize.evaluation.agreement import Retrieval
from quantize.evaluation.attribution import TracedText
from quantize.evaluation.fixture_prompts import FIXTURES
from quantize.evaluation.fixtures import answer_fixtures, judge_fixtures
from quantize.evaluation.generation import TextGenerator
from quantize.evaluation.requantizing import requantizing_warnings
from quantize.evaluation.scores import measure, start_pass, summarise
from quantize.evaluation.tasks import Tasks
from quantize.evaluation.user_prompts import answer_prompts
from quantize.jsonfile import Json
from quantize.lending import is_lent
from quantize.records.files import read_manifest
from quantize.records.metrics import Scores, Scoring
from quantize.report.facts import FLATTERED
from quantize.runs.scoring.answering import LongAnswering
from quantize.runs.scoring.tracing import trace_losses
from quantize.runs.workspace import machine
from quantize.runs.workspace.batches import check_fit, check_prompts
from quantize.runs.workspace.shared_results import Shared
from quantize.source.heads import refuse_next_token_scores, require_next_token_head
from quantize.source.identity import identity
from quantize.source.readout import find_readout
from quantize.source.weights import Weights

_TOO_MUCH_OVERLAP = 0.05
_STORES = 3  # of activations: one for each of the two models, and the tape for tracing
_FOLLOWERS_PART = 8  # a follower may take one in this many of the bytes that a calibration may


@dataclass(frozen=True)
class Scorer:
    """Holds all that scoring needs, which is gathered before any expensive work."""

    settings: ScoringSettings
    source: Weights
    encoder: data.Encoder
    samples: data.Samples
    warnings: tuple[str, ...]
    device: torch.device
    activation_limit: int
    prompts: tuple[Prompt, ...]
    tasks: Tasks | None
    retrieval: Retrieval | None  # what an embedder or a reranker is asked
    shared: Shared = field(default_factory=Shared)
    scratch: Path | None = None
    reference: ModelPass | None = None  # the source's pass, if a follower has started it

    def after(self, calibration: data.Samples | None) -> "Scorer":
        """Return a scorer that warns if its text overlaps the calibration's."""
        return replace(self, warnings=(*self.warnings, *overlap_warnings(calibration, self.samples)))

    def follower(self, ranks: Communicator) -> Follower | None:
        """Return what runs the source's pass beside a calibration, or None if a sweep has its outputs already."""
        _, memo = self._shared_under(ranks)
        if self.retrieval or (memo and all(ranks.gather(memo.is_dir()))):
            return None
        # The calibration has all of a limit that the user has set. The default limit leaves room beside it.
        limit = self.activation_limit // _FOLLOWERS_PART if self.settings.memory_limit is None else 0
        store, trust = partial(ActivationStore, limit, self.scratch), self.settings.trust_remote_code
        start = partial(start_pass, self.source, self.samples, self.device, trust, store, memo, ranks)
        return Follower(self.source, start, ranks, machine.host_limit() // _FOLLOWERS_PART)

    def run(self, quantized: Weights, ranks: Communicator = ALONE) -> tuple[Scoring, Json]:
        """Return the result, and the keys that validation.json gains. All ranks score, and rank 0 does the rest."""
        if self.retrieval:
            return self._agreement(self.retrieval, quantized, ranks), {}
        with closing(self._store()) as tape:
            return self._run(quantized, ranks, tape)

    def _store(self) -> ActivationStore:
        return ActivationStore(self.activation_limit // _STORES, self.scratch)

    def _agreement(self, retrieval: Retrieval, quantized: Weights, ranks: Communicator) -> Scoring:
        compute, trust = Compute(self.device), self.settings.trust_remote_code
        start = partial(ModelPass, compute=compute, trust_remote_code=trust, store=self._store, ranks=ranks)
        agreement = retrieval.measure(self.source, quantized, start, ranks)
        scores = dict.fromkeys(Scores.model_fields) | {"tokens": retrieval.tokens, "tasks": {}, "positions": []}
        result = {"scored": {}, "scores": scores, "fixtures": {}, "agreement": agreement}
        warnings = [*self.warnings, *requantizing_warnings(quantized, read_manifest(quantized.files))]
        return Scoring.model_validate(self._asked(images=0) | result | {"warnings": warnings})

    def _asked(self, images: int) -> Json:
        """Return the keys of a result that say what was scored."""
        takes_images = any(matrix.part == "vision" for matrix in self.source.matrices.values())
        settings = self.settings.eval.model_dump(mode="json", exclude={"max_kl"})
        return {"settings": settings, "data": self.samples.record, "images": images if takes_images else None}

    def _run(self, quantized: Weights, ranks: Communicator, tape: ActivationStore) -> tuple[Scoring, Json]:
        source, samples, device = self.source, self.samples, self.device
        options, trust = self.settings.eval, self.settings.trust_remote_code
        warnings = [*self.warnings, *requantizing_warnings(quantized, read_manifest(quantized.files))]
        model, memo = self._shared_under(ranks)
        traced = TracedText(source, samples, tape) if options.losses and ranks.is_main else None
        kept = traced.outputs if traced and ranks.size == 1 else None  # other ranks have most of the samples
        tables = measure(source, quantized, samples, device, trust, self._store, memo, ranks, self.reference, kept)
        scores = summarise(tables)
        if scores["kl"] is None:
            warnings.append("The scores are not finite: the checkpoint or its source gives NaN or infinite logits.")

        generation: Json = {}
        if options.fixtures and (needed := machine.bytes_to_hold(source)) > machine.free_memory(device):
            size = f"{needed / 1e9:,.0f} GB"
            warnings.append(f"The test prompts were skipped: they hold the whole source in memory ({size}).")
        elif options.fixtures and ranks.is_main:
            generation = self._fixtures(quantized, model)
            gc.collect()  # hooks tie a model in cycles
            heap.trim()

        result = self._asked(sum(task["images"] for task in samples.record["tasks"].values())) | {
            "scored": scored_tokens(samples),
            "scores": scores,
            "fixtures": {entry["id"]: entry["verdict"] for entry in generation.get("generation", ())},
            "warnings": warnings,
        }
        if traced and scores["kl"]:
            try:
                result["losses"] = trace_losses(source, quantized, traced, self.settings)
            except Exception as error:  # not every model's code has gradients, and the scores stand without
                warnings.append(f"The KL was not traced to its causes ({type(error).__name__}: {error}).")
        if scores["kl"] is not None and ranks.is_main:
            answering = LongAnswering(self.settings, source, self.encoder, device)
            result["long_answers"], skipped = answering.run(quantized, self.shared, model)
            warnings += skipped
        if self.prompts and ranks.is_main:
            load = partial(TextGenerator, encoder=self.encoder, device=device, trust_remote_code=trust)
            result["prompts"] = answer_prompts(source, quantized, self.prompts, self.encoder, options.new_tokens, load)
        if self.tasks and ranks.is_main:
            result["task_scores"] = self.tasks.run(source, quantized, self.encoder, device, trust)
        return Scoring.model_validate(result).judged(options.max_kl), generation

    def _shared_under(self, ranks: Communicator) -> tuple[object, Path | None]:
        """Return what identifies the source among a sweep's results, and the folder for this rank's outputs of it."""
        trust, record = self.settings.trust_remote_code, self.samples.record
        model = [identity(self.source), self.device.type, trust] if self.shared.folder else None
        return model, self.shared.path(
            "reference", [model, record["sha256"], [*record["tasks"]], ranks.rank, ranks.size]
        )

    def _fixtures(self, quantized: Weights, model: object) -> Json:
        """Ask the checkpoint, and then the source, which `model` identifies, whatever the checkpoint has failed."""
        trust = self.settings.trust_remote_code
        ask = partial(answer_fixtures, encoder=self.encoder, device=self.device, trust_remote_code=trust)
        ours = ask("Running the test prompts", quantized, FIXTURES)
        failed = [fixture for fixture in FIXTURES if not ours[fixture.id]["passed"]]
        known = self.shared.get("fixtures", model) or {}
        if unasked := [fixture for fixture in failed if fixture.id not in known]:
            unasked = list(FIXTURES) if self.shared.folder else unasked  # so that no other run reads it again
            known |= ask("Trying the failed test prompts on the source", self.source, unasked)
            self.shared.put("fixtures", model, known)
        return judge_fixtures(ours, {fixture.id: known[fixture.id] for fixture in failed})


def prepare_scorer(
    settings: ScoringSettings, source: Weights, encoder: data.Encoder, ranks: Communicator = ALONE
) -> Scorer:
    options, device = settings.eval, machine.pick_device(settings.device)
    refuse_next_token_scores(options, source)
    if not (readout := find_readout(source)):
        require_next_token_head(source, "Scoring")
    require_scoring_files(options)
    draw = partial(data.scoring, options.data, encoder, samples=options.samples, seq_len=options.seq_len)
    samples = choose_tokens(ranks.share(draw() if ranks.is_main else None), "all" if readout else options.tokens)
    check_fit(source, samples, "eval.seq_len")
    warnings = list(samples.warnings)
    prompts = tuple(read_prompts(options.prompts, encoder, warnings)) if options.prompts else ()
    check_prompts(source, prompts, options.new_tokens, "eval.new_tokens")
    if prompts or options.tasks:
        machine.require_memory_for(source, device, "eval.tasks" if options.tasks else "eval.prompts")
    tasks = Tasks(options.tasks, options.limit) if options.tasks else None
    limit = machine.activation_limit(settings, device)
    retrieval = Retrieval.of(readout, samples, encoder) if readout else None
    return Scorer(settings, source, encoder, samples, tuple(warnings), device, limit, prompts, tasks, retrieval)


def require_scoring_files(options: EvalSettings) -> None:
    if options.data and not is_lent(options.data) and not user_path(options.data).exists():
        raise QuantizeError(f"eval.data={options.data} does not exist. Give a file, a folder or a data .yaml.")
    if options.prompts and not user_path(options.prompts).exists():
        raise QuantizeError(f"eval.prompts={options.prompts} does not exist. Give a file with a prompt in each row.")


def overlap_warnings(calibration: data.Samples | None, scoring: data.Samples) -> Iterator[str]:
    if calibration and (share := data.overlap(calibration, scoring)) > _TOO_MUCH_OVERLAP:
        yield f"{share:.0%} of the scoring text is also calibration text, {FLATTERED}."
