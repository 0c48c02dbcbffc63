"""Finds out what becomes of a matrix's output within its layer by running the layer, so no family needs code."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from quantize.engine.passes.pause import Pass
from quantize.engine.passes.runner import Changes, Finished, LayerRunner, Stopped, hidden_states, stop
from quantize.engine.passes.streams import StreamInUnit

_TOLERANCE = 0.03  # several times bfloat16's rounding


def output_without(stream: StreamInUnit, key: Pass, module: nn.Module, rows: int) -> Tensor | None:
    """Return the layer's hidden states as they would be if the module's `rows` outputs were zero."""
    return _output_with(stream, key, module, lambda x: x.new_zeros(*x.shape[:-1], rows))


def residual_gain(stream: StreamInUnit, key: Pass, module: nn.Module, rows: int) -> float | None:
    """Return the factor with which a module's output is added to the layer's, or None if more happens to it."""
    silent = output_without(stream, key, module, rows)
    if silent is None or silent.shape[-1] != rows:
        return None
    generator, tokens = torch.Generator().manual_seed(0), silent.shape[:-1].numel()
    noise = torch.randn(tokens, rows, generator=generator) * torch.rand(tokens, 1, generator=generator)
    noise = (noise.to(silent.device) * silent.abs().max()).to(silent.dtype)

    def noisy(x: Tensor) -> Tensor:
        if x.shape[:-1].numel() != tokens:  # it gets only some of the tokens
            stop(module)
        return noise.view(*x.shape[:-1], rows).clone()

    if (loud := _output_with(stream, key, module, noisy)) is None:
        return None
    change, given = (loud.float() - silent).flatten(), noise.float().flatten()
    gain = change @ given / (given @ given)
    return gain.item() if (change - gain * given).norm() < _TOLERANCE * change.norm() else None


def _output_with(
    stream: StreamInUnit, key: Pass, module: nn.Module, output: Callable[[Tensor], Tensor]
) -> Tensor | None:
    result = stream.run(key, stand_ins={module: lambda x, *_, **__: output(x)})
    return hidden_states(result.output) if isinstance(result, Finished) else None


def gradients(
    runner: LayerRunner, key: Pass, part: nn.Module, modules: Iterable[nn.Module], stops: Iterable[nn.Module]
) -> Mapping[nn.Module, Tensor]:
    """Return the gradients at the outputs of `modules` of a random direction in the output of their `part`."""
    outputs: dict[nn.Module, Tensor] = {}

    def tapped(module: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
        output = forward(*args, **kwargs)
        if module is part:
            stop(part, hidden_states(output))
        outputs[module] = output.detach().requires_grad_()
        return outputs[module].clone()  # the model may change it in place

    taps = {module: partial(tapped, module, module.forward) for module in (*modules, part)}
    with torch.enable_grad():
        try:
            runner.call(runner.detached(key), Changes(forwards=taps, stops=list(stops)))
        except Stopped as stopped:
            if stopped.module is part and outputs and (end := stopped.arguments[0]).requires_grad:
                direction = torch.randn(end.shape, generator=torch.Generator().manual_seed(key.batch)).to(end)
                slopes = torch.autograd.grad(end, list(outputs.values()), direction, materialize_grads=True)
                return dict(zip(outputs, slopes, strict=True))
    return {}
