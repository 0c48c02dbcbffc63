"""How much the runs of a sweep can share before their KL rises. Integer weights under `best`, on a dense model.

    python -m benchmarks.sharing MODEL [--layers N] [--bits B ...]

Each width is fitted to its own moments, and to the source's as under `calib.shared`. The last width is also fitted in
two ways that no setting gives: to the quantized stream of another run of nearly its size, and with no quantized stream.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from unittest import mock

import yaml

from benchmarks.common import MODELS, parser, print_table
from benchmarks.limit import source
from quantize.config.compose import run_settings
from quantize.engine.layers.layer import Layer
from quantize.engine.layers.stage import Group, Stage
from quantize.engine.methods.sequential import SequentialRounding
from quantize.engine.methods.solving import Measured
from quantize.engine.store.input_stats import InputStats
from quantize.runs.running import Run
from quantize.runs.sweeping import execute_sweep

# The name of a run's one rule says how it is fitted.
OWN, MOMENTS, LEADER, FOLLOWER, NO_STREAM = "own", "moments", "leader", "follower", "no_stream"
SHARED = {MOMENTS: "The source's second moments", FOLLOWER: "Another run's stream", NO_STREAM: "The source's stream"}


@contextmanager
def sharing_more() -> Iterator[None]:
    measure = SequentialRounding._measure

    def patched(self: SequentialRounding, layer: Layer, stage: Stage, group: Group) -> Measured:
        rule = self.plan.choices[group[0].name].rule
        if rule not in (FOLLOWER, NO_STREAM):
            measured = measure(self, layer, stage, group)
            if rule == LEADER:
                stage.known[group[0], LEADER] = measured
            return measured
        leaders = stage.known[group[0], LEADER]
        if rule == FOLLOWER:
            return leaders
        moments = (replace(part, drift=None, cross=None) for part in (leaders.stats.moments, leaders.stats.held_out))
        guides = {matrix: replace(guide, residual=None) for matrix, guide in leaders.guides.items()}
        return Measured(InputStats.settled(*moments), guides)

    with mock.patch.object(SequentialRounding, "_measure", patched):
        yield


def scores(model: str, runs: list[tuple[str, int]], is_shared: bool, folder: Path) -> dict[tuple[str, int], float]:
    settings, kls = {}, {}
    for number, (rule, bits) in enumerate(runs):
        group_size = 64 if rule == LEADER else 32
        rules = {rule: {"roles": ["attention", "mlp"], "scheme": "int", "bits": bits, "group_size": group_size}}
        recipe = folder / f"{rule}{bits}.yaml"
        recipe.write_text(yaml.safe_dump({"export": "mlx", "calibrator": "best", "rules": rules}))
        keys = ["data=builtin", "eval.fixtures=false", "eval.losses=false", "eval.long_answers=false"]
        settings[number] = run_settings(
            [f"recipe={recipe}", f"model={model}", f"out={folder}", f"calib.shared={is_shared}", *keys]
        )

    def report(number: int, run: Run | BaseException) -> None:
        if not isinstance(run, Run):
            raise run
        kls[runs[number]] = run.metrics["eval"]["scores"]["kl"]

    execute_sweep(settings, report)
    return kls


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("model", choices=[name for name in MODELS if name != "granite"])
    arguments.add_argument("--layers", type=int, default=0, help="keep only so many of the model's layers")
    arguments.add_argument("--bits", type=int, nargs="+", default=[2, 3, 4])
    options = arguments.parse_args()
    with tempfile.TemporaryDirectory() as scratch, sharing_more():
        model = source(options.model, str(options.layers), scratch)
        runs = [(MOMENTS, bits) for bits in options.bits]
        runs += [(rule, options.bits[-1]) for rule in (LEADER, FOLLOWER, NO_STREAM)]
        shared = scores(model, runs, True, Path(scratch))
        own = scores(model, [(OWN, bits) for bits in options.bits], False, Path(scratch))
    rows = [(SHARED[rule], bits, kl, own[OWN, bits]) for (rule, bits), kl in shared.items() if rule != LEADER]
    header = ("Shared", "Bits", "KL", "With nothing shared", "Ratio")
    print_table(header, ((what, bits, f"{kl:.4f}", f"{base:.4f}", f"{kl / base:.2f}") for what, bits, kl, base in rows))


if __name__ == "__main__":
    main()
