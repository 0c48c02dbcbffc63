"""Our AWQ against llm-compressor's, on the first layers of SmolLM2 and the same tokens: time and output error.

    python -m benchmarks.awq_speed [--layers N] [--samples N] [--recipe int4_awq|nvfp4_awq ...]

Ours is timed for a whole run, from the source's folder to a verified checkpoint. Theirs is timed for `oneshot` alone,
on a model already loaded in float32. Imports and kernel compilation are not timed. The error is the relative change
in the last layer's normalised output, on WikiText-2 test. Exits 1 if our speed-up is under MIN_SPEED_UP, or
our error is the larger.
"""

import contextlib
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from datasets import Dataset
from llmcompressor import oneshot
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.awq import AWQModifier
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import quantize
from benchmarks.common import MODELS, parser, print_table, timed
from benchmarks.texts import WIKITEXT_TEST, WIKITEXT_VALID, add_data_option, text_file
from quantize import data

MIN_SPEED_UP = 5.0
INT4 = {"weights": {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32}}
THEIR_SCHEMES = {
    "int4_awq": {"config_groups": {"group_0": {"targets": ["Linear"], **INT4}}},
    "nvfp4_awq": {"targets": ["Linear"], "scheme": "NVFP4A16"},
}


def save_first_layers(count: int, folder: Path) -> None:
    AutoModelForCausalLM.from_pretrained(MODELS["smollm2"], num_hidden_layers=count).save_pretrained(folder)
    AutoTokenizer.from_pretrained(MODELS["smollm2"]).save_pretrained(folder)


def run_theirs(model: torch.nn.Module, recipe: str, ids: torch.Tensor, source: Path) -> None:
    dataset = Dataset.from_dict({"input_ids": ids.tolist(), "attention_mask": torch.ones_like(ids).tolist()})
    steps = [AWQModifier(), QuantizationModifier(ignore=["lm_head"], **THEIR_SCHEMES[recipe])]
    size = {"num_calibration_samples": len(ids), "max_seq_length": ids.shape[1], "batch_size": 8}
    model.lm_head = torch.nn.Linear(model.lm_head.in_features, 1)  # it means to skip the head, but runs it on a CPU
    # It pins memory, which fails without a GPU.
    with mock.patch.object(torch.Tensor, "pin_memory", lambda tensor: tensor), contextlib.redirect_stdout(sys.stderr):
        oneshot(model=model, processor=AutoTokenizer.from_pretrained(source), dataset=dataset, recipe=steps, **size)


def main() -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--layers", type=int, default=2)
    arguments.add_argument("--samples", type=int, default=32, help="of 256 tokens, to calibrate on")
    arguments.add_argument("--recipe", nargs="+", choices=THEIR_SCHEMES, default=list(THEIR_SCHEMES))
    add_data_option(arguments)
    options = arguments.parse_args()
    seen, unseen = text_file(options.data, WIKITEXT_VALID), text_file(options.data, WIKITEXT_TEST)
    rows, passed = [], True
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch) / "source"
        save_first_layers(options.layers, source)
        load = partial(AutoModelForCausalLM.from_pretrained, source, dtype=torch.float32)
        text = data.scoring(str(unseen), data.Encoder(source), samples=16, seq_len=256)

        @torch.no_grad()
        def outputs(model: torch.nn.Module) -> torch.Tensor:
            return torch.cat([model.model(**batch.inputs).last_hidden_state for batch in text.batches])

        exact = outputs(load())
        for recipe in options.recipe:
            out = Path(scratch) / recipe
            settings = ["eval=none", "export=compressed_tensors", "recipe.calibrator=awq", "recipe.awq.folds=all"]
            run = partial(quantize.run, recipe, source, data=seen, out=out)
            run(overrides=[*settings, "calib.samples=1"])  # compiles the kernels
            ours, _ = timed(partial(run, overrides=[*settings, f"calib.samples={options.samples}", "overwrite=true"]))
            ids = torch.cat(list(load_file(out / "calibration_tokens.safetensors").values())).long()
            run_theirs(load(num_hidden_layers=1), recipe, ids[:1], source)  # its imports are lazy
            peer = load()
            theirs, _ = timed(partial(run_theirs, peer, recipe, ids, source))
            errors = [((outputs(model) - exact).norm() / exact.norm()).item() for model in (quantize.load(out), peer)]
            passed &= theirs / ours >= MIN_SPEED_UP and errors[0] <= errors[1]
            rows.append((recipe, f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.1f}", *(f"{e:.4f}" for e in errors)))
    print_table(("Recipe", "Our seconds", "llm-compressor's", "Speed-up", "Our error", "llm-compressor's"), rows)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
