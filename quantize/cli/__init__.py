"""The command line."""

import sys
from collections.abc import Sequence

from quantize.errors import CheckError, QuantizeError


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 for a mistake in the input, 1 for a failed check."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if not arguments or {"-h", "--help"} & set(arguments):
        from quantize.cli.help import help_text

        print(help_text())
        return 0 if arguments else 2

    from quantize.cli.commands import dispatch
    from quantize.cli.output import log_to_stderr, print_error

    try:
        with log_to_stderr():
            return dispatch(arguments)
    except (QuantizeError, OSError, CheckError) as error:
        return print_error(error)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130
