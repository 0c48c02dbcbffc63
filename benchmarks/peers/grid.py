"""The NVFP4 grid, and the check that a peer's weights lie on it. Shares no code with our encoders."""

from collections.abc import Mapping

import torch

BLOCK = 16
E2M1_MAX, E4M3_MAX = 6.0, 448.0
EXPONENT_BITS = 0x7F800000
# Two ways to round to nearest disagree on a few weights in a thousand. A calibrator moves far more.
LEAST_MOVED = 0.02

Scales = tuple[torch.Tensor, torch.Tensor]  # of the blocks, `[out, in / 16]`, and of the tensor; both multiply


def nearest(values: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
    """Round float32 `values` to the nearest E2M1 multiples of `scales`, with ties to the even code."""
    units = (values / scales.clamp(min=torch.finfo(torch.float32).tiny)).clamp_(-E2M1_MAX, E2M1_MAX)
    step = (units.view(torch.int32) & EXPONENT_BITS).view(torch.float32).clamp_(min=1).mul_(0.5)
    return units.div_(step).round_().mul_(step).mul_(scales)


def linears(model: torch.nn.Module) -> dict[str, torch.nn.Linear]:
    """Return the layers that a method must quantize: every linear layer but the head."""
    if any(parameter.ndim > 2 or parameter.dtype != torch.float32 for parameter in model.parameters()):
        raise ValueError("The peers' methods take a float32 model without fused experts or convolutions.")
    head = model.get_output_embeddings()
    return {
        name: part for name, part in model.named_modules() if isinstance(part, torch.nn.Linear) and part is not head
    }


@torch.no_grad()
def adopt(
    model: torch.nn.Module, values: Mapping[str, torch.Tensor], scales: Mapping[str, Scales], *, may_skip: bool = False
) -> None:
    """Check a peer's parameters, and copy them into the source.

    Every matrix must have changed, lie on its grid and, unless the method `may_skip` some, differ from plain rounding:
    without a GPU, ModelOpt can leave out a search in silence.
    """
    layers, plain = linears(model), []
    for name, layer in layers.items():
        before, after = (weight.reshape(-1, BLOCK) for weight in (layer.weight, values[f"{name}.weight"]))
        blocks, tensor = scales[name][0].float().reshape(-1, 1), scales[name][1].float().reshape(())
        if torch.equal(before, after):
            raise RuntimeError(f"The peer left {name} as it was.")
        if not (torch.equal(blocks, _e4m3(blocks)) and _same(after, nearest(after, blocks * tensor)).all()):
            raise RuntimeError(f"The peer left {name} off the NVFP4 grid.")
        rounded = nearest(before, _e4m3(before.abs().amax(1, keepdim=True) / (E2M1_MAX * tensor)) * tensor)
        if _same(after, rounded).float().mean() > 1 - LEAST_MOVED:
            plain.append(name)
    if len(plain) == len(layers) or (plain and not may_skip):
        raise RuntimeError(f"The peer only rounded these to nearest: {', '.join(plain)}.")
    for name, parameter in model.named_parameters():
        parameter.copy_(values[name])


def _e4m3(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(max=E4M3_MAX).to(torch.float8_e4m3fn).float()


def _same(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return (left - right).abs_() <= right.abs().mul_(1e-5)
