"""The question put to an engine's rules, and their answer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from calibrators.schemes import Scheme
from quantize.jsonfile import Json
from quantize.source.weights import Weights


@dataclass(frozen=True)
class Assignment:
    """A checkpoint that is planned (`weights` is its source) or written (`weights` is itself)."""

    export: str
    weights: Weights
    schemes: Mapping[str, Scheme]  # by matrix name; a matrix that is absent is not quantized
    encoded: frozenset[str]  # matrices whose block scales are packed
    kv_cache: bool


@dataclass(frozen=True)
class Verdict:
    status: Literal["yes", "no", "unknown"]
    reasons: tuple[str, ...] = ()

    def as_json(self) -> Json:
        return {"status": self.status, "reasons": list(self.reasons)}
