"""Download the public texts that the benchmarks calibrate and score on. Files that are there already are kept.

    python -m benchmarks.texts [--data DIR]

WikiText-2 is by Merity et al. (2016), with text by Wikipedia's contributors, under CC BY-SA.
GSM8K is by Cobbe et al. (2021), under the MIT licence.
"""

import argparse
import json
import sys
from pathlib import Path

import yaml

from benchmarks.common import parser

ROOT = Path(__file__).resolve().parents[1]
WIKITEXT_VALID, WIKITEXT_TEST, GSM8K = "wikitext2.valid.txt", "wikitext2.test.txt", "gsm8k.train1000.jsonl"
# For each file: the preset in conf/data that names the hub's set and its commit, and the split.
SOURCES = {
    WIKITEXT_VALID: ("wikitext2", "validation"),
    WIKITEXT_TEST: ("wikitext2", "test"),
    GSM8K: ("gsm8k", "train[:1000]"),
}


def add_data_option(arguments: argparse.ArgumentParser) -> None:
    arguments.add_argument(
        "--data",
        type=Path,
        default=ROOT / "outputs/bench-data",
        help=f"the folder of {', '.join(SOURCES)}; a missing file is downloaded (default: outputs/bench-data)",
    )


def text_file(folder: Path, name: str) -> Path:
    """Return the path of one of `SOURCES` in `folder`, downloading it if it is not there."""
    path = folder.resolve() / name
    if not path.exists():
        try:
            text = _download(name)
            folder.mkdir(parents=True, exist_ok=True)
            partial = path.with_suffix(".partial")
            partial.write_bytes(text.encode())
            partial.replace(path)
        except Exception as error:  # datasets passes on the errors of its HTTP client as they are.
            sys.exit(f"Cannot download {name} into {folder} ({error}). Give --data a folder that holds it.")
    return path


def _download(name: str) -> str:
    import datasets

    preset, split = SOURCES[name]
    task = yaml.safe_load((ROOT / f"conf/data/{preset}.yaml").read_text())["tasks"][preset]
    rows = datasets.load_dataset(task["hub"], task["subset"], split=split, revision=task["revision"])
    if name == GSM8K:
        return "".join(json.dumps(row) + "\n" for row in rows)
    # Each row keeps its line end, but the hub has an empty row where the original has a line of one space.
    return "".join(row["text"] or " \n" for row in rows)


def main() -> None:
    arguments = parser(__doc__)
    add_data_option(arguments)
    folder = arguments.parse_args().data
    for name in SOURCES:
        print(text_file(folder, name))


if __name__ == "__main__":
    main()
