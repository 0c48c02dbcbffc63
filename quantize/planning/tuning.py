"""What `recipe.tune` cannot do for a model and its assignment, as far as headers tell."""

from collections import defaultdict
from collections.abc import Iterator

from calibrators.formats.trainable import scales_shape
from quantize.errors import some
from quantize.module_names import condense
from quantize.planning.plan import Draft
from quantize.source.heads import other_purpose
from quantize.source.matrices import Matrix, model_family

WITHOUT_TUNING = "Set recipe.tune=false."


def trained_matrices(draft: Draft) -> dict[Matrix, tuple[int, int, int]]:
    """Return the decoder's matrices that have scales to train, each with the shape of those."""
    matrices = (draft.source.matrices[name] for name in draft.choices)
    reached = (matrix for matrix in matrices if matrix.part == "text" and not matrix.is_lookup_table)
    shapes = {m: scales_shape(draft.choices[m.name].scheme.weights, m.shape) for m in reached}
    return {matrix: shape for matrix, shape in shapes.items() if shape}


def problems(draft: Draft) -> Iterator[str]:
    source = draft.source
    if not draft.recipe.tune or not draft.choices:
        return
    needs = "recipe.tune needs a model that predicts the next token from text"
    if not source.config:
        yield f"{needs}, and a custom model is not known to. {WITHOUT_TUNING}"
    elif purpose := other_purpose(source):
        yield f"{needs}, and {source.files.name} does not: {purpose}. {WITHOUT_TUNING}"
    elif not model_family(source.config).runs_on_text:
        yield f"{needs}, and {source.files.name} does not. {WITHOUT_TUNING}"
    elif all(matrix.role == "embedding" for matrix in trained_matrices(draft)):
        labels = sorted({choice.scheme.label for choice in draft.choices.values()})
        yield (
            "recipe.tune trains the scales of a decoder's matrices in int, NVFP4 or GGUF's block types, and this "
            f"recipe has none: it stores {some(labels)}. {WITHOUT_TUNING}"
        )


def warnings(draft: Draft) -> Iterator[str]:
    if not draft.recipe.tune:
        return
    trained, left = trained_matrices(draft), defaultdict(list)
    for name, choice in draft.choices.items():
        if (matrix := draft.source.matrices[name]) not in trained and choice.scheme.weights.has_scales:
            which = "of lookup tables" if matrix.is_lookup_table else f"in {choice.scheme.label}"
            left[which if matrix.part == "text" else "outside the text decoder"].append(name)
    yield from (
        f"Tuning leaves the scales {which} as they are: {some(condense(names))}" for which, names in left.items()
    )
