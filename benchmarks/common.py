"""What the benchmarks share."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

MODELS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "smollm2-360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "smollm2-1.7b": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
NO_EXTRAS = ("export.state=false", "export.summary=false")


def parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def download(model: str) -> None:
    from quantize.formats.sources import open_source

    source = open_source(MODELS[model])
    source.files.folder()
    for shard in source.shards:
        source.files.path(shard)


def timed(work: Callable[[], object]) -> tuple[float, float]:
    """Run `work`, and return its wall and CPU seconds."""
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - wall, time.process_time() - cpu


@dataclass(frozen=True)
class Process:
    seconds: float
    peak_gib: float
    stdout: str


def python(*arguments: object, threads: int | None = None) -> Process:
    """Run Python, and measure the whole process. If it starts others, the peak is that of the largest."""
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    started = time.perf_counter()
    child = subprocess.Popen([sys.executable, *map(str, arguments)], env=environment, stdout=subprocess.PIPE, text=True)
    stdout = child.stdout.read()
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        sys.exit(f"{arguments} ended with status {child.returncode}")
    print(stdout, file=sys.stderr)
    return Process(
        time.perf_counter() - started, usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20), stdout
    )


def metrics(run: Path) -> dict:
    return json.loads((run / "metrics.json").read_text())


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, each row as soon as it is ready."""
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
