"""A Cholesky factor in panels, so that factoring and solving are nearly all matrix products.

LAPACK's routines run at a third to two thirds of the rate of a product, and do not take the route that
`calibrators.products` chooses. Only the diagonal panels are inverted: a whole inverse would cost three times as much.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Cholesky:
    """Holds R, upper triangular, with RRᵀ the matrix that was factored."""

    upper: Tensor  # R above its diagonal panels. The rest is left over, and never read
    panels: list[tuple[slice, Tensor]]  # each one's span, and the inverse of R's diagonal block there

    @staticmethod
    def of(matrix: Tensor, width: int) -> "Cholesky":
        """Factor a symmetric matrix in its own memory. If it is not positive definite, the panels hold NaN."""
        panels = []
        for start in reversed(range(0, len(matrix), width)):
            span, later = slice(start, start + width), slice(start + width, None)
            matrix[: span.stop, span].addmm_(matrix[: span.stop, later], matrix[span, later].T, alpha=-1)
            # With its rows and columns reversed, a lower factor is the upper one that is wanted.
            lower, failed = torch.linalg.cholesky_ex(matrix[span, span].flip(0, 1))
            identity = torch.eye(len(lower), dtype=lower.dtype, device=lower.device)
            inverse = torch.linalg.solve_triangular(lower, identity, upper=False).flip(0, 1)
            inverse = inverse.masked_fill_(failed != 0, torch.nan).contiguous()
            matrix[:start, span] = matrix[:start, span] @ inverse.T
            panels.append((span, inverse))
        return Cholesky(matrix, panels[::-1])

    @property
    def has_failed(self) -> bool:
        """A failure spreads to every panel that is factored after it, and the first is factored last."""
        return not self.panels[0][1].isfinite().all()

    def half_solve(self, right: Tensor) -> Tensor:
        """Turn `right`, `[in, any]`, into R⁻¹·right in place."""
        for span, inverse in reversed(self.panels):
            right[span] = inverse @ right[span].addmm_(self.upper[span, span.stop :], right[span.stop :], alpha=-1)
        return right

    def solve(self, right: Tensor) -> Tensor:
        """Turn `right`, `[in, any]`, into (RRᵀ)⁻¹·right in place."""
        self.half_solve(right)
        for span, inverse in self.panels:
            right[span].addmm_(self.upper[: span.start, span].T, right[: span.start], alpha=-1)
            right[span] = inverse.T @ right[span]
        return right
