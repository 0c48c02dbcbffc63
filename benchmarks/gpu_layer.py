"""One full-width layer of two large models through the engine, and the hours of calibration that it implies.

    python -m benchmarks.gpu_layer [--only NAME ...] [--samples FEW MANY] [--seq-len N] [--shrink N] [--device DEVICE]

Weights and tokens are random. A layer is timed on few samples and on many, and the line through the two splits its time
into a fixed part and one that grows with the tokens. It needs 13 GB of temporary disk. Exits 1 if a kernel fell back to
torch, or if a calibrator was skipped, since the times would then be of something else.
"""

import gc
import sys
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers

from benchmarks.common import parser, print_table
from quantize.config.compose import run_settings
from quantize.data import Batch
from quantize.engine.calibration import quantize_weights
from quantize.engine.layers.feeds import BatchFeed
from quantize.engine.layers.unit import Unit
from quantize.engine.model.meta_model import MetaModel
from quantize.engine.store.activations import ActivationStore
from quantize.formats.staging import StagingWriter
from quantize.progress import quiet
from quantize.runs.preparing.preparation import prepare
from quantize.runs.workspace.machine import host_limit

SAMPLES, SEQ_LEN = 512, 2048  # the size of a full calibration
CALIBRATORS = ("mse", "gptq")
MOST_SHRINK = 64
_SHRUNK = ("vocab_size", "hidden_size", "intermediate_size", "moe_intermediate_size", "head_dim")
_SOLVED_IN_VAIN = "no better than mse"  # usual on random inputs; all of the work was done, so the time counts


@dataclass(frozen=True)
class Model:
    layers: int
    gpus: int
    recipe: str
    config: dict[str, Any]  # describes one GPU's share of a layer
    note: str

    def shrunk(self, factor: int) -> "Model":
        sizes = {key: self.config[key] // factor for key in _SHRUNK if key in self.config}
        return replace(self, config=self.config | sizes)


_WIDTH = {"vocab_size": 16384, "hidden_size": 8192, "num_hidden_layers": 1, "tie_word_embeddings": False}
MODELS = {
    "70B": Model(
        layers=80,
        gpus=1,
        recipe="nvfp4",
        config=_WIDTH
        | {"model_type": "llama", "intermediate_size": 28672}
        | {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128},
        note="A whole layer.",
    ),
    "2.4T": Model(
        layers=92,
        gpus=8,
        recipe="nvfp4_moe",
        config=_WIDTH
        | {"model_type": "qwen3_moe", "moe_intermediate_size": 2048, "num_experts": 64, "num_experts_per_tok": 10}
        | {"num_attention_heads": 112, "num_key_value_heads": 4, "head_dim": 256},
        note="One GPU's share of a layer: 64 of the 512 experts, which get as many tokens from its 64 samples as they "
        "would from all 512. Attention is plain, and sized to give 95 billion active weights.",
    ),
}


@dataclass(frozen=True)
class Cost:
    """The seconds that one layer takes."""

    fixed: float
    per_sample: float

    @staticmethod
    def fitted(samples: Sequence[int], seconds: Sequence[float]) -> "Cost":
        per_sample = (seconds[1] - seconds[0]) / (samples[1] - samples[0])
        return Cost(seconds[0] - per_sample * samples[0], per_sample)

    def hours(self, model: Model) -> tuple[float, float]:
        """Return the hours of a full calibration: the fixed part, and the part that grows with the tokens."""
        return model.layers * self.fixed / 3600, model.layers * self.per_sample * SAMPLES / model.gpus / 3600


class TimedFeed(BatchFeed):
    seconds = 0.0  # in decoder layers, from reading their weights to storing their outputs

    def units(self, *arguments: Any) -> Generator[Unit, None, None]:
        started = self._now()
        with closing(super().units(*arguments)) as layers:
            for layer in layers:
                yield layer
                ended = self._now()
                self.seconds += 0 if layer.index is None else ended - started
                started = ended

    def _now(self) -> float:
        if self.meta_model.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()


@dataclass
class Bench:
    device: str
    seq_len: int
    problems: list[str]

    def write(self, model: Model, folder: Path) -> None:
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(**model.config)
        with torch.device(self.device):
            built = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        torch.nn.init.normal_(built.get_input_embeddings().weight)  # large, so that each token is routed by itself
        built.cpu().save_pretrained(folder, max_shard_size="2GB")

    def seconds(self, model: Model, source: Path, calibrator: str, samples: int) -> float:
        gc.collect()
        torch.cuda.empty_cache()
        settings = [f"recipe={model.recipe}", f"recipe.calibrator={calibrator}", "recipe.serve=[]"]
        job = prepare(run_settings([*settings, f"model='{source}'", f"device={self.device}"]))
        tokens = torch.randint(model.config["vocab_size"], (samples, 1, self.seq_len))
        batches = [Batch("random", {"input_ids": ids}) for ids in tokens]
        # Memory is limited in proportion, so that as large a part of the activations is offloaded as in a real run.
        share = samples * model.gpus / SAMPLES
        with tempfile.TemporaryDirectory() as scratch:
            store = ActivationStore(share * job.activation_limit, Path(scratch), share * host_limit())
            feed, folder = TimedFeed(MetaModel(job.plan.source, job.compute), batches, store), Path(scratch, "out")
            record = quantize_weights(job.plan, StagingWriter(job.export, folder), job.compute, feed, folder=folder)
        reasons = {module.fallback for module in record.modules.values() if module.fallback}
        self.problems += [
            f"{calibrator} was skipped for a matrix: {why}." for why in reasons if _SOLVED_IN_VAIN not in why
        ]
        self.problems += record.warnings
        return feed.seconds

    def timings(self, model: Model, samples: Sequence[int]) -> Iterator[tuple[str, list[float]]]:
        with tempfile.TemporaryDirectory() as source:
            self.write(model, Path(source))
            for calibrator in CALIBRATORS:
                yield calibrator, [self.seconds(model, Path(source), calibrator, count) for count in samples]

    def rows(self, name: str, shrink: int, samples: Sequence[int]) -> Iterator[list[str]]:
        model = MODELS[name]
        list(replace(self, problems=[]).timings(model.shrunk(MOST_SHRINK), samples[:1]))  # builds the kernels
        for calibrator, seconds in self.timings(model.shrunk(shrink), samples):
            fixed, growing = Cost.fitted(samples, seconds).hours(model)
            hours = (f"{value:.2f}" if value >= 0 else "lost in noise" for value in (fixed, growing, fixed + growing))
            yield [name, f"`{calibrator}`", *(f"{value:.1f}" for value in seconds), *hours]


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    arguments.add_argument("--samples", type=int, nargs=2, default=(8, 64), metavar=("FEW", "MANY"))
    arguments.add_argument("--seq-len", type=int, default=SEQ_LEN)
    arguments.add_argument("--shrink", type=int, default=1, choices=(1, 2, 4, 8, 16, 32, 64), help="divides the widths")
    arguments.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    options = arguments.parse_args(argv)
    few, many = options.samples
    if not 0 < few < many or options.seq_len < 1:
        arguments.error("--samples and --seq-len must be positive, and FEW less than MANY")
    if options.device == "cuda" and not torch.cuda.device_count():
        arguments.error(f"this needs a CUDA GPU, and torch {torch.__version__} sees none. Try --device cpu --shrink 64")

    transformers.logging.disable_progress_bar()
    bench = Bench(options.device, options.seq_len, [])
    device = torch.cuda.get_device_name() if options.device == "cuda" else "The CPU"
    print(f"{device}, torch {torch.__version__}, transformers {transformers.__version__}.\n")
    header = ["Model", "Calibrator", f"Layer on {few} samples, s", f"On {many}, s"]
    with quiet(True):
        rows = (row for name in options.only for row in bench.rows(name, options.shrink, options.samples))
        print_table([*header, "Fixed, h", "Growing with tokens, h", "Whole model, h"], rows)
    print(f"\nThe hours are implied for {SAMPLES} samples of {options.seq_len:,} tokens.")
    for name in options.only:
        model = MODELS[name]
        print(f"- {name}: {model.recipe}, {model.layers} layers on {model.gpus} GPU(s). {model.note}")
    print("- Left out: reading from a cold disk, exchanges between GPUs, and checking, writing, verifying and scoring.")
    if options.shrink > 1:
        print(f"- Widths were divided by {options.shrink}, so the hours are not those of the real models.")
    for problem in dict.fromkeys(bench.problems):
        print(f"\n{problem}")
    return 1 if bench.problems else 0


if __name__ == "__main__":
    sys.exit(main())
