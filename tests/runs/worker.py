"""One rank: runs the cases given, and writes what became of each."""

import json
import os
import signal
import sys
from collections import Counter
from pathlib import Path

import torch

import quantize
from calibrators.solvers.gptq import Gptq
from quantize.cli import main
from quantize.data.sampling import mixing
from quantize.engine.passes.dispatch import TokenDispatch
from quantize.engine.sensitivity import Sensitivity
from quantize.engine.tuning.student import Student
from quantize.engine.tuning.teacher import Teacher
from quantize.evaluation import verification
from quantize.formats.containers import Safetensors
from quantize.formats.modelopt import state
from quantize.formats.staging import StagingWriter
from quantize.source import scan
from quantize.source.watch import Watch
from tests import saving

RANK, store = int(os.environ["RANK"]), StagingWriter.weight
COUNTS, OUT = Counter(), Path(sys.argv[1])


def failing(action):
    def weight(self, matrix, *rest):
        if (RANK, matrix.layer) == (1, 2):
            action()
        store(self, matrix, *rest)

    return weight


def refusing_mxfp4(self, matrix, choice, quantized):
    """Fail one run of a sweep in an expert, which the other rank knows nothing of."""
    if (RANK, matrix.layer, choice.scheme.name) == (1, 2, "mxfp4") and matrix.expert:
        refuse()
    store(self, matrix, choice, quantized)


def refuse():
    raise quantize.QuantizeError("this rank alone sees a fault")


def count(owner, name, key, amount=lambda *args, **kwargs: 1):
    function = getattr(owner, name)

    def counted(*args, **kwargs):
        COUNTS[key] += amount(*args, **kwargs)
        return function(*args, **kwargs)

    setattr(owner, name, counted)


def source_bytes(watch, path, offset, buffer):
    return len(buffer) * (OUT not in path.parents and offset > 0)  # a header is read from the start


def count_everything():
    for collective in ("all_gather_object", "all_to_all_single", "all_reduce", "broadcast"):
        count(torch.distributed, collective, "collectives")
    count(torch.distributed, "all_to_all_single", "rows sent", lambda received, sent, *sizes: len(sent))
    count(TokenDispatch, "waves", "rows held", lambda self: len(self._inputs))
    count(Safetensors, "write", "bytes written", lambda self, shard, *rest: shard.nbytes)
    count(scan, "scan_shard", "bytes hashed", lambda files, stored, shard, *rest: files.sizes[shard])
    count(verification, "_fault", "weights decoded", lambda module, advance: module.shape[0] * module.shape[1])
    count(mixing, "_draw", "data drawn")
    count(state, "_configure", "scales read", lambda quantizer, setting, amax: 0 if amax is None else amax.numel())
    count(Safetensors, "write", "state written", lambda self, shard, *rest: shard.nbytes * (self.stem == "amax"))
    count(Watch, "read_into", "source read", source_bytes)
    count(Sensitivity, "add_product", "matrices measured")
    count(Student, "train", "tokens trained on", lambda self, ids, wanted: ids.numel())
    count(Teacher, "_write", "samples taught")
    count(Gptq, "encode", "rows solved", lambda self, weight, *rest: len(weight))


if __name__ == "__main__":
    folder, *runs, last = Path(sys.argv[1]), *json.loads(sys.argv[2])
    errors, counts = {}, {}
    count_everything()
    saving.after_every_layer().start()
    state._SHARD_BYTES = int(sys.argv[3])
    for name, arguments in runs:
        StagingWriter.weight = failing(refuse) if name == "refused" else store
        try:
            if name == "sweep":
                StagingWriter.weight = refusing_mxfp4
                COUNTS["status"] = main([*arguments, f"out={folder / name}"])
            else:
                quantize.run(arguments[0], arguments[1], out=folder / name, overrides=arguments[2:])
        except quantize.QuantizeError as error:
            errors[name] = str(error)
        counts[name] = dict(COUNTS)
        COUNTS.clear()
    (folder / f"counts-{RANK}.json").write_text(json.dumps(counts))
    (folder / f"errors-{RANK}.json").write_text(json.dumps(errors))
    StagingWriter.weight = failing(lambda: os.kill(os.getpid(), signal.SIGKILL))
    sys.exit(main(last))
