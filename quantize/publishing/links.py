"""Puts a run's file in a second place, with no more disk where that cannot harm the run.

A hard link is the same file under two names, and tools such as gguf-set-metadata write in place. So a link is made
read-only, and is not made at all for a user whom that does not stop.
"""

import os
import stat
import sys
from pathlib import Path
from typing import Literal

from quantize.errors import QuantizeError

Way = Literal["cloned", "linked"]
_FICLONE = 0x40049409  # Linux's request for a copy that shares its blocks until one of the two is written
_WRITABLE = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH


def read_only_protects() -> bool:
    """Root writes to any file. Windows would not let a run replace a read-only one."""
    return sys.platform != "win32" and os.geteuid() != 0


def share(source: Path, target: Path, link: bool | None) -> Way | None:
    """Make `target` without copying, or return None. `link` allows a hard link; None allows it where it is safe."""
    if _clone(source, target):
        return "cloned"
    if not (read_only_protects() if link is None else link):
        return None
    try:
        target.hardlink_to(source.resolve())
        if sys.platform != "win32":
            target.chmod(stat.S_IMODE(target.stat().st_mode) & ~_WRITABLE)
    except OSError as error:  # it is on another file system, or belongs to another user
        target.unlink(missing_ok=True)
        if link:
            raise QuantizeError(f"{source} cannot be linked ({error.strerror}). Leave out link=true.") from error
        return None
    return "linked"


def _clone(source: Path, target: Path) -> bool:
    if sys.platform != "linux":
        return False
    import fcntl

    try:
        with source.open("rb") as original, target.open("xb") as clone:
            fcntl.ioctl(clone, _FICLONE, original.fileno())
    except OSError:
        target.unlink(missing_ok=True)
        return False
    return True
