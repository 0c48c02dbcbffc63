"""A Cholesky factor with the inverses of its diagonal panels. A whole inverse would cost three times as much.

On a CPU, factoring and solving go panel by panel, as matrix products: LAPACK's routines reach a third to two thirds of
a product's rate, and do not take the route that `calibrators.products` chooses. A GPU pays by the launch, and uses its
own routines.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from calibrators.products import roughly


@dataclass(frozen=True, eq=False)
class Cholesky:
    """Holds R, upper triangular, with RRᵀ the matrix that was factored."""

    upper: Tensor  # R. On a CPU only what lies above the diagonal panels is R's
    panels: list[tuple[slice, Tensor]]  # each one's span, and the inverse of R's diagonal block there

    @staticmethod
    def of(matrix: Tensor, width: int) -> "Cholesky":
        """Factor a symmetric matrix, and use it up. If it is not positive definite, `has_failed` says so."""
        spans = [slice(start, start + width) for start in range(0, len(matrix), width)]
        if not matrix.is_cpu:
            matrix.copy_(_upper_factor(matrix))
            blocks = [matrix[span, span] for span in spans]
            whole = len(matrix) // width
            inverses = [*(_inverse(torch.stack(blocks[:whole])) if whole else ()), *map(_inverse, blocks[whole:])]
            return Cholesky(matrix, list(zip(spans, inverses, strict=True)))
        panels = []
        for span in reversed(spans):
            later = slice(span.stop, None)
            matrix[: span.stop, span].addmm_(matrix[: span.stop, later], matrix[span, later].T, alpha=-1)
            panels.append((span, inverse := _inverse(_upper_factor(matrix[span, span]))))
            matrix[: span.start, span] = matrix[: span.start, span] @ inverse.T
        return Cholesky(matrix, panels[::-1])

    @property
    def width(self) -> int:
        """Return the number of columns in a panel."""
        return len(self.panels[0][1])

    @property
    def has_failed(self) -> bool:
        """A failure leaves NaN, which spreads to the first panel, since that is factored last."""
        return not self.panels[0][1].isfinite().all()

    def rough(self) -> "Cholesky":
        """Return the factor in the dtype that solves fastest, for solutions that two digits are enough for."""
        if not self.upper.is_cpu:  # a GPU has no triangular solve in bfloat16
            return self
        return Cholesky(roughly(self.upper), [(span, roughly(inverse)) for span, inverse in self.panels])

    def inverse(self) -> Tensor:
        """Return (RRᵀ)⁻¹."""
        if not self.upper.is_cpu:
            return torch.cholesky_inverse(self.upper.flip(0, 1)).flip(0, 1)  # reversed, R is a lower factor
        half, whole = torch.zeros_like(self.upper), torch.empty_like(self.upper)
        for span, inverse in self.panels:  # R⁻¹ is triangular too, and the result symmetric
            before, through = slice(span.start), slice(span.stop)
            half[span, span] = inverse
            half[before, span] = half[before, before] @ self.upper[before, span] @ -inverse
            whole[through, span] = half[through, through].T @ half[through, span]
            whole[span, before] = whole[before, span].T
        return whole

    def half_solve(self, right: Tensor) -> Tensor:
        """Return R⁻¹·right for `right`, `[in, any]`, which is used up."""
        if not right.is_cpu:
            return torch.linalg.solve_triangular(self.upper, right, upper=True).contiguous()
        for span, inverse in reversed(self.panels):
            right[span].addmm_(self.upper[span, span.stop :], right[span.stop :], alpha=-1)
            right[span] = inverse @ right[span]
        return right

    def solve(self, right: Tensor) -> Tensor:
        """Return (RRᵀ)⁻¹·right for `right`, `[in, any]`, which is used up."""
        right = self.half_solve(right)
        if not right.is_cpu:
            return torch.linalg.solve_triangular(self.upper.T, right, upper=False).contiguous()
        for span, inverse in self.panels:
            right[span].addmm_(self.upper[: span.start, span].T, right[: span.start], alpha=-1)
            right[span] = inverse.T @ right[span]
        return right


def _upper_factor(matrix: Tensor) -> Tensor:
    """With its rows and columns reversed, a lower factor is the upper one that is wanted."""
    lower, failed = torch.linalg.cholesky_ex(matrix.flip(0, 1))
    return lower.flip(0, 1).masked_fill_(failed != 0, torch.nan)


def _inverse(upper: Tensor) -> Tensor:
    identity = torch.eye(upper.shape[-1], device=upper.device)
    return torch.linalg.solve_triangular(upper, identity, upper=True).contiguous()
