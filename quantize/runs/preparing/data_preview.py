"""What a run would calibrate on, from the model's config, headers and tokenizer alone."""

from itertools import groupby, islice

from quantize import data
from quantize.config.settings import Settings
from quantize.data.roles import Role
from quantize.errors import QuantizeError
from quantize.formats.sources import open_source
from quantize.jsonfile import Json
from quantize.records.coverage import FEW_TOKENS
from quantize.runs.workspace.batches import calibration_size, check_fit
from quantize.runs.workspace.machine import pick_device
from quantize.source.matrices import text_config
from quantize.source.weights import Weights

_ROUTED_KEYS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")
_RARELY_PICKED = 10
"""Routers are uneven, so the verdict allows for an expert that gets this many times less than its even share."""


def preview(settings: Settings, shown: int) -> Json:
    """The manifest's record of the data, with its warnings, the first `shown` samples of each task, and "experts"."""
    if settings.custom:
        raise QuantizeError("A custom model runs its own loops, so there is no data to show. Give model=ID_OR_DIR.")
    data.check(settings.data)
    source = open_source(settings.source_name, settings.revision, settings.base_model)
    calib = calibration_size(settings.calib, source, pick_device(settings.device))
    encoder = data.Encoder(source.files.folder(), trust_remote_code=settings.trust_remote_code)
    samples = data.calibration(settings.data, calib, encoder, seed=settings.seed)
    check_fit(source, samples, "calib.seq_len")
    return {
        "model": source.files.name,
        **samples.record,
        "experts": _reach(source, samples.record["tokens"]),
        "shown": [one for task in samples.record["tasks"] for one in _rendered(samples, task, encoder, shown)],
        "warnings": list(samples.warnings),
    }


def _rendered(samples: data.Samples, task: str, encoder: data.Encoder, count: int) -> list[Json]:
    """Each sample as its runs of tokens of one role."""
    own = (batch for batch in samples.batches if batch.task == task)
    rows = (row for one in own if one.roles is not None for row in zip(one.inputs["input_ids"], one.roles, strict=True))
    found = []
    for ids, roles in islice(rows, count):
        runs = groupby(zip(ids.tolist(), roles.tolist(), strict=True), key=lambda pair: pair[1])
        spans = [(Role(role).name.lower(), [token for token, _ in run]) for role, run in runs]
        parts = [{"role": role, "tokens": len(tokens), "text": encoder.spelling(tokens)} for role, tokens in spans]
        found.append({"task": task, "tokens": len(ids), "parts": parts})
    return found


def _reach(source: Weights, tokens: int) -> Json | None:
    """Arithmetic on the config: only a run sees where the router really sends the tokens."""
    blocks = source.expert_blocks.values()
    experts = max((len({matrix.expert.index for matrix in block if matrix.expert}) for block in blocks), default=0)
    if not experts:
        return None
    config = text_config(source.config)
    routed = next((config[key] for key in _ROUTED_KEYS if type(config.get(key)) is int and config[key] > 0), None)
    found = {"in_a_layer": experts, "for_each_token": routed, "tokens_wanted_by_each": FEW_TOKENS}
    if routed is None:
        return found | {"tokens_for_each": None, "tokens_advised": None, "enough": "unknown"}
    each = tokens * routed / experts
    enough = "no" if each < FEW_TOKENS else "doubtful" if each < _RARELY_PICKED * FEW_TOKENS else "likely"
    advised = -(-_RARELY_PICKED * FEW_TOKENS * experts // routed)
    return found | {"tokens_for_each": round(each, 1), "tokens_advised": advised, "enough": enough}
