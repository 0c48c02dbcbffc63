"""`quantize verify` for a published folder: each of its checkpoints in turn."""

from pathlib import Path

from quantize.api import verify
from quantize.cli.output import print_json
from quantize.errors import CheckError, QuantizeError
from quantize.formats.gguf.files import manifest_beside
from quantize.jsonfile import Json
from quantize.records.files import MANIFEST
from quantize.records.release import ReleaseRecord
from quantize.report.summary import print_validation
from quantize.report.terminal import say
from quantize.source.files import locate


def verify_release(folder: Path, release: ReleaseRecord, trust_remote_code: bool, as_json: bool) -> int:
    """Return the exit status. A size that is missing or unreadable fails, and the others are still checked."""
    reports: dict[str, Json] = {}
    present = {file.partition("/")[0] for file in locate(str(folder.absolute())).sizes}
    for name in release.checkpoints:
        try:
            if name not in present:
                raise CheckError("it is not in the folder")
            for manifest in release.files.keys() & {manifest_beside(name), f"{name}/{MANIFEST}"}:
                if not (folder / manifest).is_file():
                    raise CheckError(f"{manifest} is missing, so its hashes cannot be checked")
            validation = verify(folder.absolute() / name, trust_remote_code=trust_remote_code)
        except (CheckError, QuantizeError) as error:
            reports[name] = {"ok": False, "errors": [str(error)]}
            if not as_json:
                say(f"{name}: FAILED", f"  error: {error}")
        else:
            reports[name] = validation.report
            if not as_json:
                print_validation(name, validation)
    is_sound = all(report["ok"] for report in reports.values())
    if as_json:
        print_json({"ok": is_sound, "checkpoints": reports})
    return 0 if is_sound else 1
