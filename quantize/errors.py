"""The two ways in which a command fails without a traceback."""

import difflib
import errno
from collections.abc import Iterable


class QuantizeError(Exception):
    """A mistake in the user's input. The message names the cause and the way out. Exit status 2."""


class CheckError(Exception):
    """Written files failed a check. Exit status 1."""


def is_full_disk(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def suggest(word: str, known: Iterable[str]) -> str:
    """Return a sentence, with a leading space, that offers the known words nearest to `word`, or "" if none is."""
    near = difflib.get_close_matches(word, list(known), n=3, cutoff=0.6)
    return f" Did you mean {' or '.join(near)}?" if near else ""


def some(names: Iterable[str], limit: int = 5) -> str:
    """List the first few names, and say how many more there are."""
    names = list(names)
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def matrix_count(count: int) -> str:
    return "1 matrix" if count == 1 else f"{count:,} matrices"


def brief(text: str, limit: int = 200) -> str:
    """Return as much of a user's text as a message can quote."""
    return text if len(text) <= limit else f"{text[:limit]}..."
