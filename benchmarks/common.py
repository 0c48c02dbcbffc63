"""What the benchmarks share."""

import argparse
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "granite": "ibm-granite/granite-3.1-1b-a400m-instruct"}
NO_EXTRAS = ("export.state=false", "export.summary=false")


def parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)


def add_data_option(arguments: argparse.ArgumentParser) -> None:
    default = Path(__file__).resolve().parents[2] / "shared" / "data"
    arguments.add_argument(
        "--data", type=Path, default=default, help="holds wikitext2.valid.txt and wikitext2.test.txt"
    )


def timed(work: Callable[[], object]) -> tuple[float, float]:
    """Wall and CPU seconds."""
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - wall, time.process_time() - cpu


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In Markdown, a row at a time."""
    print(f"| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |", flush=True)
