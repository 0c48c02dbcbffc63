"""Runs the Triton kernels in place of their torch references, once they have given the same results on this GPU."""

import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import Tensor

from calibrators.kernels.rule import Rule
from calibrators.numerics import Grid, has_gpu_kernels

T = TypeVar("T")

_LONGEST_CAUSE = 200  # a compiler's error quotes whole functions

_checked: set[Hashable] = set()
_given_up: dict[str, str] = {}


def fallbacks() -> list[str]:
    """Return a sentence for each kernel that torch has had to replace in this process."""
    return list(_given_up.values())


@dataclass(frozen=True)
class _Kernel:
    title: str
    module: str  # in kernels/cuda/
    function: str
    probe: Callable[..., tuple[Any, ...]]  # (a generator, the dtype, **settings) -> arguments on the CPU

    def __call__(self, reference: Callable[..., T], x: Tensor, *rest: Any, **settings: Hashable) -> T:
        """Compute `reference(x, *rest)`. The kernel is built and checked once for each device, dtype and settings."""
        if has_gpu_kernels(x) and self.title not in _given_up:
            try:
                kernel = getattr(import_module(f"calibrators.kernels.cuda.{self.module}"), self.function)
                with torch.cuda.device_of(x):
                    if self._is_sound(kernel, reference, x, settings):
                        return kernel(x, *rest, **settings)
                self._give_up(f"differs from its reference on {x.device}")
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # from Triton, a C compiler, ptxas or the driver: they share no class
                cause = " ".join(str(error).split())[-_LONGEST_CAUSE:]
                self._give_up(f"could not be built or started ({type(error).__name__}: {cause})")
        return reference(x, *rest)

    def _is_sound(self, kernel: Callable[..., T], reference: Callable[..., T], x: Tensor, settings: Any) -> bool:
        build = (self.title, x.device, x.dtype, *settings.values())
        if build not in _checked:
            with torch.device("cpu"):
                probe = self.probe(torch.Generator().manual_seed(0), x.dtype, **settings)
            ours, theirs = ([p.to(x.device, copy=True) if isinstance(p, Tensor) else p for p in probe] for _ in "ab")
            if not _same(kernel(*ours, **settings), reference(*theirs)):
                return False
            _checked.add(build)
        return True

    def _give_up(self, reason: str) -> None:
        message = f"The Triton kernel for {self.title} {reason}. torch does its work instead, more slowly."
        if _given_up.setdefault(self.title, message) is message:
            warnings.warn(message, RuntimeWarning, stacklevel=3)


def _same(ours: Any, theirs: Any) -> bool:
    if isinstance(ours, tuple):
        return all(map(_same, ours, theirs))
    return torch.allclose(ours.float(), theirs.float(), rtol=0, atol=0, equal_nan=True)


def _blocks(generator: torch.Generator, dtype: torch.dtype) -> Tensor:
    """Make test blocks: more than one program takes, with scales from zero to the largest, and some ties."""
    x = torch.randn(150, 16, generator=generator, dtype=torch.float32)
    x[::5] = (x[::5] * 8).round() / 4
    x *= 2.0 ** torch.randint(-14, 10, (150, 1), generator=generator)
    x[1] = 0
    return x.clamp_(-2688, 2688).view(30, 80).to(dtype)


def _weights(generator: torch.Generator, dtype: torch.dtype, lowest_code: int) -> tuple[Tensor, Tensor]:
    return _blocks(generator, dtype), torch.tensor(1.1, dtype=torch.float32)


def _weighted(generator: torch.Generator, dtype: torch.dtype, lowest_code: int, moves: range) -> tuple[Tensor, ...]:
    weight, tensor_scale = _weights(generator, dtype, lowest_code)
    return weight, torch.rand(weight.shape[1], generator=generator, dtype=torch.float32) * 4 + 0.1, tensor_scale


def _activations(generator: torch.Generator, dtype: torch.dtype) -> tuple[Tensor, float]:
    x = _blocks(generator, dtype)
    x[-1, -1], x[-2, -1] = torch.nan, -torch.inf
    return x, 0.3


def _columns(generator: torch.Generator, dtype: torch.dtype, grid: Grid, size: int, choices: int) -> tuple[Tensor, ...]:
    rows, uniform = 18, partial(torch.rand, generator=generator, dtype=dtype)
    steps = (uniform(choices, rows) + 0.2) * 4 / grid[3]
    return uniform(size, rows) * 4 - 2, _factor(generator, size), steps, -uniform(choices, rows)


def _tried(
    generator: torch.Generator, dtype: torch.dtype, grid: Grid, size: int, choices: int, refits: int, stress: float
) -> tuple[Tensor, ...]:
    uniform = partial(torch.rand, generator=generator, dtype=torch.float32)
    steps = (uniform(choices, 3, 2) + 0.2) * 4 / grid[3]
    return (uniform(3, 2 * size) * 4 - 2).to(dtype), uniform(2 * size) + 0.1, steps, -uniform(choices, 3, 2)


def _scaled(generator: torch.Generator, dtype: torch.dtype, grid: Grid) -> tuple[Tensor, ...]:
    weight, _, steps, offsets = _tried(generator, dtype, grid, size=200, choices=1, refits=0, stress=0.0)
    return weight.view(3, 2, -1), steps[0], offsets[0]


def _units(generator: torch.Generator, rule: Rule, codes: Grid, *shape: int) -> Tensor:
    """Make units under which the steps of weights near 1 lie all over the rule's grid."""
    mantissa, normal, _, highest = rule.steps
    sizes = torch.rand(3, *shape, generator=generator, dtype=torch.float32) * 4 + 0.5
    step_unit, offset_unit = sizes[0] / (codes[3] * min(highest, 448)), sizes[1] / -min(rule.offsets[3] or 1, 448)
    return torch.stack((step_unit, offset_unit, torch.full_like(step_unit, max(normal / 2**mantissa, 2.0**-24))))


def _ranges(generator: torch.Generator, dtype: torch.dtype, rule: Rule, codes: Grid) -> tuple[Tensor, ...]:
    blocks = _blocks(generator, dtype).view(-1, 16)
    return blocks.amin(1), blocks.amax(1), _units(generator, rule, codes, len(blocks))


def _panel(
    generator: torch.Generator, dtype: torch.dtype, rule: Rule, codes: Grid, size: int, again: bool
) -> tuple[Tensor | None, ...]:
    rows, blocks = 18, 2
    panel, noise = torch.randn(2, blocks * size, rows, generator=generator, dtype=dtype)
    old = panel + noise * 2.0 ** -torch.arange(rows, dtype=dtype) if again else None  # better in some rows only
    return panel, _factor(generator, len(panel)), _units(generator, rule, codes, blocks, rows), old


def _factor(generator: torch.Generator, size: int) -> Tensor:
    uniform = partial(torch.rand, generator=generator, dtype=torch.float32)
    return ((uniform(size, size) - 0.5) / size**0.5).triu(1) + (uniform(size) + 0.5).diag()


search_nvfp4 = _Kernel("the NVFP4 scale search", "nvfp4", "search", _weights)
weighted_nvfp4 = _Kernel("the weighted NVFP4 scale search", "nvfp4", "weighted_search", _weighted)
simulate_nvfp4 = _Kernel("NVFP4 activations", "nvfp4", "simulate", _activations)
round_block = _Kernel("the gptq block step", "gptq", "round_block", _columns)
round_panel = _Kernel("the gptq panel step", "gptq", "round_panel", _panel)
stored_steps = _Kernel("the scales to try", "search", "stored_steps", _ranges)
nearest = _Kernel("rounding under given scales", "search", "nearest", _scaled)
best_steps = _Kernel("the choice among scales", "search", "best", _tried)
