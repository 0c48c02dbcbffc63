"""How much KL each matrix would cause under each of some schemes, to second order.

With g the gradient of the log-likelihood of a token drawn from the model's own prediction, and d the change in a
matrix's output, the KL is about half the mean of (g·d)².
"""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from calibrators.formats import Scheme
from quantize.engine.methods.method import Method
from quantize.engine.replay.backward import BackwardLayer
from quantize.source.matrices import Matrix
from quantize.source.tensors import peak


class Sensitivity(Method[BackwardLayer]):
    """Sums (g·d)² on the way back. Each output's term is squared alone: the same in the mean, with less noise."""

    def __init__(self, schemes: Mapping[str, Sequence[Scheme]]) -> None:
        self._schemes = schemes
        self.sums = {name: torch.zeros(len(options), dtype=torch.float64) for name, options in schemes.items()}

    def watch(self, layer: BackwardLayer) -> None:
        layer.watch_gradients(dict.fromkeys(self._schemes, self._add))

    def watch_head(self, matrix: Matrix, weight: Tensor, x: Tensor, logits: Tensor) -> None:
        if matrix.name in self._schemes:
            logits.register_hook(partial(self._add, matrix, weight, x.detach()))

    def add_lookups(self, matrix: Matrix, table: Tensor, ids: Tensor, embedded: Tensor, gradient: Tensor) -> None:
        """`embedded` is what the first layer gets for `ids`, which some models scale. `gradient` is at that."""
        used, places = ids.to(table.device).unique(return_inverse=True)
        rows = table[used].to(gradient.device, torch.float32)
        gradient = gradient.float() * (embedded.float().norm() / rows[places].norm())
        for index, scheme in enumerate(self._schemes[matrix.name]):
            miss = scheme.plain(rows, peak(rows)).dequantize().sub_(rows)[places]
            self.sums[matrix.name][index] += miss.mul_(gradient).square_().sum().item()

    def _add(self, matrix: Matrix, weight: Tensor, x: Tensor, gradient: Tensor) -> None:
        weight, x, gradient = weight.float(), x.float(), gradient.float()
        exact, amax = F.linear(x, weight), peak(x)
        if not amax < torch.inf:
            self.sums[matrix.name] += torch.nan
            return
        for index, scheme in enumerate(self._schemes[matrix.name]):
            scale = scheme.input_scale(amax).item() if scheme.activations == "static" else None
            served = F.linear(scheme.simulate_input(x, scale), scheme.plain(weight, peak(weight)).dequantize())
            self.sums[matrix.name][index] += served.sub_(exact).mul_(gradient).square_().sum().item()
