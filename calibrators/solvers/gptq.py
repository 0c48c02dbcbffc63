"""Calibrator `gptq`: round column by column, and let the columns still to come make up for each error.

Three things set it apart from plain GPTQ (Frantar et al., 2022), none of which shows in the stored format. Each block's
scale is picked inside the loop, by the loss that it leads to. Columns go in order of importance, within blocks that do
too. And the target is the source model's output, so a matrix also makes up for the errors of those before it.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from calibrators.formats import Scheme
from calibrators.formats.scheme import Quantized
from calibrators.formats.search import Search, Tensors
from calibrators.solvers.calibrator import Calibrator
from calibrators.solvers.feedback import panel_width, round_block, round_panel
from calibrators.solvers.imatrix import Hessian
from calibrators.solvers.moments import Moments

_CORRECTION = 0.5  # the share of the inputs' drift that is made up for; all of it would overfit
_TRIED_COLUMNS = 128  # the most important ones, which decide a row's scale; more gain little

T = TypeVar("T")
_shared: WeakKeyDictionary[object, dict[Hashable, Any]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Solver:
    """A solver holds what follows from the inputs alone, with the columns in the order of rounding."""

    order: Tensor  # [in]
    factor: Tensor  # U, upper triangular, with UᵀU the inverse of the damped Hessian
    scale: float  # the Hessian's mean diagonal, which was divided out

    def columns(self, matrix: Tensor) -> Tensor:
        """Turn `[out, in]` into `[in, out]`, in the order of rounding."""
        return matrix.T.contiguous().index_select(0, self.order)

    def rows(self, columns: Tensor) -> Tensor:
        """Undo `columns`."""
        return columns.index_select(0, self.order.argsort()).T.contiguous()

    def places(self, size: int) -> Tensor:
        """Return the index in a row of each block, in the order of rounding."""
        return self.order[::size] // size

    def correct(self, columns: Tensor, weight: Tensor, drift: Tensor | None) -> Tensor:
        """Move the columns, in place, to make up for a share of the drift."""
        if drift is None:
            return columns
        pull = self.columns(weight.float() @ drift)
        return columns.addmm_(self.factor.T, self.factor @ pull, alpha=_CORRECTION / self.scale)

    def shift(self, columns: Tensor, search: Search) -> Search:
        """Return the search with each row's scale picked by the loss that it leads to in the first columns."""
        block, factor = columns[:_TRIED_COLUMNS], self.factor[:_TRIED_COLUMNS, :_TRIED_COLUMNS]
        return search.shifted(lambda steps: round_block(block, factor, steps, None, search.element)[0])

    def round(self, columns: Tensor, search: Search) -> Tensor:
        """Round the columns in place, and return the scales, `[blocks, out, ...]`."""
        scales, width, size, places = [], panel_width(search, columns), search.size, self.places(search.size)
        for start in range(0, len(columns), width):
            span = slice(start, start + width)
            blocks = places[start // size : span.stop // size]
            _, errors, chosen = round_panel(columns[span], self.factor[span, span], search, blocks)
            columns[span.stop :].addmm_(self.factor[span, span.stop :].T, errors, alpha=-1)
            scales.append(chosen)
        return torch.cat(scales)

    def pack(self, columns: Tensor, scales: Tensor, search: Search) -> Tensors:
        stored = scales.view(torch.uint8).index_select(0, self.places(search.size).argsort()).view(scales.dtype)
        return search.pack(columns.index_select(0, self.order.argsort()).T, stored.transpose(0, 1).contiguous())


def shared(compute: Callable[..., T], source: object, *settings: Hashable) -> T:
    """Compute `compute(source, *settings)` once while `source` lives: a fused group's matrices share one input."""
    known, key = _shared.setdefault(source, {}), (compute, settings)
    if key not in known:
        known[key] = compute(source, *settings)
    return known[key]


@dataclass(frozen=True)
class Gptq(Hessian):
    damping: float = 0.1  # relative to the Hessian's mean diagonal
    follows_source: bool = field(default=True, kw_only=True)
    shifts_rows: bool = field(default=False, kw_only=True)  # search the scales of FP8 that has one for each row

    name = "gptq"
    headroom: ClassVar[float] = 1.5
    leaves: ClassVar[float] = 0.3
    has_feedback: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not isinstance(self.damping, int | float) or not 1e-4 <= self.damping <= 100:
            raise ValueError(f"damping must be a number from 0.0001 to 100; got {self.damping!r}")
        for option in ("follows_source", "shifts_rows"):
            if not isinstance(value := getattr(self, option), bool):
                raise ValueError(f"{option} must be true or false; got {value!r}")

    @property
    def square_matrices(self) -> int:  # type: ignore[override]
        return 6 if self.follows_source else 1

    def factor_operations(self, width: int) -> float:
        return 4 / 3 * width**3

    def solve_operations(self, rows: int, width: int) -> float:
        # The error feedback is half a product, and making up for the drift takes three.
        return (7 if self.follows_source else 1) * rows * width**2

    def refusal(self, scheme: Scheme) -> str | None:
        if scheme.weights.has_one_scale:
            return "the parts of a fused matrix are rounded as one, under one scale"
        return Calibrator.refusal(self, scheme)

    def encode(self, weight: Tensor, scheme: Scheme, amax: float, inputs: Moments | None) -> Quantized:
        assert inputs is not None
        search = scheme.weights.search(weight, amax, inputs.importance if scheme.weights.needs_search else None)
        solver = shared(solve, inputs, search.size, self.damping)
        columns = solver.correct(solver.columns(weight.float()), weight, inputs.drift if self.follows_source else None)
        search = solver.shift(columns, search) if self.shifts_rows else search
        return Quantized(scheme, weight.shape, **solver.pack(columns, solver.round(columns, search), search))


def solve(inputs: Moments, size: int, damping: float, own_damping: float = 0.0) -> Solver:
    """Factor the Hessian. `damping` is relative to its mean diagonal, and `own_damping` to each column's entry."""
    energy = inputs.second.diagonal()
    within = energy.view(-1, size).argsort(dim=-1, descending=True, stable=True)
    blocks = energy.view(-1, size).amax(-1).argsort(descending=True, stable=True)
    order = (within[blocks] + size * blocks[:, None]).flatten()
    scale = energy.double().mean().item() or 1.0
    # With the order reversed, the inverse of the Hessian's own Cholesky factor is the one wanted.
    hessian = inputs.damped(order.flip(0), scale, damping, own_damping)
    lower, failed = torch.linalg.cholesky_ex(hessian)
    del hessian  # each of these is as large as the moments, so no more than two are held at once
    if failed:
        raise ValueError("the inputs' Hessian is not positive definite, even with damping; raise the damping")
    inverse = torch.eye(len(lower), device=lower.device).T
    torch.linalg.solve_triangular(lower, inverse, upper=False, out=inverse)
    del lower
    inverse = inverse.flip(0, 1)
    return Solver(order, inverse.contiguous(), scale)
