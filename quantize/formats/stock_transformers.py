"""Makes stock transformers refuse a checkpoint that it would load wrongly.

It raises nothing for a tensor that it has no place for, nor for a parameter that no tensor fills. It does raise, and
shows the value, if `transformers_weights` in config.json is no file's name. Serving engines do not read that key.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from calibrators.formats import Scheme
from quantize.engine.model.architecture import UnknownArchitectureError, build_on_meta
from quantize.engine.model.binding import bind
from quantize.families import family_named
from quantize.jsonfile import Json
from quantize.planning.plan import Draft
from quantize.source.headers import WEIGHTS_KEY
from quantize.source.matrices import Matrix


@dataclass(frozen=True)
class Loading:
    """How transformers takes in one matrix of a checkpoint."""

    matrix: Matrix
    scheme: Scheme | None  # None if it is not quantized
    is_linear: bool  # it fills a linear layer, just as it is stored
    is_converted: bool  # it is joined with others, split or permuted on the way, as most experts are


def loadings(draft: Draft) -> Iterator[Loading]:
    """Yield the matrices that are written one by one, with each block's first expert standing for the rest.

    There are none for a model that stock transformers does not build.
    """
    source = draft.source
    if family_named(str(source.config.get("model_type"))).built_as:
        return
    try:
        model = build_on_meta(source)
    except UnknownArchitectureError:
        return
    split = {matrix.name for matrix in draft.unstacked}
    matrices = {
        f"{name}.weight": matrix
        for name, matrix in source.matrices.items()
        if matrix.part != "mtp" and not (matrix.expert and matrix.expert.index)
        if name in draft.choices or name in split or matrix.tensor == f"{name}.weight"
    }
    bindings = {name: binding for binding in bind(model, matrices) for name in binding.sources}
    for name, matrix in matrices.items():
        binding, choice = bindings.get(name), draft.choices.get(matrix.name)
        if binding is None and not matrix.expert:
            continue  # the model has no use for it
        is_converted = binding is not None and binding.converter is not None
        owner = model.get_submodule(binding.targets[0].rpartition(".")[0]) if binding else None
        is_linear = isinstance(owner, nn.Linear) and not is_converted
        yield Loading(matrix, choice.scheme if choice else None, is_linear, is_converted)


def refusal(reason: str | None) -> Json:
    """Return what config.json needs for transformers to raise. `reason` completes "it would"."""
    if reason is None:
        return {}
    return {WEIGHTS_KEY: f"None, on purpose: transformers would {reason}. Use a serving engine or quantize.load."}


def refusal_warnings(config: Json) -> list[str]:
    """Return the warning for a checkpoint in a format that transformers loads as a rule."""
    if WEIGHTS_KEY not in config:
        return []
    reason = config[WEIGHTS_KEY].partition(": transformers ")[2]
    return [f"config.json makes stock transformers refuse this checkpoint, since it {reason}"]


def unfilled(loading: Loading) -> str:
    """Return the reason for refusing, if transformers would not fill this matrix rightly."""
    return f"not fill {'the experts' if loading.matrix.expert else loading.matrix.name} rightly"
