"""Estimates from headers what `recipe.tune` takes in memory and on disk."""

import math
from collections import Counter
from typing import NamedTuple

from quantize.config.settings import Settings
from quantize.engine.tuning.amounts import TOP_TOKENS, batch_samples, held_out_samples, tokens_asked
from quantize.planning.plan import Plan
from quantize.planning.tuning import trained_matrices
from quantize.source.matrices import text_config

_FLOAT = 4
_STATE_COPIES = 3  # of each trained value: its change and Adam's two moments
_STATES_ON_DISK = 3  # the best, the latest, and the one that is being written
_BYTES_A_POSITION = 8 * TOP_TOKENS + _FLOAT  # of the source's distributions
_GRAPH_COPIES, _NORM_COPIES = 1.25, 8  # of each matrix's input and output, and of the hidden states
_LOGIT_COPIES = 3  # the head's output, what the model makes of that, and the gradient


class TuningFootprint(NamedTuple):
    held: int  # that the student keeps in memory if the limit allows
    working: int  # beside the limit: a layer with its graph and its state, or the head with its logits
    spilled: int  # of `held`, what goes to the disk if the limit does not allow it
    disk: int


def text_tokens(settings: Settings) -> tuple[int, int]:
    """Return the tokens that are trained on, and those that are held out."""
    tokens, length = tokens_asked(settings), settings.calib.seq_len or 1
    return tokens, length * held_out_samples(tokens, length)


def step_tokens(settings: Settings, ranks: int) -> int:
    """Return the tokens that one rank has in a step."""
    length = settings.calib.seq_len or 1
    return length * batch_samples(length, settings.calib.batch_size, ranks)


def tuning_footprint(plan: Plan, settings: Settings, ranks: int) -> TuningFootprint:
    config, element = text_config(plan.source.config), 2 if settings.compute_dtype == "bfloat16" else _FLOAT
    tokens, width = step_tokens(settings, ranks), config.get("hidden_size") or config.get("n_embd") or 0
    matrices = [m for m in plan.source.matrices.values() if len(m.shape) == 2 and m.part == "text"]
    experts = 1 + max((matrix.expert.index for matrix in matrices if matrix.expert), default=0)
    trained, graphs, states, weights = trained_matrices(plan), Counter[int | None](), Counter[int | None](), 0
    for matrix in matrices:
        size, shape = element * math.prod(matrix.shape), trained.get(matrix, (1, 0, 0))
        reach = (config.get("num_experts_per_tok") or 1) / experts if matrix.expert else 1
        states[matrix.layer] += _FLOAT * math.prod(shape)
        weights += 0 if matrix.tied and matrix.name not in plan.choices else shape[0] * size
        if matrix.layer is not None:
            graphs[matrix.layer] += int(_GRAPH_COPIES * element * reach * tokens * sum(matrix.shape))
            graphs[matrix.layer] += 0 if matrix.expert else size
    graphs.update(dict.fromkeys(graphs, _NORM_COPIES * element * tokens * width))
    state = states.total() + (_STATE_COPIES - 1) * states.total() // ranks
    inputs = element * tokens * width * plan.source.layers

    # A trained table has its values, its weights and its gradient, and a second gradient if it is tied.
    tables = (m for m in matrices if m.role in ("embedding", "lm_head") and (not m.tied or m.name in plan.choices))
    ends = sum(element * math.prod(m.shape) * (4 if m in trained else 1) for m in tables)
    logits = _LOGIT_COPIES * element * tokens * (config.get("vocab_size") or 0)
    layer = 2 * max(graphs.values(), default=0) + (1 + _STATE_COPIES) * max(states.values(), default=0)
    disk = _BYTES_A_POSITION * sum(text_tokens(settings)) + _STATES_ON_DISK * _STATE_COPIES * states.total()
    disk += sum(rule.nbytes for rule in plan.rules if rule.scheme != "none")  # the fit, beside the tuned matrices
    return TuningFootprint(weights + state + inputs + graphs.total(), ends + logits + layer, state + inputs, disk)
