"""How many calibration tokens a model and a recipe need."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

from quantize.config.data import CalibSettings
from quantize.planning.plan import Draft
from quantize.records.notes import FEW_TOKENS
from quantize.source.matrices import Matrix, context_length, text_config
from quantize.source.weights import Weights

RARELY_PICKED = 10  # routers are uneven, so an expert may get this many times less than its even share
_MOST_TOKENS = 2**20
_ROUTED_KEYS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")
_FEWEST_ROUTED = 2  # assumed where config.json does not say
_EXPERTS_OWN_SHARE = 0.5  # of the tokens that a dense matrix needs, since an expert's moments are blended with a prior


class _Means(NamedTuple):
    """What a kind of device can afford."""

    seq_len: int
    fewest_samples: int
    tokens_per_input: int  # for each input channel of a fitted matrix


# With under about 4 tokens for each input channel a solver fits noise, and past 30 it gains little.
_MEANS = {"cpu": _Means(256, 32, 4), "cuda": _Means(2048, 16, 32)}


class Demand(NamedTuple):
    """The tokens that the neediest matrix asks for, and why, as words that can follow "for"."""

    tokens: int = 0
    reason: str = "the ranges of activations"


def routing(source: Weights) -> tuple[int, int | None]:
    """Return how many experts a layer has, and how many of them each token goes to if config.json says."""
    blocks, config = source.expert_blocks.values(), text_config(source.config)
    experts = max((len({matrix.expert.index for matrix in block if matrix.expert}) for block in blocks), default=0)
    return experts, next(
        (config[key] for key in _ROUTED_KEYS if type(config.get(key)) is int and config[key] > 0), None
    )


def demand_of(plan: Draft, device: torch.device) -> Demand:
    calibrated = ((plan.source.matrices[name], choice) for name, choice in plan.choices.items() if choice.needs_data)
    return _demand(plan.source, ((matrix, choice.chain.last.has_feedback) for matrix, choice in calibrated), device)


def demand_of_any_recipe(source: Weights, device: torch.device) -> Demand:
    """Return the demand of a recipe that fits every matrix of the decoder's layers."""
    matrices = (matrix for matrix in source.matrices.values() if matrix.role and matrix.layer is not None)
    return _demand(source, ((matrix, True) for matrix in matrices), device)


def _demand(source: Weights, calibrated: Iterable[tuple[Matrix, bool]], device: torch.device) -> Demand:
    """`calibrated` pairs each matrix with whether it is fitted. Scales alone need only a few hundred tokens."""
    kinds = {(m.shape[-1], bool(m.expert), is_fitted) for m, is_fitted in calibrated if m.part == "text"}
    per_input, (experts, routed) = _MEANS[device.type].tokens_per_input, routing(source)
    demands = [Demand()]
    for width, is_expert, is_fitted in kinds:
        if is_expert:
            one_in = max(1, experts / (routed or _FEWEST_ROUTED))
            sees = f"experts that each see one token in {one_in:.3g}"
            demands.append(Demand(math.ceil(RARELY_PICKED * FEW_TOKENS * one_in), sees))
            if is_fitted:
                tokens = math.ceil(_EXPERTS_OWN_SHARE * per_input * width * one_in)
                demands.append(Demand(tokens, f"{sees}, with {width:,} inputs"))
        elif is_fitted:
            demands.append(Demand(per_input * width, f"a matrix with {width:,} inputs"))
    tokens, reason = max(demands)
    return Demand(min(tokens, _MOST_TOKENS), reason)


def calibration_size(calib: CalibSettings, source: Weights, device: torch.device, demand: Demand) -> CalibSettings:
    """Return `calib` with the defaults that depend on the machine, the model and the recipe filled in."""
    means = _MEANS[device.type]
    seq_len = calib.seq_len or min(means.seq_len, context_length(source.config) or means.seq_len)
    samples = calib.samples or max(means.fewest_samples, math.ceil(demand.tokens / seq_len))
    return calib.model_copy(update={"samples": samples, "seq_len": seq_len})
