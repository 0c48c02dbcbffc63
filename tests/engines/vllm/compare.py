"""Compare each parameter of a model that vLLM loaded with the checkpoint's tensors, piece by piece.

The names are matched here, independently of vLLM's loaders and of the product's tables.
"""

import json
import re
from pathlib import Path

import torch

from calibrators.formats import csf
from tests import tiny
from tests.engines.vllm.loader import POISON

FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
    "in_proj_ba": ("in_proj_b", "in_proj_a"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
}
# Applied to both sides' names.
SPELLINGS = {
    r"^((model|language_model|text_model|transformer|gpt_neox)\.)+": "",
    r"\.(router\.layer|router|gate)\.(weight|bias)$": r".gate.\2",
    r"\.(attn|k_proj|v_proj)\.([kv]_scale)$": r".\2",
    r"\.block_sparse_moe\.": ".mlp.",
    r"\.w1\.": ".gate_proj.",
    r"\.w3\.": ".up_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.routed_experts\.": ".",
}
# vLLM makes these whatever the checkpoint holds, and does without them if they stay empty.
OPTIONAL = re.compile(r"\.(q_scale|prob_scale|[kv]_scale|[qkv]_zero_point)$")


def spelled(name):
    for pattern, replacement in SPELLINGS.items():
        name = re.sub(pattern, replacement, name)
    return name


def differences(model, checkpoint):
    """Return a message for each parameter that differs or has no source, and each tensor that was not loaded."""
    config = json.loads((Path(checkpoint) / "config.json").read_text())
    written = _written(checkpoint)
    if config["model_type"] == "llama4_text":
        written |= _unpaired(written, config["head_dim"])
    no_inputs = _weight_only(written, config)
    unused, problems = set(written), []
    for name, parameter in model.named_parameters():
        for held, sources in _pieces(spelled(name), parameter.data, written):
            unused -= set(sources)
            if all(source in written for source in sources):
                if not _holds(held, [written[source] for source in sources]):
                    problems.append(f"{name} differs from {', '.join(sources)}")
            elif not (_is_poison(held) and _is_optional(sources, no_inputs)):
                problems.append(f"{name} has no source")
    return list(dict.fromkeys(problems)) + [f"{name} was not loaded" for name in sorted(unused)]


def misfits(model):
    """Yield what is wrong with a rank's share of a model that vLLM loaded without complaint."""
    parameters = dict(model.named_parameters())
    for name, values in parameters.items():
        if not OPTIONAL.search(name) and values.float().isnan().any():
            yield f"{name} still holds poison"
        if name.endswith("weight_scale") and values.itemsize == 1:
            stem = name.removesuffix("_scale")
            codes = parameters.get(stem, parameters.get(f"{stem}_packed"))
            inputs = codes.shape[-1] * (2 if codes.dtype == torch.uint8 else 1)
            if inputs != values.shape[-1] * (16 if values.dtype == torch.float8_e4m3fn else 32):
                yield f"{name} has {values.shape[-1]} scales for {inputs} inputs"
    for name, module in model.named_modules():
        if hasattr(module, "head_k_dim") and module.key_dim // module.tp_size % module.head_k_dim:
            yield f"{name} has part of a key head"


def _written(checkpoint):
    """Return the checkpoint's tensors, with packed scales unpacked and Granite's unquantized stacks split by expert."""
    stored = {spelled(name): tensor for name, tensor in tiny.tensors(checkpoint).items()}
    written = {}
    for name, tensor in stored.items():
        if name.endswith(".csf32_codes"):
            scale = name.removesuffix(".csf32_codes")
            rows, half = stored[scale.removesuffix("_scale")].shape
            fields = {field: stored[f"{scale}.csf32_{field}"] for field in csf.FIELDS}
            written[scale] = csf.unpack(fields, rows, half // 8).view(torch.float8_e4m3fn)
        elif stack := re.fullmatch(r"(.+)\.(input|output)_linear\.weight", name):
            parts = FUSED["gate_up_proj"] if stack[2] == "input" else ("down_proj",)
            for index, expert in enumerate(tensor):
                for part, rows in zip(parts, expert.chunk(len(parts)), strict=True):
                    written[f"{stack[1]}.experts.{index}.{part}.weight"] = rows
        elif ".csf32_" not in name:
            written[name] = tensor
    return written


def _unpaired(written, head_dim):
    """Llama 4 stores the rows of q and k in rotary pairs; vLLM wants each head's even rows, then its odd ones."""
    reordered = {}
    for name, tensor in written.items():
        if re.search(r"\.[qk]_proj\.", name) and tensor.ndim == 2:
            heads = tensor.split(head_dim)
            reordered[name] = torch.cat([head[start::2] for head in heads for start in (0, 1)])
    return reordered


def _weight_only(written, config):
    """Return the NVFP4 modules whose input scale may be absent, since the config has a weight-only group."""
    declared = config["quantization_config"]
    if all(group.get("input_activations") for group in declared["config_groups"].values()):
        return set()
    return {name.rpartition(".")[0] for name in written if name.endswith(("weight_scale_2", "weight_global_scale"))}


def _pieces(name, values, written):
    """Yield each part of a parameter, with the names of the tensors whose rows it should hold."""
    module, _, leaf = name.rpartition(".")
    parent, _, last = module.rpartition(".")
    if name not in written and last == "experts" and leaf.startswith(("w13_", "w2_")):
        stack, _, leaf = leaf.partition("_")
        parts = FUSED["gate_up_proj"] if stack == "w13" else ("down_proj",)
        for index, expert in enumerate(values):
            yield expert, [f"{module}.{index}.{part}.{leaf}" for part in parts]
    elif name not in written and last in FUSED:
        yield values, [f"{parent}.{part}.{leaf}" for part in FUSED[last]]
    else:
        yield values, [name]


def _holds(held, tensors):
    if all(tensor.numel() == 1 for tensor in tensors):
        # vLLM keeps KV scales in the model's dtype.
        return _holds_scalars(held.flatten().tolist(), [tensor.to(held.dtype).item() for tensor in tensors])
    if held.dtype == torch.int64 or held.shape == (2,):  # a weight_shape: the last part's stays
        return held.tolist() in [tensor.tolist() for tensor in tensors]
    rows = torch.cat([tensor.flatten() for tensor in tensors])
    if 1 in (held.itemsize, rows.itemsize) and held.dtype != rows.dtype:
        return False
    # The vocabulary is padded with zeros.
    mine, padding = held.flatten()[: len(rows)], held.flatten()[len(rows) :]
    return torch.equal(mine.double(), rows.double()) and not padding.double().any()


def _holds_scalars(held, scalars):
    """Compare the scalars of a fused layer with those of its parts.

    Each part has one slot. A part that vLLM splits further has several, and parts that agree may share one.
    """
    if len(held) == len(scalars):
        return held == scalars
    if len(held) == 4 and len(scalars) == 2:  # q, k and v of in_proj_qkv, then z
        return held == scalars[:1] * 3 + scalars[1:]
    return len({*held, *scalars}) == 1


def _is_poison(values):
    return bool((values.flatten().view(torch.uint8) == POISON).all())


def _is_optional(sources, no_inputs):
    module, _, leaf = sources[0].rpartition(".")
    return OPTIONAL.search(sources[0]) or (leaf in ("input_scale", "input_global_scale") and module in no_inputs)
