"""Estimates from headers what a run will take in memory and on disk."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from calibrators.registry import Chain
from quantize.config.settings import EvalSettings, Settings
from quantize.data.sampling.samples import TOKENS_PER_BATCH
from quantize.engine.attribution import ATTRIBUTED_TOKENS
from quantize.engine.cost.tuning import text_tokens, tuning_footprint
from quantize.engine.logits import LOGITS_AT_ONCE
from quantize.planning.plan import Plan
from quantize.source.matrices import Matrix, decoder_family, text_config
from quantize.source.tensors import nbytes

_LIBRARIES = 700 * 2**20
_MODELOPT = 200 * 2**20  # imported for its dump and its state
_BYTES_PER_MODULE = 8_000  # its records, its lines in the reports, and its ModelOpt quantizers
_FLOAT = 4
_BATCH_COPIES = 6  # of a batch at the layer's widest, within a layer
_SCORE_COPIES = 4  # of a batch's attention scores
_ROUTED_COPIES = 3  # of a batch for each expert
_LOGIT_COPIES = 8
_METHOD_BYTES_PER_WEIGHT = 20  # of a fused group that a method such as awq acts on
_CHECKPOINT_COPIES = 3  # the two latest saves, and the one that is being written


@dataclass(frozen=True)
class Footprint:
    """A footprint counts the bytes that a run takes at its peak."""

    memory: int  # of one process, until the checkpoint is written and verified
    scoring_memory: int  # 0 without scores
    disk: int  # in the run's folder
    download: int  # into the hub's cache


class _Sizes:
    """Holds the sizes of the largest layer, counted in values."""

    def __init__(self, plan: Plan) -> None:
        self.config, self.family = text_config(plan.source.config), decoder_family(plan.source.config)
        matrices = [matrix for matrix in plan.source.matrices.values() if len(matrix.shape) == 2]
        in_layers = [matrix for matrix in matrices if matrix.layer is not None and not matrix.is_lookup_table]
        tables = [matrix for matrix in matrices if matrix.role in ("embedding", "lm_head")]
        self.width = self.config.get("hidden_size") or max((m.shape[1] for m in tables), default=0)
        self.vocabulary = max((matrix.shape[0] for matrix in tables), default=0)
        self.head_bytes = max((nbytes(plan.source.tensors[matrix.tensor]) for matrix in tables), default=0)
        self.widest = max((max(matrix.shape) for matrix in in_layers), default=0)
        self.widest_input = max((matrix.shape[1] for matrix in in_layers), default=0)
        self.group = max(sum(math.prod(matrix.shape) for matrix in group) for group in plan.groups.values())

        def largest(size: Callable[[Matrix], int], chosen: Iterable[Matrix]) -> int:
            totals = Counter[int | None]()
            for matrix in chosen:
                totals[matrix.layer] += size(matrix)
            return max(totals.values(), default=0)

        dense = [matrix for matrix in in_layers if not matrix.expert]
        # Two experts are held: the one that is run, and the one that is being read.
        self.held = largest(lambda m: math.prod(m.shape), (m for m in in_layers if not m.expert or m.expert.index < 2))
        self.whole = largest(lambda matrix: math.prod(matrix.shape), in_layers)
        self.dense_input = max((matrix.shape[1] for matrix in dense), default=0)
        self.moments = largest(lambda matrix: matrix.shape[1] ** 2, {matrix.group: matrix for matrix in dense}.values())

    def forward(self, samples: int, length: int) -> int:
        """Count the values that one batch makes on its way through a layer."""
        copies = self.config.get("num_local_experts", 0) if self.family.copies_tokens else 0
        heads = (self.config.get("num_attention_heads") or 0) if self.family.has_eager_attention else 0
        scores = _SCORE_COPIES * samples * heads * length**2
        return max(samples * length * max(_BATCH_COPIES * self.widest, _ROUTED_COPIES * copies * self.width), scores)


def libraries(plan: Plan, settings: Settings) -> int:
    """Return the host's memory that imported code takes."""
    imports_modelopt = plan.export == "modelopt" and (settings.export.state or settings.export.summary)
    return _LIBRARIES + (_MODELOPT if imports_modelopt else 0)


def _streams(plan: Plan) -> int:
    return 2 if any(choice.chain.last.follows_source for choice in plan.distinct_choices) else 1


def _activations(plan: Plan, settings: Settings, sizes: _Sizes) -> tuple[int, int, int]:
    """Count the bytes of the hidden states of all streams, of all that a layer must keep, and of what it may cache."""
    element, streams = 2 if settings.compute_dtype == "bfloat16" else _FLOAT, _streams(plan)
    tokens = (settings.calib.samples or 0) * (settings.calib.seq_len or 1) if plan.needs_data else 0
    copy, is_moe = streams * tokens * sizes.width * element, plan.source.expert_blocks
    # The embeddings, and a layer's input and output; at a block of experts also its inputs, and sums in float32.
    kept = 3 * copy + (copy + _FLOAT * copy // element if is_moe else 0)
    if streams == 1:
        return copy, kept, copy if is_moe else 0
    return copy, kept + 3 * copy // 2, tokens * sizes.dense_input * element  # see passes/reuse.py


def share_not_cached(plan: Plan, settings: Settings, limit: float, ranks: int) -> float:
    """Return the share of the batches for which a layer has no room to cache anything."""
    _, kept, cached = _activations(plan, settings, _Sizes(plan))
    return min(max(1 - (limit * ranks - kept) / cached, 0), 1) if cached else 0


def estimate(plan: Plan, settings: Settings, limit: int, ranks: int = 1, with_fixtures: bool = True) -> Footprint:
    """Estimate a run in which activations may take `limit` bytes of memory."""
    chains, sizes, streams = {choice.chain for choice in plan.distinct_choices}, _Sizes(plan), _streams(plan)
    element = 2 if settings.compute_dtype == "bfloat16" else _FLOAT
    samples, length = settings.calib.samples or 0, settings.calib.seq_len or 1
    copy, kept, cached = _activations(plan, settings, sizes)
    activations = kept // ranks
    held, forward = min(activations + cached // ranks, limit), 0
    if plan.needs_data:
        batch = min(samples, settings.calib.batch_size or max(1, TOKENS_PER_BATCH // length))
        layers = 1 if settings.device == "cpu" else 2  # a GPU gets the next one meanwhile
        held, forward = held + layers * element * sizes.held, element * sizes.forward(batch, length)
    per_weight = max(max(c.last.bytes_per_weight, _METHOD_BYTES_PER_WEIGHT if c.methods else 0) for c in chains)
    base = libraries(plan, settings) + _BYTES_PER_MODULE * len(plan.choices)
    working = _FLOAT * _moments(chains, sizes, streams) + max(forward, sizes.group * per_weight)
    if settings.eval.enabled:  # the source is scored between layers, from their bytes, which the host holds
        scored, layer = _scoring_pass(plan, settings.eval, sizes)
        stored = sizes.held * plan.source_bytes // plan.parameters if settings.device == "cpu" else 0
        working = min(scored, limit) + stored + max(working, layer)
    memory = base + held + working

    disk, download = _disk_and_download(plan, settings, sizes)
    disk += _CHECKPOINT_COPIES * copy + ranks * max(activations - limit, 0)
    if plan.recipe.tune:
        tuning, tokens = tuning_footprint(plan, settings, ranks), sum(text_tokens(settings))
        # The source's pass holds what one stream of a calibration does, and then its head.
        stream = (7 if plan.source.expert_blocks else 3) * element * tokens * sizes.width // ranks
        head = element * sizes.vocabulary * sizes.width + _FLOAT * _LOGIT_COPIES * LOGITS_AT_ONCE
        source = min(stream, limit) + max(element * sizes.held + forward, head)
        memory = max(memory, base + source, base + min(tuning.held, limit) + tuning.working)
        disk += tuning.disk + ranks * max(max(stream, tuning.spilled) - limit, 0)
    scoring = _scores(plan, settings, sizes, limit)
    if with_fixtures:
        tracing = tracing_bytes(plan, settings.eval) if settings.eval.losses else 0
        scoring = max(scoring, tracing, _fixtures(plan, settings, sizes, limit))
    return Footprint(memory, base + scoring if settings.eval.enabled else 0, disk, download)


def bytes_beside_others(plan: Plan, settings: Settings) -> tuple[int, dict[str, int]]:
    """Count what a run holds while the other runs of its pass work, beyond activations.

    Returns the bytes that are its own, and by kind those of the moments that like runs share.
    """
    chains, sizes, streams = {choice.chain for choice in plan.distinct_choices}, _Sizes(plan), _streams(plan)
    own = _BYTES_PER_MODULE * len(plan.choices)
    if streams > 1 and plan.source.expert_blocks:  # it waits for the experts with its dense weights and its prior
        own += (2 if settings.compute_dtype == "bfloat16" else _FLOAT) * sizes.held + 2 * _FLOAT * sizes.width**2
    recorded = _recorded(chains, sizes, streams)
    return own, {kind: _FLOAT * values for kind, values in recorded.items()}


def _recorded(chains: set[Chain], sizes: _Sizes, streams: int) -> dict[str, int]:
    """Count by kind the values in the moments that are held for a whole layer."""
    recorded = {str(chain.rescaler): sizes.moments for chain in chains if chain.folds}
    if streams == 1 and any(chain.reads_moments and not chain.last.reads_diagonal for chain in chains):
        copies = 3 if any(chain.last.has_feedback for chain in chains) else 2  # fitted, held out, and a factor
        recorded["source"] = copies * sizes.moments
    return recorded


def _moments(chains: set[Chain], sizes: _Sizes, streams: int) -> int:
    """Count the values in the moments that are recorded for a whole layer, and in the solver's square matrices."""
    squares = max(max(chain.last.square_matrices, 1 if chain.methods else 0) for chain in chains)
    return sum(_recorded(chains, sizes, streams).values()) + squares * sizes.widest_input**2


def _disk_and_download(plan: Plan, settings: Settings, sizes: _Sizes) -> tuple[int, int]:
    """Count the bytes of weights in the run's folder and in the hub's cache. Quantized ones lie on the disk twice."""
    source, quantized = plan.source, [rule for rule in plan.rules if rule.scheme != "none"]
    disk = plan.output_bytes + sum(rule.nbytes for rule in quantized)
    if plan.export == "modelopt" and settings.export.state:  # it has a float for each NVFP4 block
        disk += sum(r.weights // 4 for r in quantized if r.scheme.startswith("nvfp4") and r.calibrator != "max")
    if plan.recipe.size:
        disk += 2 * (plan.recipe.size - plan.output_bytes)
    elif plan.recipe.bits:
        disk += 2 * int(sum(plan.recipe.bits * rule.weights / 8 - rule.nbytes for rule in quantized))
    download = source.files.missing_bytes(source.shards)
    if not download or settings.keep_source:
        return disk, download
    shard = max(source.files.sizes[file] for file in source.shards)
    window = 2 * sizes.whole * plan.source_bytes // plan.parameters + 3 * shard
    return disk + min(window, download) + sum(nbytes(source.stored[name]) for name in plan.unquantized_tensors), 0


def _scoring_pass(plan: Plan, options: EvalSettings, sizes: _Sizes) -> tuple[int, int]:
    """Count the bytes of one model's activations on the scoring text, and those of a layer that runs on a batch."""
    tokens, batch = options.samples * options.seq_len, min(options.samples, max(1, TOKENS_PER_BATCH // options.seq_len))
    activations = _FLOAT * tokens * sizes.width * (7 if plan.source.expert_blocks else 3)
    return activations, _FLOAT * (sizes.held + sizes.forward(batch, options.seq_len))


def _scores(plan: Plan, settings: Settings, sizes: _Sizes, limit: int) -> int:
    options, (activations, layer) = settings.eval, _scoring_pass(plan, settings.eval, sizes)
    tokens = options.samples * options.seq_len
    tape = _FLOAT * min(tokens, ATTRIBUTED_TOKENS) * sizes.width * plan.source.layers if options.losses else 0
    logits = _LOGIT_COPIES * min(tokens * sizes.vocabulary, LOGITS_AT_ONCE)
    # Both models share one head in float32, unless the checkpoint has quantized its own.
    is_shared = not any(plan.source.matrices[name].role in ("embedding", "lm_head") for name in plan.choices)
    heads = _FLOAT * sizes.vocabulary * sizes.width + (0 if is_shared else sizes.head_bytes)
    return min(2 * activations + tape, limit) + max(layer, heads + _FLOAT * logits)


def tracing_bytes(plan: Plan, options: EvalSettings) -> int:
    """Tracing holds the head in float32 and three copies of the logits, or a layer with its graph."""
    sizes, length = _Sizes(plan), min(options.seq_len, ATTRIBUTED_TOKENS)
    samples = min(options.samples, ATTRIBUTED_TOKENS // length)
    head = (sizes.width + 3 * samples * length) * sizes.vocabulary
    return _FLOAT * max(head, 2 * (sizes.held + sizes.forward(samples, length)))


def _fixtures(plan: Plan, settings: Settings, sizes: _Sizes, limit: int) -> int:
    """Fixtures hold a whole model, unless the source does not fit. On a CPU its experts are read when used."""
    options = settings.eval
    if not (options.fixtures or options.prompts or options.tasks) or 1.5 * plan.source.loaded_bytes > 2 * limit:
        return 0
    experts = sum(math.prod(matrix.shape) for block in plan.source.expert_blocks.values() for matrix in block)
    source = plan.source.loaded_bytes * (1 - experts / plan.parameters if settings.device == "cpu" else 1)
    return int(1.25 * max(source, plan.output_bytes)) + _FLOAT * (sizes.vocabulary * sizes.width + sizes.group)
