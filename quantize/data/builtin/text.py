"""The text that ships with the package. A version's files, and the problems generated for it, never change."""

import hashlib
import re
from importlib import resources

from quantize.data.builtin import problems
from quantize.data.rows import Pool, Request, Row, rank

_DOCUMENT_BREAK = re.compile(r"^%%\n", re.MULTILINE)
_TURN = re.compile(r"^@(system|user|assistant)\n", re.MULTILINE)
_WRITTEN_PER_GENERATED = 3


def pool(name: str, request: Request) -> Pool:
    """Return the documents of a task such as "v1/prose" in seeded order, with problems among them for calibration."""
    task = name.split("/")[1]
    documents = [document.strip("\n") for document in _DOCUMENT_BREAK.split(_read(name, request.purpose) + "\n")]
    written = [_conversation(name, text) if task == "chat" else Row(name, text) for text in documents if text.strip()]
    written.sort(key=lambda row: rank(row.content(), request.seed))
    wanted = len(written) // _WRITTEN_PER_GENERATED if request.purpose == "calibration" else 0
    generated = problems.generate(task, wanted, request.seed)
    rows = []
    for count, row in enumerate(written, 1):
        rows.append(row)
        if generated and count % _WRITTEN_PER_GENERATED == 0:
            rows.append(generated.pop(0))
    return Pool(tuple(rows), {"builtin": name}, {"read": len(rows)})


def checksum(name: str) -> str:
    return hashlib.sha256(_read(name, "calibration").encode()).hexdigest()


def _read(name: str, purpose: str) -> str:
    version, task = name.split("/")
    return (resources.files(__package__) / "corpus" / version / purpose / f"{task}.txt").read_text("utf-8")


def _conversation(name: str, document: str) -> Row:
    _, *turns = _TURN.split(document)
    pairs = zip(turns[::2], turns[1::2], strict=True)
    return Row(name, messages=tuple({"role": role, "content": text.strip("\n")} for role, text in pairs))
