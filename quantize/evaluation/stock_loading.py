"""Tells whether stock transformers loads a checkpoint, and if not, which export of the same model it would."""

from calibrators.formats import SCHEMES
from quantize.families import family_named
from quantize.formats.base import Checkpoint
from quantize.formats.compressed_tensors.in_transformers import misreading
from quantize.planning.plan import Choice, Draft, Plan
from quantize.records.metrics import InTransformers
from quantize.source.headers import WEIGHTS_KEY

_KNOWN_TO_IT = ("compressed_tensors", "fp8")
_IN_LAYERS = ("attention", "linear_attention", "mlp", "routed_expert", "shared_expert")


def in_transformers(plan: Plan, checkpoint: Checkpoint) -> InTransformers | None:
    """Return None for a model that transformers does not build by itself."""
    source = plan.source
    if "auto_map" in source.config or family_named(str(source.config.get("model_type"))).built_as:
        return None
    if plan.export in _KNOWN_TO_IT and WEIGHTS_KEY not in checkpoint.weights.config:
        return InTransformers(loads=True, instead=[])
    choice = Choice("", SCHEMES["fp8_dynamic"], next(iter(plan.choices.values())).chain)
    names = [name for name, matrix in source.matrices.items() if matrix.part == "text" and matrix.role in _IN_LAYERS]
    if not names or misreading(Draft(source, plan.recipe, dict.fromkeys(names, choice), {}, {})):
        return InTransformers(loads=False, instead=[])
    # It loads integer experts only if every one of them fits the groups.
    return InTransformers(loads=False, instead=["fp8_dynamic"] if source.expert_blocks else ["int4", "fp8_dynamic"])
