"""What sharing more would cost a sweep's runs. Integer weights in groups of 32, under `best`, on a dense model.

    python -m benchmarks.sharing MODEL [--layers N] [--bits 4]

A run is fitted to its own quantized stream, as in any sweep. Four others take something from a *leader*, which is the
same run in groups of 64. No setting does that: the engine is patched here.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import yaml
from torch import Tensor

from benchmarks.common import MODELS, parser, print_table
from benchmarks.limit import source
from quantize.config.compose import run_settings
from quantize.config.settings import Settings
from quantize.engine.layers.layer import Layer
from quantize.engine.layers.stage import Group, InputBatch, Stage
from quantize.engine.methods.sequential import SequentialRounding
from quantize.engine.methods.solving import Measured
from quantize.engine.store.input_stats import InputStats
from quantize.runs.running import Run
from quantize.runs.sweeping import execute_sweep

# The name of a run's one rule says how it is fitted.
RULES = "leader", "own", "moments", "quarter", "stream", "no_stream"
LEADER, OWN, MOMENTS, QUARTER, STREAM, NO_STREAM = RULES
SHARED = {
    OWN: "Nothing",
    MOMENTS: "Its second moments, but the run's own drift and held-out tokens",
    QUARTER: "Its second moments, with the run's own drift on a quarter of the samples",
    STREAM: "Its whole stream",
    NO_STREAM: "Its second moments, and no drift",
}
KEYS = ("data=builtin", "eval.fixtures=false", "eval.losses=false", "eval.long_answers=false")


def on_a_quarter(stage: Stage) -> Stage:
    """Return the stage with every fourth sample of each batch."""

    def batches() -> Iterator[tuple[InputBatch, Tensor | None]]:
        for batch, error in stage.probes.batches_with_errors():
            *parts, error = (None if part is None else part[::4] for part in (*batch, error))
            yield InputBatch(*parts), error

    return replace(stage, probes=stage.probes._replace(batches_with_errors=batches))


@contextmanager
def sharing_more() -> Iterator[None]:
    measure, of_leader = SequentialRounding._measure, {}

    def patched(self: SequentialRounding, layer: Layer, stage: Stage, group: Group) -> Measured:
        rule, key = self.plan.choices[group[0].name].rule, group[0].name.rpartition(".")[2]
        if rule == LEADER:
            of_leader[key] = measure(self, layer, stage, group)
        if rule in (LEADER, STREAM):
            return of_leader[key]
        theirs = of_leader[key].stats
        if rule == NO_STREAM:
            moments = (replace(part, drift=None, cross=None) for part in (theirs.moments, theirs.held_out))
            guides = {matrix: replace(guide, residual=None) for matrix, guide in of_leader[key].guides.items()}
            return Measured(InputStats.settled(*moments), guides)
        own = measure(self, layer, on_a_quarter(stage) if rule == QUARTER else stage, group)
        if rule == OWN:
            return own
        moments = replace(own.stats.moments, tokens=theirs.moments.tokens, second=theirs.moments.second)
        if moments.cross is not None:  # so that its pull stays as it is
            moments.cross.addmm_(stage.read(group[0]).float(), moments.second - own.stats.moments.second)
        return Measured(InputStats.settled(moments, own.stats.held_out), own.guides)

    with mock.patch.object(SequentialRounding, "_measure", patched):
        yield


def settings_of(rule: str, bits: int, model: str, folder: Path) -> Settings:
    scheme = {"scheme": "int", "bits": bits, "group_size": 64 if rule == LEADER else 32}
    recipe = {"export": "mlx", "calibrator": "best", "rules": {rule: {"roles": ["attention", "mlp"], **scheme}}}
    (file := folder / f"{rule}.yaml").write_text(yaml.safe_dump(recipe))
    return run_settings([f"recipe={file}", f"model={model}", f"out={folder}", *KEYS])


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("model", choices=[name for name in MODELS if name != "granite"])
    arguments.add_argument("--layers", type=int, default=0, help="keep only so many of the model's layers")
    arguments.add_argument("--bits", type=int, default=4)
    options, scores = arguments.parse_args(), {}

    def report(number: int, run: Run | BaseException) -> None:
        if not isinstance(run, Run):
            raise run
        scores[RULES[number]] = run.metrics["eval"]["scores"]

    with tempfile.TemporaryDirectory() as scratch, sharing_more():
        model = source(options.model, str(options.layers), scratch)
        execute_sweep(dict(enumerate(settings_of(rule, options.bits, model, Path(scratch)) for rule in RULES)), report)
    rows = ((what, scores[rule]["kl"], scores[rule]["kl_stderr"]) for rule, what in SHARED.items())
    table = ((what, f"{kl:.4f} ± {error:.4f}", f"{kl / scores[OWN]['kl']:.2f}") for what, kl, error in rows)
    print_table(("Taken from the leader", "KL", "Ratio"), table)


if __name__ == "__main__":
    main()
