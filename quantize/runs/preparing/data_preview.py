"""`quantize data`: shows what a run would calibrate on, from the model's config, headers and tokenizer alone."""

from functools import partial
from itertools import groupby, islice

from quantize import data
from quantize.config.data import DataSettings
from quantize.config.settings import Settings
from quantize.data.readers.hub import HubDataError
from quantize.data.roles import Role
from quantize.errors import QuantizeError
from quantize.formats.sources import open_source
from quantize.jsonfile import Json
from quantize.records.notes import FEW_TOKENS
from quantize.runs.preparing import default_data
from quantize.runs.preparing.demand import RARELY_PICKED, calibration_size, demand_of_any_recipe, routing
from quantize.runs.preparing.preparation import prepare_for
from quantize.runs.workspace.batches import check_fit
from quantize.runs.workspace.machine import pick_device
from quantize.source.weights import Weights


def preview(settings: Settings, shown: int, has_recipe: bool) -> Json:
    """Return the manifest's record of the data, with the first `shown` samples of each task and the experts' tokens.

    Without a recipe, it is the data of one that fits every matrix.
    """
    if settings.custom:
        raise QuantizeError("A custom model runs its own loops, so there is no data to show. Give model=ID_OR_DIR.")
    data.check(settings.data)
    source = open_source(settings.source_name, settings.revision, settings.base_model)
    if has_recipe:
        settings = prepare_for(settings, source).settings
    else:
        device = pick_device(settings.device)
        calib = calibration_size(settings.calib, source, device, demand_of_any_recipe(source, device))
        settings = default_data.with_enough_data(settings.model_copy(update={"calib": calib}), source.files)
    encoder = data.Encoder(source.files.folder(), trust_remote_code=settings.trust_remote_code)
    samples = _draw(settings, encoder)
    check_fit(source, samples, "calib.seq_len")
    return {
        "model": source.files.name,
        **samples.record,
        "experts": _tokens_per_expert(source, samples.record["tokens"]),
        "shown": [row for task in samples.record["tasks"] for row in _rendered(samples, task, encoder, shown)],
        "warnings": list(samples.warnings),
    }


def _draw(settings: Settings, encoder: data.Encoder) -> data.Samples:
    draw = partial(data.calibration, calib=settings.calib, encoder=encoder, seed=settings.seed)
    try:
        return draw(settings.data)
    except HubDataError as error:
        if not settings.data.may_fall_back:
            raise
        return default_data.as_fallback(draw(DataSettings()), error.cause)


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
    experts, routed = routing(source)
    if not experts:
        return None
    counts = {"in_a_layer": experts, "for_each_token": routed, "tokens_wanted_by_each": FEW_TOKENS}
    if routed is None:
        return counts | {"tokens_for_each": None, "tokens_advised": None, "enough": "unknown"}
    each = tokens * routed / experts
    enough = "no" if each < FEW_TOKENS else "doubtful" if each < RARELY_PICKED * FEW_TOKENS else "likely"
    advised = -(-RARELY_PICKED * FEW_TOKENS * experts // routed)
    return counts | {"tokens_for_each": round(each, 1), "tokens_advised": advised, "enough": enough}
