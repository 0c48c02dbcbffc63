"""Stock SINQ's side of compare.py. Runs in .venv-sinq: `stock.py JOBS RESULTS`, two files of torch.save."""

import sys
import traceback

import torch
import transformers
from sinq.patch_model import AutoSINQHFModel
from sinq.sinqlinear import BaseQuantizeConfig, SINQLinear


def settings(bits, group_size, tiling, aux):
    method = "sinq" if aux else "sinq_plain"  # any name that holds "sinq" but not "quantAux"
    return BaseQuantizeConfig(nbits=bits, group_size=group_size, tiling_mode=tiling, method=method)


def encode(weight, **options):
    """Return the tensors that stock SINQ stores for one matrix, keyed by suffix, and the decoded matrix."""
    linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
    linear.weight.data = weight
    layer = SINQLinear(linear, settings(**options), compute_dtype=torch.float32, device="cpu")
    tensors = {"W_q": layer.W_q}
    for key, value in layer.state_dict()["meta"].items():
        parts = {f"{key}.{part}": item for part, item in value.items()} if isinstance(value, dict) else {key: value}
        tensors |= {f"meta.{name}": item for name, item in parts.items() if isinstance(item, torch.Tensor)}
    return tensors, layer.dequantize()


def logits(folder, ids, dtype=torch.float32):
    model = AutoSINQHFModel.from_quantized_safetensors(folder, compute_dtype=dtype, device="cpu")
    if dtype == torch.float32:  # whatever the folder asks for, so that only the weights can differ
        for module in model.modules():
            if isinstance(module, SINQLinear):
                module.meta["compute_dtype"] = dtype
    with torch.no_grad():
        return model(ids).logits.float()


def write(source, folder, ids, **options):
    """Quantize and save a float32 model, and give the logits of the saved folder."""
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    AutoSINQHFModel.quantize_model(model, None, settings(**options), compute_dtype=torch.float32, device="cpu")
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(source)
    AutoSINQHFModel.save_quantized_safetensors(model, tokenizer, folder)
    return logits(folder, ids)


def attempt(action, arguments):
    try:
        return {"encode": encode, "logits": logits, "write": write}[action](**arguments)
    except Exception:  # fails the one test that asks for this result
        return traceback.format_exc()


if __name__ == "__main__":
    torch.save({name: attempt(*job) for name, job in torch.load(sys.argv[1]).items()}, sys.argv[2])
