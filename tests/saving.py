"""A run saves its activations by the clock. Tests stop that clock, so that no result depends on their speed."""

from unittest import mock


def after_every_layer():
    """Return a patch under which each layer's outputs are saved."""
    return mock.patch.multiple("quantize.engine.store.schedule", clock=lambda: 0.0, LEAST_SECONDS=0)
