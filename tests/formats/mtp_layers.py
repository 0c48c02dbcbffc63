"""Gives a tiny model the MTP layer that its family's releases have, and that transformers does not build."""

import json
import shutil

import torch
import transformers

from tests import tiny

FAMILIES = ("qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen4", "glm4_moe", "glm4_moe_lite", "glm_moe_dsa")
FAMILIES += ("deepseek_v32", "nemotron_h_moe", "deepseek_v4")


def add(folder, family):
    """The layer is made like the model's last, with other values. Return the names of its tensors."""
    config, tensors = json.loads((folder / "config.json").read_text()), tiny.tensors(folder)
    sizes = config.get("text_config", config)
    if family == "nemotron_h_moe":
        shapes = _of_nemotron(tensors, sizes["hidden_size"])
    elif family == "deepseek_v4":
        shapes = _of_deepseek_v4(tensors, sizes)
    else:
        shapes = (_of_qwen if family.startswith("qwen") else _numbered)(tensors, sizes)
    noise, dtype = (
        torch.Generator().manual_seed(1),
        next(t.dtype for name, t in tensors.items() if "embed" in name and t.ndim == 2),
    )
    added = {name: (0.05 * torch.randn(shape, generator=noise)).bfloat16().to(dtype) for name, shape in shapes.items()}
    tiny.edit(folder, lambda tensors: tensors.update(added))
    sizes["mtp_num_hidden_layers" if family.startswith("qwen") else "num_nextn_predict_layers"] = 1
    (folder / "config.json").write_text(json.dumps(config))
    return set(added)


def save_gemma_4_drafter(folder, source):
    """Gemma 4's MTP layers are a checkpoint of their own. They attend to the cache of the model in `source`."""
    sizes = json.loads((source / "config.json").read_text())
    own = {"hidden_size": 64, "enable_moe_block": False, "vocab_size_per_layer_input": 0, "num_kv_shared_layers": 0}
    config = transformers.AutoConfig.for_model(
        "gemma4_assistant", text_config=sizes | own | {"architectures": None}, backbone_hidden_size=sizes["hidden_size"]
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    for file in (*source.glob("tokenizer*"), *source.glob("*.jinja")):
        shutil.copy(file, folder)
    return folder


def _like(tensors, module, prefix):
    return {prefix + name.partition(module)[2]: tensor.shape for name, tensor in tensors.items() if module in name}


def _of_qwen(tensors, sizes):
    width, streams = sizes["hidden_size"], sizes.get("hc_count", 1)
    own = {"pre_fc_norm_embedding": (width,), "pre_fc_norm_hidden": (streams * width,)}
    if streams == 1:
        own |= {"fc": (width, 2 * width), "norm": (width,)}
    else:
        own |= dict.fromkeys(("fc_embedding", "fc_hidden"), (width, width))
    layer = _like(tensors, f"model.layers.{sizes['num_hidden_layers'] - 1}.", "mtp.layers.0.")
    mixer = _like(tensors, ".hyper_connection_mixer.", "mtp.hyper_connection_mixer.")
    return layer | mixer | {f"mtp.{name}.weight": shape for name, shape in own.items()}


def _numbered(tensors, sizes):
    width, count = sizes["hidden_size"], sizes["num_hidden_layers"]
    own = dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), (width,)) | {"eh_proj": (width, 2 * width)}
    own |= dict.fromkeys(("embed_tokens", "shared_head.head"), (sizes["vocab_size"], width))
    layer = _like(tensors, f"model.layers.{count - 1}.", prefix := f"model.layers.{count}.")
    return layer | {f"{prefix}{name}.weight": shape for name, shape in own.items()}


def _of_deepseek_v4(tensors, sizes):
    """Its attention is like the first layer's, which compresses nothing, and its experts are like the last's."""
    width, last = sizes["hidden_size"], sizes["num_hidden_layers"] - 1
    layer = _like(tensors, "layers.0.attn", "mtp.0.attn") | _like(tensors, "layers.0.hc_", "mtp.0.hc_")
    layer["mtp.0.attn.kv_norm.weight"] = layer.pop("mtp.0.attn.norm.weight")
    layer |= _like(tensors, f"layers.{last}.ffn", "mtp.0.ffn") | _like(tensors, "hc_head.hc", "mtp.0.hc_head")
    own = dict.fromkeys(("enorm", "hnorm", "norm"), (width,)) | dict.fromkeys(("e_proj", "h_proj"), (width, width))
    return layer | {f"mtp.0.{name}.weight": shape for name, shape in own.items()}


def _of_nemotron(tensors, width):
    own = dict.fromkeys(("0.enorm", "0.hnorm", "1.final_layernorm"), (width,)) | {"0.eh_proj": (width, 2 * width)}
    layers = _like(tensors, "backbone.layers.2.", "mtp.layers.0.") | _like(
        tensors, "backbone.layers.3.", "mtp.layers.1."
    )
    return layers | {f"mtp.layers.{name}.weight": shape for name, shape in own.items()}
