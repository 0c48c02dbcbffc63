"""What one rule finds, and the verdict that an engine's findings add up to."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from quantize.errors import some
from quantize.module_names import condense
from quantize.serving.assignment import Verdict

Kind = Literal["no", "unknown", "note", "argument"]


class Finding(NamedTuple):
    kind: Kind
    text: str


Findings = Iterator[Finding]


def no(reason: str, names: Iterable[str] | None = None) -> Findings:
    """With `names`, there is a finding only if there are some, and they fill the `{}` in the reason."""
    return _found("no", reason, names)


def unknown(reason: str, names: Iterable[str] | None = None) -> Findings:
    return _found("unknown", reason, names)


def note(text: str, names: Iterable[str] | None = None) -> Findings:
    return _found("note", text, names)


def argument(text: str) -> Findings:
    return _found("argument", text, None)


def _found(kind: Kind, text: str, names: Iterable[str] | None) -> Findings:
    if names is None:
        yield Finding(kind, text)
    elif condensed := condense(names):
        yield Finding(kind, text.replace("{}", some(condensed), 1))


def verdict(findings: Iterable[Finding]) -> Verdict:
    """Doubts and notes are left out once there is a certain obstacle."""
    found = list(dict.fromkeys(findings))

    def texts(kind: Kind) -> tuple[str, ...]:
        return tuple(finding.text for finding in found if finding.kind == kind)

    if texts("no"):
        return Verdict("no", texts("no"))
    status: Literal["unknown", "yes"] = "unknown" if texts("unknown") else "yes"
    return Verdict(status, texts("unknown"), texts("note"), arguments=texts("argument"))
