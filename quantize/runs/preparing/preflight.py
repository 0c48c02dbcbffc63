"""Checks the model itself, for `plan` and for a run, before any weight is read."""

from quantize.config.settings import Settings
from quantize.engine.compute import Compute
from quantize.engine.methods.scales import check_reach
from quantize.engine.model.architecture import UnknownArchitectureError, writes_no_text
from quantize.engine.model.meta_model import MetaModel
from quantize.errors import WITHOUT_RUNNING, QuantizeError, some
from quantize.families import FAMILIES
from quantize.module_names import condense
from quantize.planning.plan import Plan
from quantize.planning.tuning import trained_matrices
from quantize.source.heads import NOT_SCORED, other_purpose, refuse_next_token_scores, require_next_token_head
from quantize.source.matrices import family, model_family
from quantize.source.readout import find_readout
from quantize.source.weights import Weights

_CAUSAL = ("ForCausalLM", "ForConditionalGeneration")
_SCORED_OTHERWISE = "Embedders and rerankers are scored if sentence-transformers' files give them its usual modules."


def require_decoder(source: Weights) -> None:
    """Raise if the model is no decoder. A module in memory, or a family that transformers does not know, passes."""
    if not source.config or "auto_map" in source.config:
        return
    name = family(source.config)
    has_vocabulary = any(matrix.role in ("embedding", "lm_head") for matrix in source.matrices.values())
    says_causal = any(str(kind).endswith(_CAUSAL) for kind in source.config.get("architectures") or ())
    if source.config.get("is_encoder_decoder"):
        what = "an encoder and a decoder"
    elif has_vocabulary and says_causal and name in FAMILIES:  # asking transformers would take a second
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
    """Switch scoring off, with a note, for a model that nothing can score. Scores that were asked for are refused."""
    if not settings.eval.enabled or not (purpose := other_purpose(source)):
        return settings, ()
    refuse_next_token_scores(settings.eval, source)
    if find_readout(source):
        return settings, ()
    if settings.eval.data:
        require_next_token_head(source, "eval.data")
    return unscored(settings), (f"{NOT_SCORED}: {purpose}. {_SCORED_OTHERWISE}",)


def unscored(settings: Settings) -> Settings:
    return settings.model_copy(update={"eval": settings.eval.model_copy(update={"enabled": False})})


def check_model(plan: Plan, settings: Settings, compute: Compute) -> tuple[MetaModel | None, tuple[str, ...]]:
    """Return the model on the meta device, if transformers can build it, and warnings about it."""
    name = family(plan.source.config)
    reads_text = settings.eval.enabled or (plan.needs_data and settings.data.is_default)
    if reads_text and not model_family(plan.source.config).runs_on_text:
        raise QuantizeError(f"{name} does not predict the next token from text alone.\n{WITHOUT_RUNNING}")
    try:
        meta_model = MetaModel(plan.source, compute, settings.trust_remote_code)
    except UnknownArchitectureError as error:
        if plan.needs_data or settings.eval.enabled:
            raise QuantizeError(f"{error}\n{WITHOUT_RUNNING}") from error
        return None, ()
    check_reach(plan, meta_model)
    if plan.recipe.has_budget and not any(matrix.role == "lm_head" for matrix in plan.source.matrices.values()):
        require_next_token_head(plan.source, "A budget")
    unused = some(condense(meta_model.unused_tensors()))
    warning = f"Calibration and scores leave out what config.json's model has no place for: {unused}"
    notes = _check_tuning(plan, settings, meta_model) if plan.recipe.tune else ()
    return meta_model, (warning, *notes) if unused else notes


def _check_tuning(plan: Plan, settings: Settings, meta_model: MetaModel) -> tuple[str, ...]:
    if plan.unstacked and not settings.keep_source:
        raise QuantizeError(
            "Each step of recipe.tune reads the experts that no rule takes, and keep_source=false does not keep them. "
            "Give them a scheme, or set keep_source=true or recipe.tune=false."
        )
    reached = {*meta_model.parameter_sources().values(), *(matrix.tensor for matrix in meta_model.expert_matrices())}
    if joined := [matrix.name for matrix in trained_matrices(plan) if matrix.tensor not in reached]:
        return (f"Tuning leaves the scales of what transformers joins or splits as they are: {some(condense(joined))}",)
    return ()
