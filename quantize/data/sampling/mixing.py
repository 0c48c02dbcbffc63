"""Draws samples from several tasks in proportion to their weights."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from quantize.config.base import validate
from quantize.config.data import BUILTIN_WEIGHTS, CalibSettings, DataSettings
from quantize.config.files import read_data_config
from quantize.data.chat.transcript import UNUSED
from quantize.data.encoder import Encoder
from quantize.data.roles import Role
from quantize.data.rows import Author, Pool, Request
from quantize.data.sampling import sources
from quantize.data.sampling.packing import Packer
from quantize.data.sampling.samples import Sample, Samples, batches_with_roles, digest
from quantize.errors import QuantizeError
from quantize.lending import is_lent

BUILTIN_RAN_OUT = "The built-in calibration data gave"  # how that warning begins
# Of the request, where a run chose the built-in text by its total. Each task's last sample may still be short.
_NEAR_ENOUGH = 0.9
_MIN_EXCERPT = 128  # the built-in documents are few, so a small request takes this many tokens from each of many


def calibration(
    data: DataSettings, calib: CalibSettings, encoder: Encoder, *, seed: int, author: Author | None = None
) -> Samples:
    """Draw up to `calib.samples` samples of `calib.seq_len` tokens. Which ones does not depend on the batch size."""
    if calib.samples is None or calib.seq_len is None:
        raise ValueError("calib.samples and calib.seq_len must be filled in before data is drawn")
    return _draw(data, encoder, Request("calibration", calib.samples, calib.seq_len, seed, author), calib.batch_size)


def scoring(path: str | None, encoder: Encoder, *, samples: int, seq_len: int) -> Samples:
    """Draw samples to score on from a file, a folder or a data config, or else from the built-in scoring text."""
    return _draw(scoring_settings(path), encoder, Request("scoring", samples, seq_len, seed=0), None)


def scoring_settings(path: str | None) -> DataSettings:
    """Return the tasks that a file, a folder or a data config stands for; with no path, the built-in ones."""
    if path is None:
        return DataSettings.model_validate({"tasks": {name: {"builtin": f"v1/{name}"} for name in BUILTIN_WEIGHTS}})
    if is_lent(path):
        return DataSettings.model_validate({"memory": path})
    return validate(DataSettings, read_data_config(path) or {"path": path}, path)


def _draw(data: DataSettings, encoder: Encoder, request: Request, batch_size: int | None) -> Samples:
    pools = sources.pools(data, request)
    shares = data.shares
    packers = {}
    for name, task in data.tasks.items():
        rows, tokens = pools[name].rows, shares[name] * request.tokens
        excerpt = max(_MIN_EXCERPT, round(tokens / len(rows))) if task.builtin else request.seq_len
        packers[name] = Packer(rows, encoder, request.seq_len, excerpt=excerpt, processor=task.processor)
    drawn, ran_out = _interleave(packers, shares, request)

    tasks = {name: _describe(pools[name], packers[name], drawn[name], shares[name]) for name in data.tasks}
    record = {
        "requested": {"samples": request.samples, "seq_len": request.seq_len},
        "seed": request.seed,
        "samples": sum(task["samples"] for task in tasks.values()),
        "tokens": sum(task["tokens"]["used"] for task in tasks.values()),
        "sha256": digest(sample.inputs for samples in drawn.values() for sample in samples),
        "tasks": tasks,
    }
    if not record["samples"]:
        raise QuantizeError(f"The {request.purpose} data holds less than two tokens of text. Give it more.")
    warnings = [warning for pool in pools.values() for warning in pool.warnings]
    for name, packer in packers.items():
        warnings += [f"Task {name}: {note} ({count:,} in all)." for note, count in packer.notes.items()]
    warnings += _shortfalls(data, request, record, ran_out)
    batches = [batch for name, samples in drawn.items() for batch in batches_with_roles(name, samples, batch_size)]
    return Samples(tuple(batches), record, tuple(warnings), tuple(encoder.encode(encoder.template.preamble)))


def _interleave(
    packers: Mapping[str, Packer], shares: Mapping[str, float], request: Request
) -> tuple[dict[str, list[Sample]], list[str]]:
    """Return each task's samples, and the tasks that ran out and left their places to the others.

    Every task gets one sample; the rest are dealt by Webster's method, as seats are to parties. The short last sample
    of a task takes a place only if no other task has a full one for it.
    """
    drawn: dict[str, list[Sample]] = {name: [] for name in packers}
    live, count = sorted(packers), request.samples
    remnants: list[tuple[str, Sample]] = []
    while count and live:
        name = max(live, key=lambda name: (not drawn[name], shares[name] / (len(drawn[name]) + 0.5)))
        sample = packers[name].next_sample()
        if sample is None:
            live.remove(name)
        elif drawn[name] and len(sample.inputs) == 1 and len(sample.roles) < request.seq_len:
            remnants.append((name, sample))
        else:
            drawn[name].append(sample)
            count -= 1
    for name, sample in remnants[:count]:
        drawn[name].append(sample)
    for name, sample in remnants[count:]:
        packers[name].put_back(sample)
    return drawn, [name for name in packers if name not in live]


def _describe(pool: Pool, packer: Packer, samples: list[Sample], share: float) -> dict[str, Any]:
    roles = Counter(b"".join(sample.roles for sample in samples))
    left_out = {name: packer.notes[note] for note, name in UNUSED.items() if packer.notes[note]}
    return {
        "source": pool.source,
        "share": round(share, 6),
        "sha256": digest(sample.inputs for sample in samples),
        "samples": len(samples),
        "images": packer.images,
        "rows": {**pool.counts, "used": packer.rows_used},
        "tokens": {"used": roles.total(), "cut": packer.cut, "dropped": packer.dropped},
        "roles": {role.name.lower(): roles[role] for role in Role if roles[role]},
        "unused": {"columns": pool.unused, "by_template": left_out},
    }


def _shortfalls(data: DataSettings, request: Request, record: dict[str, Any], ran_out: list[str]) -> list[str]:
    tasks = record["tasks"]
    is_builtin = all(task.builtin for task in data.tasks.values())
    warnings = []
    if unreached := [name for name, task in tasks.items() if not task["samples"] and name not in ran_out]:
        warnings.append(
            f"No {request.purpose} sample came from {', '.join(unreached)}: there are more tasks than samples."
        )
    if len(ran_out) < len(tasks):
        warnings += [
            f"Task {name} ran out of {request.purpose} text after {tasks[name]['samples']:,} samples; "
            "other tasks took the rest of its share."
            for name in ran_out
        ]
    if record["tokens"] < request.tokens * (_NEAR_ENOUGH if data.auto and is_builtin else 1):
        start = f"The {'built-in ' if is_builtin else ''}{request.purpose} data gave"
        if start == BUILTIN_RAN_OUT:
            advice = "For more, use data=production, data=self, or your own text with data=FILE."
        elif record["samples"] == request.samples and any(task["images"] for task in tasks.values()):
            advice = "A row with images is one sample, however short."
        else:
            advice = "Give more text, or ask for fewer samples."
        warnings.append(
            f"{start} {record['tokens']:,} tokens in "
            f"{record['samples']:,} samples, fewer than the {request.tokens:,} asked for "
            f"({request.samples:,} x {request.seq_len:,}). Text is never repeated. {advice}"
        )
    return warnings
