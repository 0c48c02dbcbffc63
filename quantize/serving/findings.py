"""What one rule finds, and the verdict that an engine's findings add up to."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Literal, NamedTuple

from quantize.errors import some
from quantize.module_names import condense
from quantize.serving.assignment import Verdict

Kind = Literal["no", "unknown", "note", "argument"]


class Finding(NamedTuple):
    kind: Kind
    text: str


Findings = Iterator[Finding]


def find(kind: Kind, text: str, names: Iterable[str] | None = None) -> Findings:
    """Yield one finding. If `names` are given they fill the `{}` in the text, and if they are none, yield nothing."""
    if names is None:
        yield Finding(kind, text)
    elif condensed := condense(names):
        yield Finding(kind, text.replace("{}", some(condensed), 1))


no, unknown, note = partial(find, "no"), partial(find, "unknown"), partial(find, "note")


def verdict(findings: Iterable[Finding]) -> Verdict:
    """Add up the findings. Doubts and notes are left out once there is a certain obstacle."""
    distinct = list(dict.fromkeys(findings))

    def texts(kind: Kind) -> tuple[str, ...]:
        return tuple(finding.text for finding in distinct if finding.kind == kind)

    if texts("no"):
        return Verdict("no", texts("no"))
    status: Literal["unknown", "yes"] = "unknown" if texts("unknown") else "yes"
    return Verdict(status, texts("unknown"), texts("note"), arguments=texts("argument"))
