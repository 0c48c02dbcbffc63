"""How much KL each matrix would cause under each of some schemes, to second order, from one pass forth and back.

With g the gradient of the log-likelihood of a token drawn from the model's own prediction, and d the change in a
matrix's output, the KL is about half the mean of (g·d)². Layers are differentiated one at a time, last to first.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from calibrators.schemes import Scheme
from quantize.data import Batch
from quantize.data.samples import batches as stack
from quantize.engine.architecture import model_errors
from quantize.engine.experts import ExpertBlock, Product
from quantize.engine.lockstep import Call, Lockstep
from quantize.engine.shelf import Shelf
from quantize.engine.skeleton import Skeleton
from quantize.engine.stream import Stream
from quantize.engine.taps import Taps
from quantize.engine.trail import Trail
from quantize.errors import QuantizeError, some
from quantize.progress import progress
from quantize.source.matrices import Matrix
from quantize.source.tensors import peak

_TOKENS, _LONGEST = 4096, 256


def measure(
    skeleton: Skeleton, batches: Sequence[Batch], schemes: Mapping[str, Sequence[Scheme]], folder: Path, seed: int
) -> dict[str, list[float]]:
    """By matrix, the KL under each of its `schemes`. The skeleton is used up, and `folder` gets scratch files."""
    jobs, gauge, tape = dict(enumerate(_sample(batches))), _Gauge(skeleton, schemes), _Tape(folder, skeleton.layers[-1])
    folder.mkdir(parents=True, exist_ok=True)
    with (
        progress("Measuring sensitivity", 5 * len(skeleton.layers)) as advance,
        closing(Stream(skeleton, jobs, Taps(), Shelf())) as stream,
        model_errors(),
        torch.enable_grad(),
    ):
        stream.trail = tape
        for unit, calls in stream:
            with stream.loaded(unit, calls):
                stream.run(unit, calls)
            advance(unit in skeleton.layers)
        draws, gradients = torch.Generator().manual_seed(seed), {}
        for job, logits in zip(jobs, stream.logits(), strict=True):
            flat = logits.flatten(0, -2)
            tokens = torch.multinomial(flat.detach().softmax(-1).nan_to_num().cpu() + 1e-30, 1, generator=draws)[:, 0]
            loss = F.cross_entropy(flat, tokens.to(flat.device), reduction="sum")
            (gradients[job],) = torch.autograd.grad(loss, tape.ends.pop(job))
        gauge.attach()
        for layer in reversed(skeleton.layers):
            with stream.loaded(layer, {}):
                for job, x, call in tape.replay(layer):
                    (gradients[job],) = torch.autograd.grad(_hidden(call()), x, gradients[job])
            advance(4)
    count = sum(batch.tokens for batch in jobs.values())
    if unsound := [name for name, sums in gauge.sums.items() if not sums.isfinite().all()]:
        raise QuantizeError(f"The sensitivity of {some(unsound)} is not finite. Check that the source model runs.")
    return {name: (sums / (2 * count)).tolist() for name, sums in gauge.sums.items()}


def _sample(batches: Sequence[Batch]) -> Iterator[Batch]:
    """The beginnings of samples spread evenly through each task, one at least."""
    samples: dict[str, list[dict[str, Tensor]]] = defaultdict(list)
    for batch in batches:
        rows = batch.inputs["input_ids"][:, :_LONGEST].split(1)
        samples[batch.task] += [{"input_ids": row} for row in rows] if len(batch.inputs) == 1 else [batch.inputs]
    share = min(1.0, _TOKENS / sum(one["input_ids"].numel() for own in samples.values() for one in own))
    for task, own in samples.items():
        count = max(1, round(share * len(own)))
        yield from stack(task, (own[index * len(own) // count] for index in range(count)), None)


def _hidden(output: Any) -> Tensor:
    return output if isinstance(output, Tensor) else output[0]


class _Tape(Trail):
    """Keeps every layer's calls, with their inputs on disk, and starts the graph at the last layer's output."""

    def __init__(self, folder: Path, last: nn.Module) -> None:
        super().__init__(folder)
        self._last = last
        self._calls: dict[nn.Module, list[tuple[int, Path, Call]]] = defaultdict(list)
        self.ends: dict[int, Tensor] = {}

    def advance(self, passes: Lockstep, job: int, output: Any, depth: int) -> None:
        call, path = passes.waiting[job], self.folder / f"{job}-{depth}.pt"
        torch.save(call.values[0], path)
        self._calls[call.module].append((job, path, _with_input(call, None)))
        if call.module is self._last:
            self.ends[job] = _hidden(output).detach().requires_grad_()
            output = self.ends[job].clone() if isinstance(output, Tensor) else (self.ends[job].clone(), *output[1:])
        passes.answer(job, output)

    def replay(self, layer: nn.Module) -> Iterator[tuple[int, Tensor, Call]]:
        for job, path, call in reversed(self._calls.pop(layer, [])):
            x = torch.load(path).requires_grad_()
            path.unlink()
            yield job, x, _with_input(call, x.clone())


def _with_input(call: Call, x: Tensor | None) -> Call:
    if call.args:
        return replace(call, args=(x, *call.args[1:]))
    return replace(call, kwargs=call.kwargs | {next(iter(call.kwargs)): x})


class _Gauge:
    """Sums (g·d)² on the way back. Each output's term is squared alone: the same in the mean, with less noise."""

    def __init__(self, skeleton: Skeleton, schemes: Mapping[str, Sequence[Scheme]]) -> None:
        self._skeleton, self._schemes = skeleton, schemes
        self.sums = {name: torch.zeros(len(options), dtype=torch.float64) for name, options in schemes.items()}

    def attach(self) -> None:
        skeleton = self._skeleton
        for name in self._schemes.keys() & skeleton.modules.keys():
            skeleton.modules[name][0].register_forward_hook(partial(self._on_output, skeleton.weights.matrices[name]))
        for module, block in skeleton.blocks.items():
            module.forward = partial(_experts, block, lambda matrix, x: _Linear.apply(x, matrix, self.read, self.add))

    def read(self, matrix: Matrix) -> Tensor:
        return self._skeleton.weights.read(matrix).to(self._skeleton.device, torch.float32)

    def add(self, matrix: Matrix, weight: Tensor, x: Tensor, gradient: Tensor) -> None:
        if matrix.name not in self._schemes or not x.numel():
            return
        exact, amax = F.linear(x, weight), peak(x)
        if not amax < torch.inf:
            self.sums[matrix.name] += torch.nan
            return
        for index, scheme in enumerate(self._schemes[matrix.name]):
            scale = scheme.input_scale(amax).item() if scheme.activations == "static" else None
            served = F.linear(scheme.simulate_input(x, scale), scheme.plain(weight, peak(weight)).dequantize())
            self.sums[matrix.name][index] += served.sub_(exact).mul_(gradient).square_().sum().item()

    def _on_output(self, matrix: Matrix, module: nn.Module, args: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.requires_grad:
            x = args[0].detach()
            output.register_hook(lambda gradient: self.add(matrix, self.read(matrix), x, gradient))


class _Linear(torch.autograd.Function):
    """An expert's product. It reads the weight again on the way back, so that the graph holds none."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Matrix, read: Callable[[Matrix], Tensor], add: Any) -> Tensor:
        ctx.kept = x.detach(), matrix, read, add
        return F.linear(x, read(matrix))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        x, matrix, read, add = ctx.kept
        weight = read(matrix)
        add(matrix, weight, x, gradient)
        return gradient @ weight, None, None, None


def _experts(block: ExpertBlock, product: Product, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """An MoE block that gradients pass through, the routing weights' too."""
    inputs, *routing = (*args, *kwargs.values())
    x, count = inputs.flatten(0, -2), len(block.experts)
    total = torch.zeros_like(x)
    for index in range(count):
        if routing:
            rows, slots = (routing[0].flatten(0, -2) == index).nonzero(as_tuple=True)
            weights = routing[1].flatten(0, -2)[rows, slots, None]
        else:  # Llama 4, which has scaled a copy of every token for every expert
            rows, weights = torch.arange(len(x), device=x.device).chunk(count)[index], x.new_ones(())
        if len(rows):
            total.index_add_(0, rows, block.output(index, block.hidden(index, x[rows], product), product) * weights)
    return total.view(inputs.shape)
