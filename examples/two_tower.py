"""A custom model: two towers in one stack of layers, each reached by one task only.

It has the module names and the 36 layers of ByteDance's Lance, at a toy width and with random weights.
From the repository's root, either of these quantizes it:

    python -m examples.two_tower
    python -m quantize recipe=nvfp4_awq export=state_dict custom._target_=examples.two_tower.build
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import quantize

WIDTH, INNER, HEADS, KV_HEADS, LAYERS = 64, 128, 4, 2, 36
# Each task runs one tower, whose modules carry this suffix.
TOWERS = {"x2t_image": "", "t2i": "_moe_gen"}


def linear(inputs: int, outputs: int, bias: bool = False) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=bias)
    nn.init.normal_(layer.weight, std=inputs**-0.5)
    return layer


def norm() -> nn.RMSNorm:
    """Return a norm with a few very large channels, as trained models have. Those are what AWQ protects."""
    layer = nn.RMSNorm(WIDTH)
    layer.weight.data = 0.2 * torch.randn(WIDTH).exp()
    return layer


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        for tower in TOWERS.values():
            for name, heads in (("q_proj", HEADS), ("k_proj", KV_HEADS), ("v_proj", KV_HEADS)):
                self.add_module(name + tower, linear(WIDTH, heads * WIDTH // HEADS, bias=True))
            self.add_module("o_proj" + tower, linear(WIDTH, WIDTH))

    def forward(self, x: Tensor, tower: str) -> Tensor:
        projected = (getattr(self, f"{name}_proj{tower}")(x) for name in "qkv")
        q, k, v = (part.unflatten(-1, (-1, WIDTH // HEADS)).transpose(1, 2) for part in projected)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=not tower, enable_gqa=True)
        return getattr(self, "o_proj" + tower)(mixed.transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = linear(WIDTH, INNER), linear(WIDTH, INNER), linear(INNER, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.self_attn = Attention()
        for tower in TOWERS.values():
            self.add_module("mlp" + tower, Mlp())
            self.add_module("input_layernorm" + tower, norm())
            self.add_module("post_attention_layernorm" + tower, norm())

    def forward(self, x: Tensor, tower: str) -> Tensor:
        x = x + self.self_attn(getattr(self, "input_layernorm" + tower)(x), tower)
        return x + getattr(self, "mlp" + tower)(getattr(self, "post_attention_layernorm" + tower)(x))


class TwoTower(nn.Module):
    def __init__(self, layers: int = LAYERS) -> None:
        super().__init__()
        stack = nn.ModuleList(Layer() for _ in range(layers))
        self.language_model = nn.ModuleDict({"model": nn.ModuleDict({"layers": stack})})

    def forward(self, x: Tensor, task: str) -> Tensor:
        """`x` is [batch, length, WIDTH]: embedded image patches and words, or noisy latents."""
        for layer in self.get_submodule("language_model.model.layers").children():
            x = layer(x, TOWERS[task])
        return x


def build(tasks: Sequence[str] = tuple(TOWERS), layers: int = LAYERS) -> tuple[nn.Module, dict[str, Callable]]:
    """Return the model, and for each task a loop that runs it. A real loop would read the task's data."""

    def loop(task: str) -> Callable[[nn.Module], None]:
        def run(model: nn.Module) -> None:
            for seed in range(2):
                model(torch.randn(2, 64, WIDTH, generator=torch.Generator().manual_seed(seed)), task)

        return run

    torch.manual_seed(0)
    return TwoTower(layers), {task: loop(task) for task in tasks}


if __name__ == "__main__":
    model, loops = build()
    done = quantize.run("nvfp4_awq", model, tasks=loops)
    loaded = quantize.load(done.checkpoint, into=TwoTower())
    sample = torch.randn(1, 64, WIDTH)
    print(done.checkpoint)
    for name in TOWERS:
        exact = model(sample, name)
        print(f"{name}: relative output error {(loaded(sample, name) - exact).norm() / exact.norm():.3f}")
