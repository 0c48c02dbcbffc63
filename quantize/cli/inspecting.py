"""The commands `inspect` and `reproduce`."""

from quantize.cli.output import print_json
from quantize.errors import QuantizeError
from quantize.inspection.differences import differences
from quantize.inspection.overview import overview
from quantize.inspection.reading import describe, find
from quantize.report.inspection import print_differences, print_overview, print_reproduction
from quantize.reproduction import reproduce as make_again

_DRY_RUN = "dry_run="


def inspect(words: list[str], as_json: bool) -> int:
    if len(words) not in (1, 2):
        raise QuantizeError("Name one file, folder or hub id, or two to compare: quantize inspect FILE_OR_DIR [OTHER]")
    described = [describe(find(word)) for word in words]
    if len(described) == 1:
        content, show = overview(described[0]), print_overview
    else:
        content = {"first": overview(described[0]), "second": overview(described[1])} | differences(*described)
        show = print_differences
    (print_json if as_json else show)(content)
    return 0


def reproduce(words: list[str], as_json: bool) -> int:
    if not words or words[0].startswith(("model=", _DRY_RUN)):
        raise QuantizeError("Name what to reproduce first: quantize reproduce FILE_OR_DIR [model=SOURCE]")
    name, *rest = words
    dry_run = next((word.removeprefix(_DRY_RUN) for word in reversed(rest) if word.startswith(_DRY_RUN)), "false")
    if dry_run.lower() not in ("true", "false"):
        raise QuantizeError(f"dry_run is true or false, not {dry_run!r}.")
    report = make_again(name, [word for word in rest if not word.startswith(_DRY_RUN)], dry_run.lower() == "true")
    (print_json if as_json else print_reproduction)(report)
    return 0 if report["ok"] else 1
