"""Peak memory of a run on a model in memory, beside the model's own memory and the peak of a run from disk.

    python -m benchmarks.in_memory [--model smollm2] [KEY=VALUE ...]

Each run is `fp8_dynamic eval=none` with the keys given, in a process of its own that has imported the same libraries.
The exit status is 1 if the shards differ, or if the peak from memory is over the sum of the other two figures.
"""

import json
import sys
import tempfile
from pathlib import Path

import psutil

from benchmarks.common import MODELS, parser, print_table, python


def child(role: str, name: str, scratch: Path, keys: list[str]) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import quantize
    from quantize.runs.workspace.machine import reset_peak_memory

    run, source, arguments, held = quantize.run, scratch / "saved", {}, 0
    if role == "save":
        for auto in (AutoModelForCausalLM, AutoTokenizer):
            auto.from_pretrained(name).save_pretrained(source)
        return
    quantize.plan("fp8_dynamic", source)  # which imports the architecture
    if role == "memory":
        reset_peak_memory()
        before = psutil.Process().memory_info().rss
        arguments["tokenizer"] = AutoTokenizer.from_pretrained(source)
        source = AutoModelForCausalLM.from_pretrained(source)
        for parameter in source.parameters():  # as after training: none is left as a map of its file
            parameter.data = parameter.data.clone()
        reset_peak_memory()
        held = psutil.Process().memory_info().rss - before
    done = run("fp8_dynamic", source, **arguments, out=scratch / role, overrides=["eval=none", *keys])
    figures = {key: done.metrics[key] for key in ("peak_memory_bytes", "source_bytes")}
    seconds = sum(done.metrics["seconds"].values())
    print(json.dumps(figures | {"held": held, "seconds": seconds, "shards": done.records.manifest.shard_hashes}))


def main() -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--model", choices=MODELS, default="smollm2")
    arguments.add_argument("--child", nargs=2, help="internal: a role, and the scratch folder")
    arguments.add_argument("keys", nargs="*")
    options = arguments.parse_args()
    if options.child:
        child(options.child[0], MODELS[options.model], Path(options.child[1]), options.keys)
        return 0
    with tempfile.TemporaryDirectory() as scratch:
        command = ("-m", "benchmarks.in_memory", *options.keys, "--model", options.model, "--child")
        python(*command, "save", scratch)
        disk, memory = (json.loads(python(*command, role, scratch).stdout) for role in ("disk", "memory"))
    peak, most = memory["peak_memory_bytes"], memory["held"] + disk["peak_memory_bytes"]
    sizes = {
        "The model's weights": disk["source_bytes"],
        "The loaded model and its tokenizer": memory["held"],
        f"Peak from disk, in {disk['seconds']:.0f} s": disk["peak_memory_bytes"],
        "Those two together": most,
        f"Peak from memory, in {memory['seconds']:.0f} s": peak,
    }
    print_table(("", "MB"), ((label, f"{size / 1e6:,.0f}") for label, size in sizes.items()))
    print(f"The shards are {'the same' if disk['shards'] == memory['shards'] else 'DIFFERENT'}.")
    return int(peak > most or disk["shards"] != memory["shards"])


if __name__ == "__main__":
    sys.exit(main())
