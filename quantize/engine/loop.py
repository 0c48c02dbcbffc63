"""The one loop that applies methods to layers. It names no method."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, partial

from quantize.engine.layers.context import Target
from quantize.engine.layers.layer import Layer
from quantize.engine.layers.stage import Expert, Stage
from quantize.engine.layers.unit import Unit
from quantize.engine.methods.method import Method
from quantize.engine.ranks import ALONE, Communicator

Methods = Mapping[Target, Sequence[Method]]


def sweep(units: Iterable[Unit], methods: Methods) -> None:
    for unit in units:  # loads one, and skips those that are finished
        _apply(methods, unit)


def _apply(methods: Methods, unit: Unit) -> None:
    run = unit.run

    def each(step: Callable[[Sequence[Method], Layer], None], ranks: Communicator = run.ranks) -> None:
        for layer in unit.layers:
            with run.apart(layer.target, ranks):
                step(methods[layer.target], layer)

    each(_watch)
    run.watches.start()
    for stage in unit.observe():  # a source pass, if a method requires one first
        each(partial(_observe, stage), ALONE)
    run.agree()
    each(_prepare)
    for expert in unit.experts():  # all targets take each one while it is in memory
        each(partial(_fit_expert, expert), ALONE)
    run.agree()
    _finish(methods, unit)
    each(lambda _, layer: layer.target.journal.commit(layer.index))


def _watch(methods: Sequence[Method], layer: Layer) -> None:
    layer.target.journal.begin(layer.index)
    for method in methods:
        method.watch(layer)


def _observe(stage: Stage, methods: Sequence[Method], layer: Layer) -> None:
    for method in methods:
        method.observe(layer, stage)


def _prepare(methods: Sequence[Method], layer: Layer) -> None:
    for method in methods:
        method.prepare(layer)  # smooth, rotate
    _fit(methods, layer, layer.stages_before_experts())


def _fit_expert(expert: Expert, methods: Sequence[Method], layer: Layer) -> None:
    _fit(methods, layer, layer.expert_stages(expert))


def _fit(methods: Sequence[Method], layer: Layer, stages: Iterable[Stage]) -> None:
    for stage in stages:  # q, k and v; o; gate and up; down
        for method in methods:
            method.fit(layer, stage)  # round


def _finish(methods: Methods, unit: Unit) -> None:
    """Take the targets through the rest of the unit one by one, so that each frees its memory for the next."""
    run, layers = unit.run, unit.layers

    @cache
    def is_save_due() -> bool:
        if is_due := run.ranks.from_main(run.schedule.is_due) or unit.index == run.source.layers - 1:
            run.schedule.restart()
        return is_due

    for layer in layers:
        with run.apart(layer.target):
            _fit(methods[layer.target], layer, layer.stages())
            for method in methods[layer.target]:
                method.refine(layer)  # gradient descent
            if layer.has_activations and layer.index is not None:
                layer.target.journal.before_outputs(is_save_due())
        if layer is layers[-1]:
            unit.advance()
        if layer.target.failure is None:
            with run.apart(layer.target):
                layer.advance()  # outputs on to the next layer
    if not layers:
        unit.advance()
