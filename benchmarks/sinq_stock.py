"""Stock SINQ's side of sinq_speed.py. Runs in .venv-sinq: `sinq_stock.py MODEL FOLDER THREADS`.

Its last line of output is JSON: the wall and CPU seconds of each step.
"""

import json
import sys
import time

import torch
import transformers
from sinq.patch_model import AutoSINQHFModel
from sinq.sinqlinear import BaseQuantizeConfig


def main(source: str, folder: str, threads: str) -> None:
    torch.set_num_threads(int(threads))
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    settings = BaseQuantizeConfig(nbits=3, group_size=64, method="sinq")
    wall, cpu = time.perf_counter(), time.process_time()
    AutoSINQHFModel.quantize_model(model, tokenizer, settings, compute_dtype=torch.bfloat16, device="cpu")
    seconds = {"quantize": (time.perf_counter() - wall, time.process_time() - cpu)}
    wall, cpu = time.perf_counter(), time.process_time()
    AutoSINQHFModel.save_quantized_safetensors(model, tokenizer, folder)
    seconds["write"] = (time.perf_counter() - wall, time.process_time() - cpu)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(*sys.argv[1:])
