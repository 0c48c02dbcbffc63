"""AutoRound on a CPU, in float32, with `enable_alg_ext`.

Its default is 200 steps a layer on batches of a sixteenth of the samples. Batches here are that share of ours.
"""

from pathlib import Path

import torch
from auto_round import AutoRound
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.peers import grid

_BATCHES = 16


def write(steps: str, rounds_inputs: bool, ids: torch.Tensor, folder: Path, out: Path) -> None:
    """Write a checkpoint. AutoRound exports NVFP4 only with 4-bit activations, so weights alone are saved decoded."""
    tool = AutoRound(
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        AutoTokenizer.from_pretrained(folder),
        scheme="NVFP4" if rounds_inputs else {"bits": 4, "group_size": grid.BLOCK, "data_type": "nv_fp"},
        dataset=list(ids.chunk(_BATCHES)),
        iters=int(steps),
        seqlen=ids.shape[1],
        nsamples=len(ids),
        batch_size=len(ids) // _BATCHES,
        amp=False,
        device_map="cpu",
        enable_alg_ext=True,
        enable_torch_compile=True,
        low_cpu_mem_usage=False,
    )
    _, written = tool.quantize_and_save(str(out.with_suffix(".parts")), "llm_compressor" if rounds_inputs else "fake")
    Path(written if isinstance(written, str) else written[0]).rename(out)
