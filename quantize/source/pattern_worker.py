"""The program that `patterns.py` starts. It uses the standard library alone, so that it starts at once.

It reads a job as JSON and prints a line for each pattern: the indexes of the names that this pattern is the first to
match, or the reason why it is not a regular expression. It ends early when its time or memory runs out.
"""

import json
import re
import resource
import signal
import sys
import time
import warnings
from contextlib import suppress

_MOST_BYTES = 2**30


def main() -> None:
    job = json.load(sys.stdin)
    unmatched = {name: index for index, name in enumerate(job["names"])}
    warnings.simplefilter("ignore")
    with suppress(ValueError):  # The limit is lower already, or the system has none.
        resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, _MOST_BYTES))
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # The timer's signal ends the process.
    deadline = time.process_time() + job["seconds_for_all"]
    for pattern in job["patterns"]:
        if (seconds_left := deadline - time.process_time()) <= 0:
            return
        signal.setitimer(signal.ITIMER_PROF, min(seconds_left, job["seconds_for_one"]))
        try:
            matched = list(filter(re.compile(pattern).match, unmatched))
        except (re.error, OverflowError, RecursionError, ValueError) as error:
            print(json.dumps(str(error)[:200]), flush=True)
            return
        print(json.dumps([unmatched.pop(name) for name in matched]), flush=True)


if __name__ == "__main__":
    with suppress(MemoryError):
        main()
