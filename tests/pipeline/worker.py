"""One rank: runs the cases given, and writes what became of each."""

import json
import os
import signal
import sys
from pathlib import Path

import quantize
from quantize.cli import main
from quantize.export.staging import StagingWriter

RANK, store = int(os.environ["RANK"]), StagingWriter.weight


def failing(action):
    def weight(self, matrix, *rest):
        if (RANK, matrix.layer) == (1, 2):
            action()
        store(self, matrix, *rest)

    return weight


def refuse():
    raise quantize.QuantizeError("this rank alone sees a fault")


if __name__ == "__main__":
    folder, *runs, last = Path(sys.argv[1]), *json.loads(sys.argv[2])
    errors = {}
    for name, arguments in runs:
        StagingWriter.weight = failing(refuse) if name == "refused" else store
        try:
            quantize.run(arguments[0], arguments[1], out=folder / name, overrides=arguments[2:])
        except quantize.QuantizeError as error:
            errors[name] = str(error)
    (folder / f"errors-{RANK}.json").write_text(json.dumps(errors))
    StagingWriter.weight = failing(lambda: os.kill(os.getpid(), signal.SIGKILL))
    sys.exit(main(last))
