"""What a run will take in memory and on disk, estimated from headers."""

import math
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from quantize.config.settings import EvalSettings, Settings
from quantize.planning.plan import Plan
from quantize.planning.work import ATTRIBUTED_TOKENS
from quantize.source.matrices import Matrix, text_config
from quantize.source.table import COPIES_TOKENS, EAGER_ATTENTION
from quantize.source.tensors import nbytes

_LIBRARIES = 700 * 2**20
_MODELOPT = 200 * 2**20  # imported for its dump and its state
_BYTES_PER_MODULE = 8_000  # its records, its lines in the reports, and its ModelOpt quantizers
_FLOAT = 4
_BATCH = 2048  # tokens
_BATCH_COPIES = 6  # of a batch at the layer's widest, within a layer
_SCORE_COPIES = 4  # of a batch's attention scores
_ROUTED_COPIES = 3  # of a batch for each expert
_LOGIT_COPIES = 8
LOGITS_AT_ONCE = 2**23
_CHECKPOINT_COPIES = 3  # the layer that is safe, the one that is being made safe, and the one being written


@dataclass(frozen=True)
class Needs:
    """Bytes, at the peak."""

    memory: int  # of one process, until the checkpoint is written and verified
    scoring_memory: int  # 0 without scores
    disk: int  # in the run's folder
    download: int  # into the hub's cache


class _Sizes:
    """Of the largest layer, in values."""

    def __init__(self, plan: Plan) -> None:
        self.config = text_config(plan.source.config)
        matrices = [matrix for matrix in plan.source.matrices.values() if len(matrix.shape) == 2]
        in_layers = [matrix for matrix in matrices if matrix.layer is not None]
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
        self.outputs = largest(lambda matrix: matrix.shape[0], dense)
        self.moments = largest(lambda matrix: matrix.shape[1] ** 2, {matrix.group: matrix for matrix in dense}.values())

    def forward(self, samples: int, length: int) -> int:
        """What one batch makes on its way through a layer."""
        family = self.config.get("model_type")
        is_eager, copies = (
            family in EAGER_ATTENTION,
            self.config.get("num_local_experts", 0) * (family in COPIES_TOKENS),
        )
        scores = is_eager * _SCORE_COPIES * samples * (self.config.get("num_attention_heads") or 0) * length**2
        return max(samples * length * max(_BATCH_COPIES * self.widest, _ROUTED_COPIES * copies * self.width), scores)


def libraries(plan: Plan, settings: Settings) -> int:
    """The host's memory that imported code takes."""
    return _LIBRARIES + _MODELOPT * (plan.export == "modelopt" and (settings.export.state or settings.export.summary))


def estimate(plan: Plan, settings: Settings, limit: int, ranks: int = 1, with_fixtures: bool = True) -> Needs:
    """`limit` is the memory that activations may take."""
    source, chains, sizes = plan.source, {choice.chain for choice in plan.choices.values()}, _Sizes(plan)
    element, is_paired = (
        2 if settings.compute_dtype == "bfloat16" else _FLOAT,
        any(c.last.follows_source for c in chains),
    )
    samples, length = settings.calib.samples or 0, settings.calib.seq_len or 1
    tokens = plan.needs_data * (1 + is_paired) * samples * length
    copy = tokens * sizes.width * element
    # The embeddings, and a layer's input and output; at a block of experts also its inputs, and sums in float64.
    activations = (3 * copy + bool(source.expert_blocks) * (copy + 8 * copy // element)) // ranks
    cached = (
        tokens * element * (sizes.outputs + 2 * sizes.width if is_paired else bool(source.expert_blocks) * sizes.width)
    )
    batch = min(samples, settings.calib.batch_size or max(1, _BATCH // length))
    held = plan.needs_data * element * sizes.held + min(activations + cached // ranks, limit)

    # A matrix is held as it is stored and as it decodes. Those that a search is fitted to, several times more.
    is_fitted = any(chain.needs_data for chain in chains)
    watched = sum(
        (
            2 * any(c.reads_moments and not c.last.reads_diagonal for c in chains) * (not is_paired),
            any(c.last.has_feedback for c in chains) * (not is_paired),  # a factor beside each input's moments
            any(c.folds for c in chains),
        )
    )
    is_guided = any(chain.last.is_guided for chain in chains)
    moments = watched * sizes.moments + (6 + 4 * is_guided if is_paired else is_fitted) * sizes.widest_input**2
    encoding = sizes.group * (20 + 16 * is_guided if is_fitted else 7)
    forward = plan.needs_data * element * sizes.forward(batch, length)
    base = libraries(plan, settings) + _BYTES_PER_MODULE * len(plan.choices)
    memory = base + held + _FLOAT * moments + max(forward, encoding)

    # Quantized tensors lie on disk twice until the run ends. ModelOpt's state has a float for each NVFP4 block.
    quantized = [rule for rule in plan.rules if rule.scheme != "none"]
    has_state = plan.export == "modelopt" and settings.export.state
    state = has_state * sum(r.weights // 4 for r in quantized if r.scheme.startswith("nvfp4") and r.calibrator != "max")
    disk = plan.output_bytes + sum(rule.nbytes for rule in quantized) + state + _CHECKPOINT_COPIES * copy
    if plan.recipe.size:
        disk += 2 * (plan.recipe.size - plan.output_bytes)
    elif plan.recipe.bits:
        disk += 2 * int(sum(plan.recipe.bits * rule.weights / 8 - rule.nbytes for rule in quantized))
    disk += ranks * max(activations - limit, 0)
    download = source.files.missing_bytes(source.shards)
    if download and not settings.keep_source:
        shard = max(source.files.sizes[file] for file in source.shards)
        window = 2 * sizes.whole * plan.source_bytes // plan.parameters + 3 * shard
        disk += min(window, download) + sum(nbytes(source.stored[name]) for name in plan.unquantized_tensors)
        download = 0
    optional = max(_fixtures(plan, settings, sizes, limit), settings.eval.losses * _tracing(sizes, settings.eval))
    scoring = max(_scores(plan, settings, sizes, limit), with_fixtures * optional)
    return Needs(memory, (base + scoring) * settings.eval.enabled, disk, download)


def _scores(plan: Plan, settings: Settings, sizes: _Sizes, limit: int) -> int:
    options = settings.eval
    tokens, batch = options.samples * options.seq_len, min(options.samples, max(1, _BATCH // options.seq_len))
    activations = min(2 * _FLOAT * tokens * sizes.width * (7 if plan.source.expert_blocks else 3), limit)
    logits = _LOGIT_COPIES * min(batch * options.seq_len * sizes.vocabulary, LOGITS_AT_ONCE)
    # The source's head is loaded while the checkpoint's layers run.
    layer = _FLOAT * (sizes.held + sizes.forward(batch, options.seq_len))
    return activations + sizes.head_bytes + max(layer, sizes.head_bytes + _FLOAT * logits)


def tracing_bytes(plan: Plan, options: EvalSettings) -> int:
    return _tracing(_Sizes(plan), options)


def _tracing(sizes: _Sizes, options: EvalSettings) -> int:
    """The head in float32 and three copies of the logits, or a layer with its graph."""
    length = min(options.seq_len, ATTRIBUTED_TOKENS)
    samples = min(options.samples, ATTRIBUTED_TOKENS // length)
    head = (sizes.width + 3 * samples * length) * sizes.vocabulary
    return _FLOAT * max(head, 2 * (sizes.held + sizes.forward(samples, length)))


def _fixtures(plan: Plan, settings: Settings, sizes: _Sizes, limit: int) -> int:
    """They hold a whole model, unless the source does not fit. On a CPU its experts are read as they are used."""
    options = settings.eval
    if not (options.fixtures or options.prompts or options.tasks) or 1.5 * plan.source.loaded_bytes > 2 * limit:
        return 0
    experts = sum(math.prod(matrix.shape) for block in plan.source.expert_blocks.values() for matrix in block)
    source = plan.source.loaded_bytes * (1 - (settings.device == "cpu") * experts / plan.parameters)
    return int(1.25 * max(source, plan.output_bytes)) + _FLOAT * (sizes.vocabulary * sizes.width + sizes.group)
