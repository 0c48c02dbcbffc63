"""The command line."""

import io
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from quantize import heap
from quantize.errors import CheckError, QuantizeError, full_gpu_explained

_TERMINATED = "Stopped by SIGTERM, which a launcher sends when another rank has died or time is up."


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command, and return its exit status: 2 for a mistake in the input, 1 for a failed check."""
    if arguments is None:  # we are the program, and not called from one
        heap.skip_last_collections()
        heap.use_huge_pages()
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if not arguments or {"-h", "--help"} & set(arguments):
        from quantize.cli.help import help_text

        print(help_text(arguments))
        return 0 if arguments else 2
    if "--version" in arguments:
        from importlib.metadata import version

        print(f"quantize {version('quantize-llm')}")
        return 0

    from quantize.cli.commands import dispatch
    from quantize.cli.output import print_error
    from quantize.report.log_lines import log_to_stderr

    if isinstance(sys.stdout, io.TextIOWrapper):  # Users' text may hold what its encoding cannot.
        sys.stdout.reconfigure(errors="backslashreplace")
    heap.reuse_freed_memory()
    try:
        with log_to_stderr(), _sigterm_interrupts(), full_gpu_explained():
            return dispatch(arguments)
    except (QuantizeError, OSError, CheckError) as error:
        return print_error(error)
    except KeyboardInterrupt as interrupt:
        cause = _TERMINATED if interrupt.args else "Interrupted."
        print(f"{cause} The same command continues a run from its latest save.", file=sys.stderr)
        return 143 if interrupt.args else 130


@contextmanager
def _sigterm_interrupts() -> Iterator[None]:
    def interrupt(number: int, frame: object) -> None:
        raise KeyboardInterrupt(number)

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
