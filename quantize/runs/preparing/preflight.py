"""Checks the model itself, for `plan` and for a run, before any weight is read."""

from quantize.config.settings import Settings
from quantize.engine.compute import Compute
from quantize.engine.methods.scales import check_reach
from quantize.engine.model.architecture import UnknownArchitectureError, writes_no_text
from quantize.engine.model.meta_model import MetaModel
from quantize.errors import QuantizeError, some
from quantize.families import FAMILIES
from quantize.module_names import condense
from quantize.planning.plan import Plan
from quantize.source.heads import NOT_SCORED, other_purpose, require_next_token_head
from quantize.source.matrices import family, model_family
from quantize.source.weights import Weights

_WITHOUT_RUNNING = "A recipe that needs no data still works with eval=none."


def require_decoder(source: Weights) -> None:
    """Raise if the model is no decoder. A module in memory, or a family that transformers does not know, passes."""
    if not source.config or "auto_map" in source.config:
        return
    name = family(source.config)
    has_vocabulary = any(matrix.role in ("embedding", "lm_head") for matrix in source.matrices.values())
    if source.config.get("is_encoder_decoder"):
        what = "an encoder and a decoder"
    elif has_vocabulary and name in FAMILIES:  # asking transformers would take a second
        return
    elif writes_no_text(source.config, has_vocabulary):
        what = "no head that predicts the next token"
    else:
        return
    raise QuantizeError(
        f"{source.files.name} is no decoder language model: {name} has {what}. "
        "To quantize it all the same, load it yourself and give the module to quantize.run, with tasks."
    )


def without_meaningless_scores(settings: Settings, source: Weights) -> tuple[Settings, tuple[str, ...]]:
    """Switch scoring off, with a note, for a model with no next-token head. Scores that were asked for are refused."""
    options = settings.eval
    if not options.enabled or not (purpose := other_purpose(source)):
        return settings, ()
    for key in ("max_kl", "data", "prompts", "tasks"):
        if getattr(options, key):
            require_next_token_head(source, f"eval.{key}")
    return unscored(settings), (f"{NOT_SCORED}: {purpose}.",)


def unscored(settings: Settings) -> Settings:
    return settings.model_copy(update={"eval": settings.eval.model_copy(update={"enabled": False})})


def check_model(plan: Plan, settings: Settings, compute: Compute) -> tuple[MetaModel | None, tuple[str, ...]]:
    """Return the model on the meta device, if transformers can build it, and warnings about it."""
    name = family(plan.source.config)
    reads_text = settings.eval.enabled or (plan.needs_data and settings.data.is_default)
    if reads_text and not model_family(plan.source.config).runs_on_text:
        raise QuantizeError(f"{name} does not predict the next token from text alone.\n{_WITHOUT_RUNNING}")
    try:
        meta_model = MetaModel(plan.source, compute, settings.trust_remote_code)
    except UnknownArchitectureError as error:
        if plan.needs_data or settings.eval.enabled:
            raise QuantizeError(f"{error}\n{_WITHOUT_RUNNING}") from error
        return None, ()
    check_reach(plan, meta_model)
    unused = some(condense(meta_model.unused_tensors()))
    warning = f"Calibration and scores leave out what config.json's model has no place for: {unused}"
    return meta_model, (warning,) if unused else ()
