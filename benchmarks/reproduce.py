"""`quantize reproduce` on checkpoints that the real ModelOpt (NVFP4, max) and the real mlx-lm write.

    python -m benchmarks.reproduce [--model smollm2|granite|ID] [--mlx-modes affine nvfp4 ...]

ModelOpt calibrates on random tokens, which `reproduce` is not given. Exits 1 unless every weight byte is equal.
"""

import contextlib
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import transformers

from benchmarks.common import MODELS, NO_EXTRAS, parser, print_table
from quantize.formats.sources import open_source
from quantize.reproduction import reproduce


def write_with_modelopt(source: Path, folder: Path, dump: bool = False) -> Path:
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="auto").eval()
    tokens = torch.randint(3, 259, (1, 16), generator=torch.Generator().manual_seed(0))
    folder.mkdir()
    with contextlib.redirect_stdout(sys.stderr):
        mtq.quantize(model, mtq.NVFP4_DEFAULT_CFG, lambda model: model(tokens))
        if dump:
            mtq.print_quant_summary(model, str(folder))
        export_hf_checkpoint(model, export_dir=folder)
    return folder


def write_with_mlx(source: Path, folder: Path, mode: str) -> Path:
    import mlx_lm

    with contextlib.redirect_stdout(sys.stderr):
        mlx_lm.convert(str(source), str(folder), quantize=True, q_mode=mode)
    return folder


def rows(model: str, modes: list[str], outcomes: list[bool]) -> Iterator[tuple[object, ...]]:
    source = open_source(model)
    for shard in source.shards:
        source.files.path(shard)
    peers = {"ModelOpt, NVFP4, max": (write_with_modelopt, ["calib.samples=2", "calib.seq_len=64", *NO_EXTRAS])}
    peers |= {f"mlx-lm, {mode}": (partial(write_with_mlx, mode=mode), []) for mode in modes}
    for name, (write, overrides) in peers.items():
        with tempfile.TemporaryDirectory() as scratch:
            theirs = write(source.files.folder(), Path(scratch) / "theirs")
            report = reproduce(str(theirs), [f"model={model}", f"out={scratch}/ours", *overrides], dry_run=False)
        values, tensors = report["contents"], report["tensors"]
        outcomes.append(report["ok"] and values["equal_bytes"] == values["bytes"])
        yield (
            *(name, report["recipe"]["text"].count("scheme:")),
            f"{tensors['equal']:,} of {tensors['compared']:,}",
            f"{values['equal_bytes']:,} of {values['bytes']:,}",
        )


def main() -> int:
    arguments = parser(__doc__)
    arguments.add_argument("--model", default="smollm2")
    arguments.add_argument("--mlx-modes", nargs="*", default=["affine", "nvfp4"])
    options, outcomes = arguments.parse_args(), []
    header = ("Written by", "Rules", "Equal names, shapes and dtypes", "Equal weight bytes")
    print_table(header, rows(MODELS.get(options.model, options.model), options.mlx_modes, outcomes))
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
