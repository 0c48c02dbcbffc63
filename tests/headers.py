"""Full-size checkpoints as headers alone: sparse files, which take no room on disk."""

import json
import math
import re

import torch
from transformers.core_model_loading import revert_weight_conversion

from tests import tiny

SHARD_BYTES = 200 * 10**9
LLAMA_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
LLAMA_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 131072}


def meta_shapes(config, auto_class=None):
    """The tensors that transformers would save for this config: name -> shape."""
    with torch.device("meta"):
        model = (auto_class or tiny.auto_class(config)).from_config(config)
    state = {name: tensor for name, tensor in model.state_dict().items() if name not in model.all_tied_weights_keys}
    return {name: tuple(tensor.shape) for name, tensor in revert_weight_conversion(model, state).items()}


def save_headers(folder, shapes, config, dtypes=None):
    """Every tensor reads as zeros, and is bfloat16 unless `dtypes` has its name."""
    folder.mkdir(parents=True, exist_ok=True)
    config.dtype = torch.bfloat16
    config.save_pretrained(folder)
    shards, end = [{}], 0
    for name, shape in shapes.items():
        if end > SHARD_BYTES:
            shards, end = [*shards, {}], 0
        dtype = (dtypes or {}).get(name, "BF16")
        start, end = end, end + {"BF16": 2, "I32": 4, "I64": 8}.get(dtype, 1) * math.prod(shape)
        shards[-1][name] = {"dtype": dtype, "shape": list(shape), "data_offsets": [start, end]}
    weight_map = {}
    for number, header in enumerate(shards):
        text, file = json.dumps(header).encode(), f"model-{number:05d}.safetensors"
        with (folder / file).open("wb") as stream:
            stream.write(len(text).to_bytes(8, "little") + text)
            stream.truncate(8 + len(text) + max(entry["data_offsets"][1] for entry in header.values()))
        weight_map |= dict.fromkeys(header, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder


def glm_mtp_layer(shapes, like, number):
    """GLM's MTP layer, which transformers does not build: a latent-attention MoE layer and a few tensors of its own."""
    prefix = f"model.language_model.layers.{number}."
    layer = {
        re.sub(r"^.*?layers\.\d+\.", prefix, name): shape
        for name, shape in shapes.items()
        if f"language_model.layers.{like}." in name and ".hc_" not in name
    }
    (hidden,) = layer[f"{prefix}input_layernorm.weight"]
    norms = {f"{prefix}{name}.weight": (hidden,) for name in ("enorm", "hnorm", "shared_head.norm")}
    return layer | norms | {f"{prefix}eh_proj.weight": (hidden, 2 * hidden)}
