"""Calibrator `gptq`: round column by column, and let the columns still to come make up for each error.

Three things set it apart from plain GPTQ (Frantar et al., 2022), none of which shows in the stored format. Each block's
scale is picked inside the loop, by the loss that it leads to. Columns go in order of importance, within blocks that do
too. And the target is the source model's output, so a matrix also makes up for the errors of those before it.

Errors pass from panel to panel through the Hessian's own Cholesky factor, as in LDLQ (Chee et al., 2023). That gives
GPTQ's codes without its inverse.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from calibrators.formats import Scheme
from calibrators.formats.scheme import Quantized
from calibrators.formats.search import Search, Tensors
from calibrators.solvers.calibrator import Calibrator
from calibrators.solvers.cholesky import Cholesky
from calibrators.solvers.feedback import Grouping, round_block, round_panel
from calibrators.solvers.imatrix import Hessian
from calibrators.solvers.moments import Moments

CORRECTION = 0.5  # the share of the inputs' drift that is made up for; all of it would overfit
_TRIED_COLUMNS = 128  # the most important ones, which decide a row's scale; more gain little

T = TypeVar("T")
_shared: Any = WeakIdKeyDictionary()


@dataclass(frozen=True)
class Solver:
    """A solver holds what follows from the inputs alone, with the columns in the order of rounding."""

    order: Tensor  # [in]
    factor: Cholesky  # of the damped Hessian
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

    def lead(self, pull: Tensor | None) -> Tensor | None:
        """Return what makes up for a share of the drift, given its pull, in the form that `round` takes."""
        if pull is None:
            return None
        return self.factor.half_solve(self.columns(pull).mul_(CORRECTION / self.scale))

    def shift(self, columns: Tensor, search: Search, lead: Tensor | None) -> Search:
        """Return the search with each row's scale picked by the loss that it leads to in the first columns."""
        span, inverse = self.factor.panels[0]

        def pick(steps: Tensor) -> Tensor:
            block = columns[span] if lead is None else torch.addmm(columns[span], inverse.T, lead[span])
            factor = inverse[:_TRIED_COLUMNS, :_TRIED_COLUMNS]
            return round_block(block[:_TRIED_COLUMNS], factor, steps, None, search.element)[0]

        return search.shifted(pick)

    def round(self, columns: Tensor, search: Search, lead: Tensor | None = None) -> Tensor:
        """Round the columns in place, and return the scales, `[blocks, out, ...]`. It uses up `lead`."""
        scales, size, places = [], search.size, self.places(search.size)
        misses = torch.zeros_like(columns) if lead is None else lead  # a panel's lead, until it has been rounded
        for span, inverse in self.factor.panels:
            earlier = misses[span].addmm_(self.factor.upper[: span.start, span].T, misses[: span.start])
            panel = torch.addmm(columns[span], inverse.T, earlier)
            rounded, _, chosen = round_panel(panel, inverse, search, places[span.start // size : span.stop // size])
            torch.sub(columns[span], rounded, out=misses[span])
            columns[span] = rounded
            scales.append(chosen)
        return torch.cat(scales)

    def pack(self, columns: Tensor, scales: Tensor, search: Search) -> Tensors:
        stored = scales.view(torch.uint8).index_select(0, self.places(search.size).argsort()).view(scales.dtype)
        weight = columns.index_select(0, self.order.argsort()).T
        return search.pack_rounded(weight, stored.transpose(0, 1).contiguous())


def shared(compute: Callable[..., T], source: Any, *settings: Hashable) -> T:
    """Compute `compute(source, *settings)` once for each input, which a fused group's matrices share.

    `source` is the input's moments, or something that was made of them in this way. The result lives as long,
    unless other settings replace it: the runs of a sweep share moments, and factors are too large to keep for each.
    """
    known = _shared.setdefault(source.second if isinstance(source, Moments) else source, {})
    if settings not in (results := known.setdefault(compute, {})):
        results.clear()
        results[settings] = compute(source, *settings)
    return results[settings]


@dataclass(frozen=True)
class Gptq(Hessian):
    damping: float = 0.1  # relative to the Hessian's mean diagonal
    follows_source: bool = field(default=True, kw_only=True)
    shifts_rows: bool = field(default=True, kw_only=True)  # search the scales of FP8 that has one for each row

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
        return 4 if self.follows_source else 1

    def factor_operations(self, width: int) -> float:
        return width**3 / 3

    def solve_operations(self, rows: int, width: int) -> float:
        # The error feedback is half a product, and making up for the drift takes one and a half.
        return (4 if self.follows_source else 1) * rows * width**2

    def refusal(self, scheme: Scheme) -> str | None:
        return Calibrator.refusal(self, scheme)  # it needs no short blocks

    def encode(self, weight: Tensor, scheme: Scheme, amax: float, inputs: Moments | None) -> Quantized:
        assert inputs is not None
        search = scheme.weights.search(weight, amax, inputs.importance if scheme.weights.needs_search else None)
        solver, values = shared(solve, inputs, Grouping.of(search, weight), self.damping), weight.float()
        lead, columns = solver.lead(inputs.pull(values) if self.follows_source else None), solver.columns(values)
        del values
        search = solver.shift(columns, search, lead) if self.shifts_rows else search
        scales = solver.round(columns, search, lead)
        del lead
        return Quantized(scheme, weight.shape, **solver.pack(columns, scales, search))


def solve(inputs: Moments, grouping: Grouping, damping: float, own_damping: float = 0.0) -> Solver:
    """Factor the Hessian. `damping` is relative to its mean diagonal, and `own_damping` to each column's entry."""
    energy, (vector, size, width) = inputs.second.diagonal(), grouping
    vectors = energy.view(-1, size // vector, vector).amax(-1).argsort(dim=-1, descending=True, stable=True)
    within = (vector * vectors[..., None] + torch.arange(vector, device=energy.device)).flatten(1)
    blocks = energy.view(-1, size).amax(-1).argsort(descending=True, stable=True)
    order = (within[blocks] + size * blocks[:, None]).flatten()
    scale = energy.double().mean().item() or 1.0
    factor = Cholesky.of(inputs.damped(order, scale, damping, own_damping), width)
    if factor.has_failed:
        raise ValueError("the inputs' Hessian is not positive definite, even with damping; raise the damping")
    return Solver(order, factor, scale)
