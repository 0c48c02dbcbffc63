"""What the plan needs to know about an export. Each export implements this."""

from collections.abc import Iterable, Mapping
from typing import Protocol

from calibrators.formats import Scheme
from quantize.config.recipe import Recipe, Role, Rule
from quantize.jsonfile import Json
from quantize.planning.plan import Choice, Draft, Fate, Invocation, Plan
from quantize.source.matrices import Matrix
from quantize.source.weights import Weights


class Limits(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def default_serve(self) -> tuple[str, ...]: ...

    @property
    def quantizes_tied_head(self) -> bool:
        """Say whether a tied lm_head that a rule selects becomes a matrix of its own."""

    def scheme(self, rule: Rule, recipe: Recipe) -> Scheme:
        """Return the rule's scheme as this format stores it, or raise ValueError."""

    def followers(self, source: Weights) -> Mapping[str, Role]:
        """Return the matrices that take the rule for some role of the decoder, unless another rule selects them."""

    def fitted(self, source: Weights, recipe: Recipe, matrix: Matrix, choice: Choice) -> Choice | str:
        """Return what the rule's choice becomes for this matrix, or why it is not quantized."""

    def unit_of(self, source: Weights, matrix: Matrix) -> str | None:
        """Name the matrices that must share this one's scheme, or return None if a budget cannot raise it."""

    def times_stored(self, source: Weights, matrix: Matrix) -> int:
        """Count the files that each hold a copy of the matrix."""

    def plain_bytes(self, source: Weights, name: str) -> int:
        """Return the bytes written for a tensor that is not quantized."""

    def problems(self, draft: Draft) -> Iterable[str]:
        """Say why the assignment cannot be stored."""

    def warnings(self, draft: Draft) -> Iterable[str]:
        """Say what the user should know of an assignment that can be stored."""

    def fates(self, draft: Draft) -> Mapping[str, Fate]:
        """Return the fates of the source's tensors that this format treats in a way of its own."""

    def nbytes(self, matrix: Matrix, choice: Choice) -> int:
        """Return the bytes written for a quantized matrix, scales included."""

    def invocation(self, draft: Draft) -> Invocation:
        """Say what the command that runs the checkpoint has to name."""

    def overhead_bytes(self, draft: Draft) -> int:
        """Return the bytes that the weight files hold beside the source's tensors, if the format adds much."""

    def configs(self, plan: Plan) -> Mapping[str, Json]:
        """Return config.json and the format's other JSON files, by name."""
