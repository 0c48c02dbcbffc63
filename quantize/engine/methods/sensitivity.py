"""How much KL some changes to each matrix would cause, to second order.

With g the gradient of the log-likelihood of a token drawn from the model's own prediction, and d the change in a
matrix's output, the KL is about half the mean of (g·d)².
"""

from collections.abc import Iterator, Mapping, Sequence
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

    reads_cache = False

    def __init__(self, schemes: Mapping[str, Sequence[Scheme]]) -> None:
        self.schemes = schemes
        self.sums = {name: torch.zeros(len(options), dtype=torch.float64) for name, options in schemes.items()}

    def watch(self, layer: BackwardLayer) -> None:
        layer.watch_gradients(dict.fromkeys(self.schemes, self._add))

    def watch_head(self, matrix: Matrix, weight: Tensor, x: Tensor, logits: Tensor) -> None:
        logits.register_hook(partial(self._add, matrix, weight, x.detach()))

    def add_lookups(self, matrix: Matrix, table: Tensor, ids: Tensor, embedded: Tensor, gradient: Tensor) -> None:
        """`embedded` is what the first layer gets for `ids`, which some models scale. `gradient` is at that."""
        used, places = ids.to(table.device).unique(return_inverse=True)
        rows = table[used].to(gradient.device, torch.float32)
        gradient = gradient.float() * (embedded.float().norm() / rows[places].norm())
        for index, miss in enumerate(self._row_changes(matrix, rows, used)):
            self.sums[matrix.name][index] += miss[places].mul_(gradient).square_().sum().item()

    def _add(self, matrix: Matrix, weight: Tensor, x: Tensor, gradient: Tensor) -> None:
        if not peak(x) < torch.inf:
            self.sums[matrix.name] += torch.nan
            return
        for index, change in enumerate(self._output_changes(matrix, weight.float(), x.float())):
            self.sums[matrix.name][index] += change.mul_(gradient.float()).square_().sum().item()

    def _row_changes(self, matrix: Matrix, rows: Tensor, used: Tensor) -> Iterator[Tensor]:
        return (scheme.plain(rows, peak(rows)).dequantize().sub_(rows) for scheme in self.schemes[matrix.name])

    def _output_changes(self, matrix: Matrix, weight: Tensor, x: Tensor) -> Iterator[Tensor]:
        exact = F.linear(x, weight) if self.schemes[matrix.name] else x
        for scheme in self.schemes[matrix.name]:
            scale = scheme.input_scale(peak(x)).item() if scheme.activations == "static" else None
            yield F.linear(scheme.simulate_input(x, scale), scheme.plain(weight, peak(weight)).dequantize()).sub_(exact)
