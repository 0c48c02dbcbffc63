"""Tiny random models of each architecture, saved by transformers, with a byte-level tokenizer."""

import copy
import json
import os
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

VOCAB = 320
BASE = {
    "vocab_size": VOCAB,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "tie_word_embeddings": False,
}
TOP2 = {"num_experts_per_tok": 2}
QWEN3_5 = BASE | TOP2 | {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "num_experts": 4,
    "moe_intermediate_size": 128,
    "shared_expert_intermediate_size": 128,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 10000.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
        "mrope_interleaved": True,
    },
}  # fmt: skip
LATENT = BASE | TOP2 | {
    "num_key_value_heads": 4,
    "n_routed_experts": 4,
    "moe_intermediate_size": 128,
    "n_group": 1,
    "topk_group": 1,
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
}  # fmt: skip
VISION = {
    "depth": 2,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_heads": 2,
    "out_hidden_size": 128,
    "patch_size": 4,
}
IMAGE_IDS = {"image_token_id": 300, "video_token_id": 301}

# name -> (model_type, config)
ARCHITECTURES = {
    "llama": ("llama", BASE),
    "qwen2": ("qwen2", BASE),
    "qwen3": ("qwen3", BASE | {"head_dim": 32}),
    "qwen3_moe": ("qwen3_moe", BASE | TOP2 | {"head_dim": 32, "num_experts": 4, "moe_intermediate_size": 128}),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", QWEN3_5),
    "qwen3_5_moe": (
        "qwen3_5_moe",
        IMAGE_IDS
        | {"vision_start_token_id": 302, "vision_end_token_id": 303}
        | {"text_config": QWEN3_5, "vision_config": VISION | {"num_position_embeddings": 16}},
    ),
    "glm5_next": (
        "glm5_next",
        IMAGE_IDS
        | {
            "text_config": LATENT
            | {"num_hidden_layers": 4, "qk_rope_head_dim": 0, "mlp_layer_types": ["dense"] + ["sparse"] * 3}
            | {"linear_head_dim": 32, "linear_num_heads": 4, "index_head_dim": 32, "index_n_heads": 4},
            "vision_config": VISION | {"projection_intermediate_size": 64},
        },
    ),
    "granitemoe": ("granitemoe", BASE | TOP2 | {"num_local_experts": 4, "logits_scaling": 2.0}),
    "mixtral": ("mixtral", BASE | TOP2 | {"num_local_experts": 4}),
    "deepseek_v3": ("deepseek_v3", LATENT | {"qk_rope_head_dim": 16, "first_k_dense_replace": 1}),
    "gemma3": ("gemma3_text", BASE | {"head_dim": 32, "sliding_window": 8, "tie_word_embeddings": True}),
    "gpt_oss": ("gpt_oss", BASE | TOP2 | {"head_dim": 32, "num_local_experts": 4, "sliding_window": 8}),
    "llama4": ("llama4_text", BASE | {"head_dim": 32, "num_local_experts": 4, "intermediate_size_mlp": 128}),
    "phi3": ("phi3", BASE),
    "gpt2": (
        "gpt2",
        {"vocab_size": VOCAB, "n_embd": 128, "n_layer": 2, "n_head": 4, "bos_token_id": 1, "eos_token_id": 2},
    ),
    "idefics3": (
        "idefics3",
        {
            "image_token_id": 300,
            "pad_token_id": 0,
            "text_config": BASE | {"model_type": "llama"},
            "vision_config": {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
            | {"num_attention_heads": 2, "image_size": 16, "patch_size": 4},
        },
    ),
}
# Architectures that no table in the product mentions.
UNLISTED = {
    "olmo2": ("olmo2", BASE),
    "starcoder2": ("starcoder2", BASE),
    "olmoe": ("olmoe", BASE | TOP2 | {"num_experts": 4}),
    "gpt_neox": ("gpt_neox", BASE),
    "opt": ("opt", BASE | {"ffn_dim": 128, "word_embed_proj_dim": 128}),
    "falcon": ("falcon", {key: value for key, value in BASE.items() if key != "intermediate_size"}),
}


# Near kin of the above, for the exports that treat each on its own.
KIN = {
    "mistral": ("mistral", BASE),
    "granite": ("granite", BASE),
    "qwen2_moe": ("qwen2_moe", BASE | TOP2 | {"num_experts": 4, "shared_expert_intermediate_size": 256}),
    "qwen3_5_text": ("qwen3_5_text", {key: value for key, value in QWEN3_5.items() if "expert" not in key}),
}


def config(name, **changes):
    model_type, settings = copy.deepcopy((ARCHITECTURES | UNLISTED | KIN)[name])
    settings.get("text_config", settings).update(copy.deepcopy(changes))
    if "out_hidden_size" in settings.get("vision_config", ()):
        settings["vision_config"]["out_hidden_size"] = settings["text_config"]["hidden_size"]
    return transformers.AutoConfig.for_model(model_type, **settings)


def auto_class(model_config):
    has_images = hasattr(model_config, "vision_config")
    return transformers.AutoModelForImageTextToText if has_images else transformers.AutoModelForCausalLM


def build(name, **changes):
    """A seeded model whose norms, biases and routers all differ from their neutral values."""
    torch.manual_seed(0)
    model_config = config(name, **changes)
    model = auto_class(model_config).from_config(model_config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter.add_(torch.randn_like(parameter) * 0.05)
            else:
                parameter.normal_(std=0.05)
    return model


def save(folder, name, dtype=torch.bfloat16, shard_size="5GB", **changes):
    build(name, **changes).to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    save_tokenizer(folder)
    return Path(folder)


def save_tokenizer(folder):
    symbols = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )
    wrapped.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant: {% endif %}"
    )
    wrapped.save_pretrained(folder)


def stock(folder, **options):
    """The model as stock transformers loads it, in float32."""
    model_config = transformers.AutoConfig.from_pretrained(folder)
    return auto_class(model_config).from_pretrained(folder, dtype=torch.float32, **options).eval()


def tensors(folder):
    return {
        name: tensor for file in sorted(Path(folder).glob("*.safetensors")) for name, tensor in load_file(file).items()
    }


def edit(folder, change):
    """Rewrite a checkpoint's tensors as one shard, after `change(tensors)` has altered the dict."""
    folder = Path(folder)
    found = {name: tensor.clone() for name, tensor in tensors(folder).items()}
    change(found)
    latest = max(file.stat().st_mtime_ns for file in folder.glob("*.safetensors"))
    for file in folder.glob("model*.safetensors*"):
        file.unlink()
    save_file(
        {name: tensor.contiguous() for name, tensor in found.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    os.utime(
        folder / "model.safetensors", ns=(latest + 2 * 10**9,) * 2
    )  # later, however coarse the file system's clock


def edit_json(path, change):
    content = json.loads(Path(path).read_text())
    change(content)
    Path(path).write_text(json.dumps(content))


def token_ids(rows=2, length=24, seed=0):
    return torch.randint(3, 259, (rows, length), generator=torch.Generator().manual_seed(seed))


def image_inputs(name):
    """One prompt with a random picture, as the model's processor would give it; none for a text model."""
    ids = token_ids(1, 16, seed=2)
    ids[0, 3:7] = IMAGE_IDS["image_token_id"]
    noise = torch.Generator().manual_seed(3)
    if name == "idefics3":
        return [{"input_ids": ids, "pixel_values": torch.randn(1, 1, 3, 16, 16, generator=noise)}]
    if name in ("qwen3_5_moe", "glm5_next"):
        patches = {"pixel_values": torch.randn(16, 96, generator=noise), "image_grid_thw": torch.tensor([[1, 4, 4]])}
        kinds = {"mm_token_type_ids": (ids == IMAGE_IDS["image_token_id"]).int()} if name == "qwen3_5_moe" else {}
        return [{"input_ids": ids, **patches, **kinds}]
    return []
