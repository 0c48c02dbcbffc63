"""Regular expressions from someone's config, matched against module names in bounded time.

compressed-tensors and PEFT match them with Python's `re`, so `re` is used here too: a pattern that would hang their
loaders is refused. Only a signal to the main thread can stop `re`, which is why it runs in a process of its own.
"""

import json
import subprocess
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from quantize.errors import QuantizeError, brief

# Seconds of processor time: so many in any case, and so many more for each name. One comparison takes under 1e-6.
_SECONDS = 2.0
_MORE_FOR_ONE_PATTERN, _MORE_FOR_ALL_PATTERNS = 2e-5, 1e-3
_WORKER = Path(__file__).with_name("pattern_worker.py")


def first_matches(patterns: Mapping[str, str], names: Iterable[str], origin: str) -> dict[str, str]:
    """Return the key of the first pattern that `re.match` finds in each name. Names that none matches are left out.

    `patterns` maps each entry, as its file spells it, to its regular expression. `origin` says where the entries are.
    Each call starts a process, so give all the names at once.
    """
    if not patterns:
        return {}
    names = list(dict.fromkeys(names))
    job = {
        "patterns": list(patterns.values()),
        "names": names,
        "seconds_for_one": _SECONDS + _MORE_FOR_ONE_PATTERN * len(names),
        "seconds_for_all": _SECONDS + _MORE_FOR_ALL_PATTERNS * len(names),
    }
    command = [sys.executable, "-I", "-S", str(_WORKER)]
    worker = subprocess.run(command, input=json.dumps(job), stdout=subprocess.PIPE, text=True)
    results = map(json.loads, worker.stdout.split("\n")[:-1])
    matches: dict[str, str] = {}
    for entry in patterns:
        result = next(results, None)
        if result is None:
            raise QuantizeError(
                f"{origin}: matching its patterns against the module names takes too long, and was stopped at "
                f"{brief(entry)!r}. Simplify the patterns, or list the modules by name."
            )
        if isinstance(result, str):
            raise QuantizeError(f"{origin}: {brief(entry)!r} is not a regular expression ({result}). Correct it.")
        matches.update((names[index], entry) for index in result)
    return matches
