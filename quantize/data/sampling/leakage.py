"""Finds scoring text that was also calibrated on."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from quantize.data.sampling.samples import Samples

_RUN = 24  # unrelated texts rarely share this many tokens in a row
_MIN_DISTINCT = 8  # a run with fewer different tokens is an image's placeholders, a rule or indentation
_BOILERPLATE_COUNT = 3  # no text is drawn twice, so a run that occurs this often is a system prompt or the like


def overlap(calibration: Samples, scoring: Samples) -> float:
    """Return the share of scoring tokens that lie in long runs which also occur in the calibration samples."""
    preambles = [preamble for preamble in {calibration.preamble, scoring.preamble} if preamble]
    wanted = {run for tokens in _sequences(scoring) for _, run in _runs(tokens, preambles)}
    counts = Counter(run for tokens in _sequences(calibration) for _, run in _runs(tokens, preambles) if run in wanted)
    shared = {run for run, count in counts.items() if count < _BOILERPLATE_COUNT and len(set(run)) >= _MIN_DISTINCT}
    covered = total = 0
    for tokens in _sequences(scoring):
        starts = [start for start, run in _runs(tokens, preambles) if run in shared]
        covered += len({at for start in starts for at in range(start, start + _RUN)})
        total += len(tokens)
    return covered / total if total else 0.0


def runs_shared_with(calibration: Samples, sequences: Iterable[Sequence[int]]) -> list[int]:
    """Count for each sequence the long runs that it shares with the calibration samples. No two of those overlap."""
    preambles = [calibration.preamble] if calibration.preamble else []
    seen = {run for tokens in _sequences(calibration) for start, run in _runs(tokens, preambles) if not start % _RUN}
    return [sum(run in seen for _, run in _runs(tuple(tokens), preambles)) for tokens in sequences]


def _sequences(samples: Samples) -> Iterator[tuple[int, ...]]:
    for batch in samples.batches:
        yield from map(tuple, batch.inputs["input_ids"].tolist())


def _runs(tokens: tuple[int, ...], preambles: list[tuple[int, ...]]) -> Iterator[tuple[int, tuple[int, ...]]]:
    first = max((len(preamble) for preamble in preambles if tokens[: len(preamble)] == preamble), default=0)
    for start in range(first, len(tokens) - _RUN + 1):
        yield start, tokens[start : start + _RUN]
