"""A program that tries chat templates under limits of time, memory and output. It imports only Jinja, to start fast.

A template is someone's program, and Jinja's sandbox bounds none of these. Only a process can be stopped in the middle
of `9 ** 9 ** 9`. Each line of input is a JSON list of a template and its variables. Each line of output says what
is wrong with it, and is empty if nothing is. When time is up the process ends, with no answer.
"""

import json
import resource
import signal
import sys
from contextlib import suppress
from functools import lru_cache
from typing import Any

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

_MEMORY = 2**30
# Each allowance grows with the conversation's size. Time is the processor's, so a busy machine changes nothing.
_SECONDS, _BYTES_FOR_A_SECOND, _MOST_SECONDS = 2, 20_000, 15
_CHARACTERS, _CHARACTERS_FOR_A_BYTE = 200_000, 20


class _GenerationTag(Extension):
    """transformers lets a template mark the assistant's text with this tag."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


@lru_cache(maxsize=8)
def _compiled(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = lambda value, ensure_ascii=False, **options: json.dumps(
        value, ensure_ascii=ensure_ascii, **options
    )
    # raise_exception is left undefined, so calling it ends the trial as it ends the real rendering.
    return environment.from_string(source)


def _fault(request: str) -> str:
    seconds = min(_SECONDS + len(request) / _BYTES_FOR_A_SECOND, _MOST_SECONDS)
    allowance = _CHARACTERS + _CHARACTERS_FOR_A_BYTE * len(request)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        source, variables = json.loads(request)
        for text in _compiled(source).generate(variables):
            if (allowance := allowance - len(text)) < 0:
                return "writes far more than the conversation holds"
    except MemoryError:
        return f"takes over {_MEMORY >> 30} GiB of memory"
    except (RecursionError, OverflowError):
        return "does not come to an end"
    except Exception:  # a template may reject a conversation, and the real rendering will say so
        pass
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return ""


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, whose exit closes the input
    with suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY, _MEMORY))
    for request in sys.stdin:
        print(_fault(request), flush=True)


if __name__ == "__main__":
    main()
