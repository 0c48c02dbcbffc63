"""What a run will take in memory and on disk, estimated from headers."""

import math
from collections import Counter
from dataclasses import dataclass

from quantize.config.settings import Settings
from quantize.planning.plan import Plan
from quantize.source.matrices import text_config
from quantize.source.tensors import nbytes

_LIBRARIES = 700 * 2**20
_BYTES_PER_MODULE = 8_000  # its records, its lines in the reports, and its ModelOpt quantizers
_FLOAT = 4
_BATCH = 2048  # tokens
_TRAIL_COPIES = 3  # the layer that is safe, the one that is being made safe, and the one being written


@dataclass(frozen=True)
class Needs:
    """Bytes, at the peak."""

    memory: int  # of one process, until the checkpoint is written and verified
    scoring_memory: int  # 0 without scores
    disk: int  # in the run's folder
    download: int  # into the hub's cache


def estimate(plan: Plan, settings: Settings, limit: int, ranks: int = 1) -> Needs:
    """`limit` is the memory that activations may take."""
    source, chains = plan.source, {choice.chain for choice in plan.choices.values()}
    matrices = [matrix for matrix in source.matrices.values() if len(matrix.shape) == 2]
    in_layers = [matrix for matrix in matrices if matrix.layer is not None]
    tables = [matrix for matrix in matrices if matrix.role in ("embedding", "lm_head")]
    width = text_config(source.config).get("hidden_size") or max((m.shape[1] for m in tables), default=0)
    dense, whole, moments = Counter[int | None](), Counter[int | None](), Counter[int | None]()
    for matrix in in_layers:
        whole[matrix.layer] += math.prod(matrix.shape)
        if not matrix.expert or matrix.expert.index < 2:  # the one that is run, and the one that is being read
            dense[matrix.layer] += math.prod(matrix.shape)
            moments[matrix.layer] += matrix.shape[1] ** 2
    widest = max((max(matrix.shape) for matrix in in_layers), default=0)
    forward = _FLOAT * (max(dense.values(), default=0) + 6 * _BATCH * widest)
    # A matrix is held as it is stored and as it decodes. Those that a search is fitted to, several times more.
    largest = max(sum(math.prod(matrix.shape) for matrix in group) for group in plan.groups.values())
    is_fitted = any(chain.needs_data for chain in chains)
    encoding = largest * (20 if is_fitted else 7) + is_fitted * _FLOAT * 3 * max(moments.values(), default=0)

    streams = 1 + any(chain.last.follows_source for chain in chains)
    tokens = (settings.calib.samples or 0) * (settings.calib.seq_len or 0)
    copy = plan.needs_data * streams * tokens * width * _FLOAT
    # The embeddings, and a layer's input and output; at an MoE block also two states between, and the sums in float64.
    # Ranks split the batches, but each holds all of a block's inputs and sums.
    activations = copy * (5 if source.expert_blocks or streams > 1 else 3) // ranks + 3 * copy * bool(
        source.expert_blocks
    )
    passes = plan.needs_data * forward + min(activations, limit)
    base = _LIBRARIES + _BYTES_PER_MODULE * len(plan.choices)
    memory = base + (passes + encoding if is_fitted else max(passes, encoding + min(2 * copy, limit)))
    vocabulary = max((matrix.shape[0] for matrix in tables), default=0)
    scored = min(settings.eval.samples * settings.eval.seq_len, _BATCH)
    scoring = base + max(forward, _FLOAT * vocabulary * (2 * width + 3 * scored))

    # Quantized tensors lie on disk twice until the run ends. ModelOpt's state has a float for each NVFP4 block.
    quantized = [rule for rule in plan.rules if rule.scheme != "none"]
    has_state = plan.export == "modelopt" and settings.export.state
    state = has_state * sum(r.weights // 4 for r in quantized if r.scheme.startswith("nvfp4") and r.calibrator != "max")
    disk = plan.output_bytes + sum(rule.nbytes for rule in quantized) + state + _TRAIL_COPIES * copy
    if plan.recipe.bits:
        disk += 2 * int(sum(plan.recipe.bits * rule.weights / 8 - rule.nbytes for rule in quantized))
    disk += ranks * max(activations - limit, 0)
    download = source.files.missing_bytes(source.shards)
    if download and not settings.keep_source:
        shard = max(source.files.sizes[file] for file in source.shards)
        window = 2 * max(whole.values(), default=0) * plan.source_bytes // plan.parameters + 3 * shard
        disk += min(window, download) + sum(nbytes(source.stored[name]) for name in plan.unquantized_tensors)
        download = 0
    return Needs(memory, scoring * settings.eval.enabled, disk, download)
