"""What one rule finds, and the verdict that an engine's findings add up to."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from quantize.errors import some
from quantize.planning.names import condense
from quantize.planning.serving.assignment import Verdict


class Finding(NamedTuple):
    status: Literal["no", "unknown"]
    reason: str


Findings = Iterator[Finding]


def no(reason: str, names: Iterable[str] | None = None) -> Findings:
    """With `names`, there is a finding only if there are some, and they fill the `{}` in the reason."""
    return _found("no", reason, names)


def unknown(reason: str, names: Iterable[str] | None = None) -> Findings:
    return _found("unknown", reason, names)


def _found(status: Literal["no", "unknown"], reason: str, names: Iterable[str] | None) -> Findings:
    if names is None:
        yield Finding(status, reason)
    elif condensed := condense(names):
        yield Finding(status, reason.replace("{}", some(condensed), 1))


def verdict(findings: Iterable[Finding]) -> Verdict:
    """Doubts are left out once there is a certain obstacle."""
    found = list(dict.fromkeys(findings))
    for status in ("no", "unknown"):
        if reasons := tuple(finding.reason for finding in found if finding.status == status):
            return Verdict(status, reasons)
    return Verdict("yes")
