"""Check the report's shares of the KL against ablations, and its suggested overrides against real runs.

    python -m benchmarks.losses [KEY=VALUE ...] [--ablate] [--overrides N]

KEY=VALUE are a run's settings. An ablation quantizes only one kind of group, and leaves the rest as in the source.
"""

import sys
import tempfile
from dataclasses import replace

import torch

from benchmarks.common import NO_EXTRAS, parser, print_table
from quantize import data
from quantize.config.compose import run_settings
from quantize.evaluation.scores import measure, summarise
from quantize.formats.registry import open_checkpoint
from quantize.formats.sources import open_source
from quantize.runs.running import Run, execute
from quantize.runs.workspace.shared_results import Shared


def ablations(done: Run, shared: Shared) -> list[tuple[str, str, str]]:
    source, packed = open_source(done.manifest["source"]["model"]), open_checkpoint(done.checkpoint).weights.packed
    result = done.metrics["eval"]
    size = {key: result["settings"][key] for key in ("samples", "seq_len")}
    text = data.scoring(result["settings"]["data"], data.Encoder(source.files.folder()), **size)

    def kl(taken: dict) -> float:
        tensors = {**source.tensors, **{f"{name}.weight": module for name, module in taken.items()}}
        ablated, memo = replace(source, tensors=tensors), shared.path("ablated", 0)
        return summarise(measure(source, ablated, text, torch.device("cpu"), memo=memo))["kl"]

    groups = result["losses"]["groups"]
    real, estimated = {}, {}
    for kind in dict.fromkeys(group["kind"] for group in groups if ": " in group["kind"]):
        leaves = tuple(kind.partition(": ")[2].split(", "))
        real[kind] = kl({name: module for name, module in packed.items() if name.endswith(leaves)})
        estimated[kind] = sum(group["weights"] + group["activations"] for group in groups if group["kind"] == kind)
    rows = [(kind, f"{estimated[kind]:.0%}", f"{real[kind] / sum(real.values()):.0%}") for kind in real]
    weights = kl({name: replace(module, scheme=replace(module.scheme, inputs=None)) for name, module in packed.items()})
    share = sum(group["weights"] for group in groups)
    return [*rows, ("all weights", f"{share:.0%}", f"{weights / result['scores']['kl']:.0%}")]


def main() -> int:
    arguments = parser(__doc__)
    arguments.add_argument("keys", nargs="*", default=["recipe=nvfp4"])
    arguments.add_argument("--ablate", action="store_true")
    arguments.add_argument("--overrides", type=int, default=3, help="how many of them to try")
    options = arguments.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        keys = ["eval.fixtures=false", f"out={scratch}", *options.keys]
        keys += NO_EXTRAS if run_settings(keys).export_name == "modelopt" else ()
        done = execute(run_settings(keys), in_sweep=True)
        result = done.metrics["eval"]
        kl = result["scores"]["kl"]

        def tried(remedy: dict) -> tuple[str, str, str]:
            mended = execute(run_settings([*keys, remedy["override"], "eval.losses=false"]), in_sweep=True)
            change = mended.metrics["eval"]["scores"]["kl"] / kl - 1
            return remedy["override"], f"{-remedy['gain']:.1%}", f"{change:.1%}"

        rows = [
            ("KL", f"{result['losses']['estimated_kl']:.4f}", f"{kl:.4f}"),
            *map(tried, result["losses"]["remedies"][: options.overrides]),
            *(ablations(done, Shared(done.checkpoint.parent / "ablations")) if options.ablate else ()),
        ]
    print_table(("", "Estimated", "Measured"), rows)
    return 0


if __name__ == "__main__":
    sys.exit(main())
