"""Copies of a GGUF file with changes, as another converter or a careless edit might leave them."""

import gguf
import numpy as np
from gguf import GGUFValue
from gguf import GGUFValueType as Type

from tests.formats.gguf_models import save_varied


def count(value):
    return GGUFValue(value, Type.UINT32)


def number(value):
    return GGUFValue(value, Type.FLOAT32)


def text(value):
    return GGUFValue(value, Type.STRING)


def array(change):
    return lambda entry: GGUFValue(change(entry.value), Type.ARRAY, entry.sub_type)


# By name: the family, the changes to its file, and words that `verify` must say. llama.cpp runs none of them.
DAMAGES = {
    "no merges": ("llama", {"tokenizer.ggml.merges": None}, "no merges"),
    "no tokenizer": ("llama", {"tokenizer.ggml.model": None}, "tokenizer.ggml.model"),
    "unknown tokenizer": ("llama", {"tokenizer.ggml.model": text("gpt3")}, "gpt3"),
    "repeated token": ("llama", {"tokenizer.ggml.tokens": array(lambda tokens: [*tokens[:-1], "a"])}, "repeat"),
    "signed token id": ("llama", {"tokenizer.ggml.eos_token_id": GGUFValue(2, Type.INT32)}, "must be UINT32"),
    "no epsilon": ("llama", {"*.attention.layer_norm_rms_epsilon": None}, "layer_norm_rms_epsilon"),
    "no context length": ("llama", {"*.context_length": None}, "context_length"),
    "no layer count": ("llama", {"*.block_count": None}, "block_count"),
    "no key heads": ("llama", {"*.attention.head_count_kv": count(0)}, "head_count_kv is 0"),
    "no heads": ("llama", {"*.attention.head_count": count(0)}, "head_count is 0"),
    "three key heads": ("llama", {"*.attention.head_count_kv": count(3)}, "cannot share 3"),
    "wide count": ("llama", {"*.block_count": GGUFValue(2, Type.UINT64)}, "stored as UINT64"),
    "whole rope base": ("llama", {"*.rope.freq_base": count(10000)}, "must be FLOAT32"),
    "partial rope": ("llama", {"*.rope.dimension_count": count(16)}, "rotates 16"),
    "unknown scaling": ("llama", {"*.rope.scaling.type": text("dynamic")}, "rope.scaling.type"),
    "other value size": ("llama", {"*.attention.value_length": count(16)}, "values of 16"),
    "one layer fewer": ("llama", {"*.block_count": count(1)}, "no place"),
    "no embeddings": ("llama", {"token_embd.weight": None}, "lacks token_embd"),
    "norm in 16 bits": ("llama", {"output_norm.weight": lambda values: values.astype(np.float16)}, "must be f32"),
    "no head": ("qwen2_moe", {"output.weight": None}, "lacks output.weight"),
    "bias without a place": ("qwen2_moe", {"blk.0.attn_output.bias": np.ones(128, np.float32)}, "no place"),
    "rope factors without a place": ("qwen2_moe", {"rope_freqs.weight": np.ones(16, np.float32)}, "no place"),
    "too many experts a token": ("qwen2_moe", {"*.expert_used_count": count(5)}, "5 of 4"),
    "no experts a token": ("qwen2_moe", {"*.expert_used_count": count(0)}, "0 of 4"),
    "no query rank": ("deepseek_v3", {"*.attention.q_lora_rank": None}, "q_lora_rank"),
    "every group": ("deepseek_v3", {f"*.expert_group_{key}": count(2) for key in ("count", "used_count")}, "groups"),
}  # fmt: skip


def keys_of(file):
    fields = gguf.GGUFReader(file).fields
    return {key: field.contents() for key, field in fields.items() if not key.startswith("GGUF.")}


def edited(file, folder, changes):
    """A change is a key's or tensor's new value, a function of the old one, or None. `*` is the architecture."""
    reader = gguf.GGUFReader(file)
    architecture = reader.get_field("general.architecture").contents()
    entries = {
        key: GGUFValue(field.contents(), field.types[0], field.types[1] if field.types[1:] else None)
        for key, field in reader.fields.items()
        if not key.startswith("GGUF.")
    }
    entries |= {tensor.name: tensor.data for tensor in reader.tensors}
    for name, change in changes.items():
        name = name.replace("*", architecture)
        entries[name] = change(entries[name]) if callable(change) else change
    folder.mkdir(parents=True)
    writer = gguf.GGUFWriter(folder / "theirs.gguf", architecture)
    writer.kv_data = [{key: entry for key, entry in entries.items() if isinstance(entry, GGUFValue)}]
    for name, values in entries.items():
        if isinstance(values, np.ndarray):
            writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.path


def made(run, folder, family):
    """A plain model's file, all of whose tensors numpy can hold."""
    return run("gguf_f16", save_varied(folder, family, "float32")).checkpoint / "model.gguf"
