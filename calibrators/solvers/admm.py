"""Calibrator `admm`: `descent`, with annealed ADMM (Boyd et al., 2011) in place of its pass over the blocks.

Error feedback never goes back on a code, and a pass of descent stops at the first local minimum. Here each step rounds
the whole matrix, and then moves it by what the output asks for. The pull toward the grid starts too weak to hold any
code, and grows until they all settle.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from calibrators.formats.search import Search, select
from calibrators.products import rough
from calibrators.solvers.cholesky import Cholesky
from calibrators.solvers.descent import Descent, Factors
from calibrators.solvers.gptq import shared

# The first and last penalty, in units of a column's stiffness. Codes settle at about 1.
_WEAKEST, _STRONGEST = 0.8, 1.45
_RIDGE = 0.7  # times the Hessian's own diagonal
_FEWEST_TOKENS = 2.5  # for each input channel. With fewer, the steps cost more than the forward passes, and fit noise


@dataclass(frozen=True)
class _Preconditioner:
    """Exact ADMM inverts H + penalty at each step. A single (H + R)⁻¹ has the same fixed points, and does as well."""

    add_product: Callable[[Tensor, Tensor], Tensor]  # with R(H + R)⁻¹, whose columns are in their own order
    stiffness: Tensor  # [in]: the cost of an error in one column, once the others have made up for it under that ridge
    over_ridge: Tensor  # stiffness / R

    @staticmethod
    def of(factors: Factors) -> "_Preconditioner":
        back = factors.solver.order.argsort()
        matrix = factors.hessian.index_select(0, back).index_select(1, back)
        ridge = matrix.diagonal() * _RIDGE
        matrix.diagonal().add_(ridge)
        matrix = Cholesky.of(matrix, factors.solver.factor.width).inverse()
        stiffness = 1 / matrix.diagonal() - ridge
        return _Preconditioner(rough(matrix.mul_(ridge[:, None])), stiffness, stiffness / ridge)


@dataclass(frozen=True)
class Admm(Descent):
    steps: int = 16

    name = "admm"

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self.steps) is not int or not 2 <= self.steps <= 1000:
            raise ValueError(f"steps must be a whole number from 2 to 1000; got {self.steps!r}")

    def for_tokens(self, tokens: float, width: int) -> Descent:
        return self if tokens >= _FEWEST_TOKENS * width else Descent(self.damping)

    def factor_operations(self, width: int) -> float:
        return super().factor_operations(width) + width**3

    def rough_operations(self, rows: int, width: int) -> float:
        return 2 * self.steps * rows * width**2

    def improve(self, columns: Tensor, scales: Tensor, target: Tensor, search: Search, factors: Factors) -> None:
        """Anneal the codes. A row that does not gain, as when the inputs span few directions, keeps its old ones."""
        if self.for_tokens(factors.tokens, len(columns)) is not self:
            super().improve(columns, scales, target, search, factors)
            return
        solver, preconditioner = factors.solver, shared(_Preconditioner.of, factors)
        rounded, picked = _anneal(solver.rows(target), search, preconditioner, self.steps)
        rounded = solver.columns(rounded)
        excess = (factors.hessian @ (rounded + columns).sub_(target, alpha=2)).mul_(rounded - columns).sum(0)
        torch.where(excess < 0, rounded, columns, out=columns)
        picked = picked.transpose(0, 1).contiguous()
        picked = picked.view(torch.uint8).index_select(0, solver.places(search.size)).view(picked.dtype)
        scales.copy_(select(torch.stack((scales, picked)), (excess < 0).long().expand(len(scales), -1)))


def _anneal(target: Tensor, search: Search, preconditioner: _Preconditioner, steps: int) -> tuple[Tensor, Tensor]:
    """Return the rounded `[out, in]` and its scales. `free` less its rounding is ADMM's scaled dual variable."""
    free, growth = target.clone(), (_STRONGEST / _WEAKEST) ** (1 / (steps - 1))
    for step in range(steps):
        rounded, _ = search.project(free, preconditioner.stiffness)
        penalty, kept = (_WEAKEST * growth ** (step - 1), 1 / growth) if step else (_WEAKEST, 1.0)
        dual = free.sub_(rounded)
        pull = rounded.sub_(target).addcmul_(dual, preconditioner.over_ridge, value=-penalty)
        preconditioner.add_product(torch.add(target, dual, alpha=kept, out=free), pull)
    return search.project(free, preconditioner.stiffness)
