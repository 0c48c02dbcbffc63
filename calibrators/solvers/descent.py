"""Calibrator `descent`: `gptq`, then a pass of block coordinate descent, aimed with what else is known of the layer.

Where it is `Guided`, held-out tokens decide how much of the earlier errors a matrix makes up for. And the rows of an
attention head make up for each other's errors as columns do, which BoA (Kim et al., 2024) and YAQA (Tseng et al., 2025)
showed to help.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import ClassVar

import torch
from torch import Tensor

from calibrators.formats import Scheme
from calibrators.formats.scheme import Quantized
from calibrators.formats.search import Search, Tensors
from calibrators.numerics import diagonal_blocks
from calibrators.products import roughly
from calibrators.solvers.cholesky import Cholesky
from calibrators.solvers.feedback import Grouping, improve_panel
from calibrators.solvers.gptq import CORRECTION, Gptq, Solver, shared, solve
from calibrators.solvers.moments import Guided, Moments, row_sample, sampled_rows

_OWN_DAMPING = 0.1  # shrinks second moments toward their diagonal
_FLATTER = 3.0  # rounded or smoothed inputs, and the large errors of codebooks, want this many times the damping
_RIDGE = 3.0  # of the second regression, which sees only the strongest directions of the input
_TRUST = 0.8  # held-out tokens are of the same kind of text, so they overrate a correction
_ROW_GROUPS = 8


@dataclass(frozen=True, eq=False)
class Factors:
    """The factorisations of one input's Hessian, with the columns in the order of rounding."""

    solver: Solver
    hessian: Tensor  # damped
    size: int
    tokens: float

    @staticmethod
    def of(inputs: Moments, grouping: Grouping, damping: float) -> "Factors":
        solver = solve(inputs, grouping, damping, _OWN_DAMPING)
        hessian = inputs.damped(solver.order, solver.scale, damping, _OWN_DAMPING)
        return Factors(solver, hessian, grouping.block, inputs.tokens)

    @cached_property
    def blocks(self) -> tuple[Tensor, Tensor]:
        """Return the inverses of the Hessian's diagonal blocks, and their upper Cholesky factors."""
        blocks = diagonal_blocks(self.hessian, self.size).double()
        inverses = torch.cholesky_inverse(torch.linalg.cholesky_ex(blocks)[0])
        return inverses.float(), torch.linalg.cholesky_ex(inverses)[0].mT.float().contiguous()

    @cached_property
    def regressions(self) -> tuple[Cholesky, Cholesky]:
        """Return rough factors of the Hessian, as it is and with a strong ridge added."""
        hessian = self.hessian.clone()
        hessian.diagonal().add_(_RIDGE)
        return self.solver.factor.rough(), Cholesky.of(hessian, self.solver.factor.width).rough()


@dataclass(frozen=True)
class Descent(Gptq):
    damping: float = 0.05

    name = "descent"
    # These are options of `gptq` alone.
    follows_source: ClassVar[bool] = True  # type: ignore[misc]
    shifts_rows: ClassVar[bool] = True  # type: ignore[misc]
    is_guided: ClassVar[bool] = True
    bytes_per_weight: ClassVar[int] = 36
    square_matrices: ClassVar[int] = 8

    def factor_operations(self, width: int) -> float:
        return 2 * super().factor_operations(width)  # with and without the ridge

    def solve_operations(self, rows: int, width: int) -> float:
        return super().solve_operations(rows, width) + 3 * rows * width**2

    def encode(self, weight: Tensor, scheme: Scheme, amax: float, inputs: Moments | None) -> Quantized:
        assert inputs is not None
        energy = inputs.importance if scheme.weights.needs_search else None
        of_a_row = scheme.weights.search(weight[:1], amax, energy)
        damping = self.damping * (_FLATTER if scheme.inputs or of_a_row.element.vector > 1 else 1)
        factors = shared(Factors.of, inputs, Grouping.of(of_a_row, weight), damping)
        solver = factors.solver
        target, sensitivity = solver.columns(weight.float()), None
        if isinstance(inputs, Guided):
            target += _correction(weight.float(), inputs, factors)
            sensitivity = inputs.guide.sensitivity if scheme.weights.tile_rows == 1 else None
        elif (pull := inputs.pull(weight.float())) is not None:
            target.add_(solver.factor.solve(solver.columns(pull)), alpha=CORRECTION / solver.scale)

        def rounded(wanted: Tensor) -> tuple[Tensor, Tensors]:
            search = scheme.weights.search(solver.rows(wanted).to(weight.dtype), amax, energy)
            columns = wanted.clone(memory_format=torch.contiguous_format)
            search = solver.shift(columns, search, None)
            scales = solver.round(columns, search)
            self.improve(columns, scales, wanted, search, factors)
            return columns, solver.pack(columns, scales, search)

        stored = rounded(target)[1] if sensitivity is None else _by_rows(target, sensitivity, rounded)
        return Quantized(scheme, weight.shape, **stored)

    def improve(self, columns: Tensor, scales: Tensor, target: Tensor, search: Search, factors: Factors) -> None:
        """Round each block again with the others fixed, and keep that in the rows where it is better. In place."""
        miss, size, (inverses, uppers) = roughly(columns - target), search.size, factors.blocks
        hessian, places = factors.hessian, factors.solver.places(size)
        for span, _ in factors.solver.factor.panels:
            blocks = slice(span.start // size, span.stop // size)
            slopes, own = (roughly(hessian[span]) @ miss).float(), (inverses[blocks], uppers[blocks])
            miss[span] += improve_panel(
                columns[span], scales[blocks], slopes, hessian[span, span], own, search, places[blocks]
            )


def correction_operations(rows: int, width: int) -> float:
    """Count the floating-point operations that `_correction` takes beyond those of a matrix with no guide."""
    return (2 * rows + 14 * sampled_rows(rows)) * width**2


def _correction(weight: Tensor, inputs: Guided, factors: Factors) -> Tensor:
    """Return the blend of ridge regressions on the earlier errors that does best on held-out tokens, `[in, out]`.

    The blend is chosen on a sample of the rows. Regressions are linear, so the whole matrix then needs only two.
    """
    solver, held_out, residual, sample = factors.solver, inputs.held_out, inputs.guide.residual, row_sample(len(weight))
    pairs = [] if residual is None else [(residual[0], residual[1, sample])]
    pull, held_out_pull = inputs.pull(weight), held_out.of_rows(sample).pull(weight[sample])
    if pull is not None and held_out_pull is not None:
        pairs.append((pull, held_out_pull))
    if not pairs:
        return weight.new_zeros(())
    pulls, regressions = [pull for pull, _ in pairs], factors.regressions

    def regressed(factor: Cholesky, pull: Tensor) -> Tensor:
        return factor.solve(solver.columns(pull.to(factor.upper.dtype)))

    sampled = torch.cat([pull[sample] for pull in pulls]) / solver.scale
    trials = torch.cat([solver.rows(regressed(factor, sampled)) for factor in regressions]).float()
    moved, trials = (x.view(2 * len(pulls), -1).double() for x in (trials @ held_out.second, trials))
    normal, wanted = trials @ moved.T, torch.stack([pull for _, pull in pairs]).sum(0).flatten().double()
    normal.diagonal().mul_(1.01).add_(1e-30)
    solution = torch.linalg.solve_ex(normal, trials @ wanted)[0]
    coefficients = solution.mul_(_TRUST).nan_to_num_(0, 0, 0).clamp_(-1, 1).float().view(2, -1) / solver.scale
    total = weight.new_zeros(weight.shape[::-1])
    for factor, shares in zip(regressions, coefficients, strict=True):
        total += regressed(factor, reduce(Tensor.add_, map(torch.mul, pulls, shares)))
    return total


def _by_rows(target: Tensor, sensitivity: Tensor, rounded: Callable[[Tensor], tuple[Tensor, Tensors]]) -> Tensors:
    """Round each head's rows a group at a time, the most sensitive first, and let later rows make up for the errors."""
    heads, rows, _ = sensitivity.shape
    metric = sensitivity / sensitivity.diagonal(0, 1, 2).mean(1).clamp(min=1e-30)[:, None, None]
    order = metric.diagonal(0, 1, 2).mul_(1 + _OWN_DAMPING).add_(0.01).argsort(dim=1, descending=True, stable=True)
    metric = metric.take_along_dim(order[:, :, None], 1).take_along_dim(order[:, None], 2)
    order += rows * torch.arange(heads, device=order.device)[:, None]
    wanted, step, parts = target[:, order], -(-rows // _ROW_GROUPS), []  # [in, heads, rows]
    for first in range(0, rows, step):
        current, later = slice(first, first + step), slice(first + step, None)
        columns, stored = rounded(wanted[..., current].flatten(1))
        parts.append(stored)
        pull = torch.linalg.solve_ex(metric[:, later, later], metric[:, later, current])[0]
        miss = columns.unflatten(1, (heads, -1)) - wanted[..., current]
        wanted[..., later] -= torch.einsum("hlo,iho->ihl", pull, miss)
    back = torch.cat([part.flatten() for part in order.split(step, 1)]).argsort()
    return {
        name: torch.cat([part[name] for part in parts])[back] if tensor.ndim else tensor
        for name, tensor in parts[0].items()
    }
