"""Write the tutorial's two files of request logs, in OpenAI's form, from the built-in model-written conversations.

python examples/sample_logs.py FOLDER
"""

import json
import sys
from pathlib import Path

from quantize.data.builtin import text as builtin
from quantize.data.rows import Request


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, request in (("train", Request("calibration", 1, 2, 0)), ("held-out", Request("scoring", 1, 2, 0))):
        with (folder / f"{name}.jsonl").open("w", encoding="utf-8") as file:
            for *asked, answer in (row.messages for row in builtin.pool("v1/chat", request).rows):
                entry = {"request": {"messages": asked}, "response": {"choices": [{"message": answer}]}}
                print(json.dumps(entry), file=file)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
