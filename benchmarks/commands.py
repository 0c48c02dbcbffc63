"""Times every command and documented Python call as a user meets it: in a new process, imports included.

All are timed on a tiny random model, which leaves only their fixed cost. Those that read nothing but headers are also
timed on a real one. Each runs twice, and the quicker counts, so that downloads and numba's first compile are left out.
"""

import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import parser, print_table
from tests import tiny

REAL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
# MODEL stands for the source, RUN and OTHER for finished runs of it, and OUT for a new folder.
HEADERS_ONLY = (
    "quantize plan recipe=nvfp4 model=MODEL",
    "quantize plan recipe=gguf_q4_k_m model=MODEL",
    "quantize advise model=MODEL hardware=h100",
    "quantize data model=MODEL",
    "quantize inspect MODEL",
    "quantize.plan('nvfp4', 'MODEL')",
)
OTHERS = (
    "quantize --help",
    "quantize recipe=nvfp4 modle=MODEL",
    "quantize recipe=nvfp4 recipe.calibrator=max model=MODEL out=OUT",
    "quantize recipe=int4 recipe.calibrator=mse model=MODEL out=OUT eval=none",
    "quantize -m recipe=fp8,mxfp8 recipe.calibrator=max model=MODEL out=OUT",
    "quantize verify RUN",
    "quantize eval RUN",
    "quantize generate RUN Hello",
    "quantize compare RUN OTHER out=OUT",
    "quantize compare RUN OTHER model=MODEL out=OUT",
    "quantize inspect RUN",
    "quantize inspect RUN OTHER",
    "quantize reproduce RUN out=OUT",
    "quantize.run('nvfp4', 'MODEL', out='OUT')",
    "quantize.verify('RUN')",
    "quantize.load('RUN')",
    "import torch, calibrators; calibrators.encode(torch.randn(256, 256), scheme='nvfp4')",
)


def seconds(command: str, model: str, folder: Path) -> tuple[float, float]:
    """Run a command line or a line of Python in `folder`, and return its wall and CPU seconds."""
    shutil.rmtree(folder / "OUT", ignore_errors=True)
    is_shell, filled = command.startswith("quantize "), command.replace("MODEL", model)
    arguments = ["-m", *filled.split()] if is_shell else ["-c", f"import quantize; {filled}"]
    wall, cpu = time.perf_counter(), _cpu_of_children()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    if done.returncode != (2 if "modle=" in command else 0):
        sys.exit(f"{filled} ended with status {done.returncode}:\n{done.stderr}")
    return time.perf_counter() - wall, _cpu_of_children() - cpu


def _cpu_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def rows(folder: Path, real: str, only: str, repeats: int) -> Iterator[list[str]]:
    source = str(tiny.save(folder / "tiny", "llama", hidden_size=256, intermediate_size=256))
    commands = [command for command in (*HEADERS_ONLY, *OTHERS) if only in command]
    if any("RUN" in command for command in commands):
        seconds("quantize recipe=nvfp4 recipe.calibrator=max model=MODEL out=RUN", source, folder)
        seconds("quantize recipe=fp8 recipe.calibrator=max model=MODEL out=OTHER", source, folder)

    def cell(command: str, model: str) -> str:
        wall, cpu = min(seconds(command, model, folder) for _ in range(repeats))
        return f"{wall:.1f} ({cpu:.1f})"

    for command in commands:
        yield [f"`{command}`", cell(command, source), cell(command, real) if command in HEADERS_ONLY else ""]


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--model", default=REAL, help="the real model")
    options.add_argument("--only", default="", help="time only the commands that hold this text")
    options.add_argument("--repeats", type=int, default=2)
    given = options.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        header = ("Seconds (and CPU seconds)", "Tiny model", given.model)
        print_table(header, rows(Path(folder), given.model, given.only, given.repeats))


if __name__ == "__main__":
    main()
