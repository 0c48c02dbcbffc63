"""`quantize data`: shows what a run would calibrate on, from the model's config, headers and tokenizer alone."""

from itertools import groupby, islice

from quantize import data
from quantize.config.settings import Settings
from quantize.data.roles import Role
from quantize.errors import QuantizeError
from quantize.formats.sources import open_source
from quantize.jsonfile import Json
from quantize.records.notes import FEW_TOKENS
from quantize.runs.workspace.batches import calibration_size, check_fit
from quantize.runs.workspace.machine import pick_device
from quantize.source.matrices import text_config
from quantize.source.weights import Weights

_ROUTED_KEYS = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")
_RARELY_PICKED = 10  # routers are uneven, so an expert may get this many times less than its even share


def preview(settings: Settings, shown: int) -> Json:
    """Return the manifest's record of the data, with the first `shown` samples of each task and the experts' tokens."""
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
        "experts": _tokens_per_expert(source, samples.record["tokens"]),
        "shown": [row for task in samples.record["tasks"] for row in _rendered(samples, task, encoder, shown)],
        "warnings": list(samples.warnings),
    }


def _rendered(samples: data.Samples, task: str, encoder: data.Encoder, count: int) -> list[Json]:
    """Return a task's first samples, each split into spans of one role."""
    batches = ((b.inputs["input_ids"], b.roles) for b in samples.batches if b.task == task and b.roles is not None)
    rows = (row for ids, roles in batches for row in zip(ids, roles, strict=True))
    rendered = []
    for ids, roles in islice(rows, count):
        runs = groupby(zip(ids.tolist(), roles.tolist(), strict=True), key=lambda pair: pair[1])
        spans = [(Role(role).name.lower(), [token for token, _ in run]) for role, run in runs]
        parts = [{"role": role, "tokens": len(tokens), "text": encoder.spelling(tokens)} for role, tokens in spans]
        rendered.append({"task": task, "tokens": len(ids), "parts": parts})
    return rendered


def _tokens_per_expert(source: Weights, tokens: int) -> Json | None:
    """Estimate from the config what each expert gets. Only a run sees where the router really sends the tokens."""
    blocks = source.expert_blocks.values()
    experts = max((len({matrix.expert.index for matrix in block if matrix.expert}) for block in blocks), default=0)
    if not experts:
        return None
    config = text_config(source.config)
    routed = next((config[key] for key in _ROUTED_KEYS if type(config.get(key)) is int and config[key] > 0), None)
    counts = {"in_a_layer": experts, "for_each_token": routed, "tokens_wanted_by_each": FEW_TOKENS}
    if routed is None:
        return counts | {"tokens_for_each": None, "tokens_advised": None, "enough": "unknown"}
    each = tokens * routed / experts
    enough = "no" if each < FEW_TOKENS else "doubtful" if each < _RARELY_PICKED * FEW_TOKENS else "likely"
    advised = -(-_RARELY_PICKED * FEW_TOKENS * experts // routed)
    return counts | {"tokens_for_each": round(each, 1), "tokens_advised": advised, "enough": enough}
