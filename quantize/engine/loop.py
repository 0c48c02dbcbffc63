"""The one loop that applies methods to layers. It names no method."""

from collections.abc import Iterable, Sequence

from quantize.engine.layers.layer import Layer
from quantize.engine.methods.method import Method
from quantize.engine.store.journal import Journal


def sweep(layers: Iterable[Layer], methods: Sequence[Method], journal: Journal) -> None:
    for layer in layers:  # loads one, and skips those that are finished
        with journal.committing(layer.index):
            _apply(methods, layer)
            if layer.has_activations and layer.index is not None:
                journal.before_outputs(is_last=layer.index == layer.run.source.layers - 1)
            layer.advance()  # outputs on to the next layer


def _apply(methods: Sequence[Method], layer: Layer) -> None:
    for method in methods:
        method.watch(layer)
    for expert in layer.observe():  # a source pass, if a method requires one first
        for method in methods:
            method.observe(layer, expert)
    for method in methods:
        method.prepare(layer)  # smooth, rotate
    for stage in layer.stages():  # q, k and v; o; gate and up; down; each expert
        for method in methods:
            method.fit(layer, stage)  # round
    for method in methods:
        method.refine(layer)  # gradient descent
