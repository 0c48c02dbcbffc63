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

_SLIDING = {"sliding_window": 8, "head_dim": 32}
_GEMMA4 = BASE | _SLIDING | {"num_hidden_layers": 4, "global_head_dim": 64, "tie_word_embeddings": True}
_GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "final_logit_softcapping": 30.0}
_QWEN3_VL = BASE | {"head_dim": 32, "rope_parameters": {"rope_type": "default", "mrope_section": [6, 5, 5]}}
_QWEN3_VL_EYES = IMAGE_IDS | {
    "vision_config": VISION | {"num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
}
_ROUTED = TOP2 | {"n_routed_experts": 4, "moe_intermediate_size": 128, "n_group": 1, "topk_group": 1}
_DEEPSEEK = LATENT | {"qk_rope_head_dim": 16, "first_k_dense_replace": 1}
_INDEXER = {"index_head_dim": 64, "index_n_heads": 32, "index_topk": 24}  # with few heads, many scores tie at zero
_GRANITE4 = BASE | {
    "shared_intermediate_size": 64,
    "attention_multiplier": 0.2,
    "mamba_n_heads": 8,
    "mamba_d_state": 16,
}
_GRANITE4 |= {"mamba_chunk_size": 16, "layer_types": ["linear_attention", "full_attention"], "num_local_experts": 4}
_NEMOTRON = {key: value for key, value in BASE.items() if key != "num_hidden_layers"} | {"head_dim": 32}
_NEMOTRON |= {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 16}
_LFM2 = BASE | {"layer_types": ["conv", "full_attention"], "tie_word_embeddings": True}
_YARN = {
    "rope_type": "yarn",
    "factor": 64.0,
    "original_max_position_embeddings": 16,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
# Those that only the tests of GGUF need.
_GLM_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3], "partial_rotary_factor": 0.5}
FOR_GGUF = {
    "gemma4": ("gemma4_text", _GEMMA4 | {"hidden_size_per_layer_input": 32, "num_kv_shared_layers": 2}),
    "gemma4_moe": (
        "gemma4_text",
        _GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64},
    ),
    "gemma4_unified": ("gemma4_unified_text", _GEMMA4 | {"attention_k_eq_v": True}),
    "qwen4": (
        "qwen4_exp_text",
        {key: value for key, value in QWEN3_5.items() if key != "intermediate_size"}
        | {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 16}
        | {"indexer_compress_ratio": 4, "hc_lowrank": 32, "output_gate_type": "sigmoid"}
        | {"ple_layer_ids": [1], "heads_per_ngram": 2, "ngram_vocab_size_base": 100, "split_ngram_parts": 4},
    ),
    "qwen3_next": ("qwen3_next", {key: value for key, value in QWEN3_5.items() if key != "rope_parameters"}),
    "qwen3_vl": ("qwen3_vl", _QWEN3_VL_EYES | {"text_config": _QWEN3_VL}),
    "qwen3_vl_moe": (
        "qwen3_vl_moe",
        _QWEN3_VL_EYES | {"text_config": _QWEN3_VL | TOP2 | {"num_experts": 4, "moe_intermediate_size": 96}},
    ),
    "glm4_moe": ("glm4_moe", BASE | _ROUTED | {"head_dim": 32}),
    "glm4v_moe": (
        "glm4v_moe",
        IMAGE_IDS
        | {"vision_config": VISION}
        | {"text_config": BASE | _ROUTED | {"head_dim": 32, "rope_parameters": _GLM_SECTIONS}},
    ),
    "glm4_moe_lite": ("glm4_moe_lite", LATENT | {"qk_rope_head_dim": 16}),
    "glm_moe_dsa": ("glm_moe_dsa", _DEEPSEEK | _INDEXER),
    "ministral": ("ministral", BASE | {"head_dim": 32, "sliding_window": 1024}),
    "ministral3": (
        "ministral3",
        BASE | {"head_dim": 32, "rope_parameters": _YARN | {"rope_theta": 1e4, "llama_4_scaling_beta": 0.1}},
    ),
    "deepseek_v32": ("deepseek_v32", _DEEPSEEK | _INDEXER),
    "deepseek_v4": (
        "deepseek_v4",
        {key: value for key, value in BASE.items() if key != "intermediate_size"}
        | TOP2
        | _INDEXER
        | {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128], "num_hash_layers": 1, "index_topk": 6}
        | {"num_key_value_heads": 1, "head_dim": 256, "qk_rope_head_dim": 16, "q_lora_rank": 64, "sliding_window": 8}
        | {"o_groups": 2, "o_lora_rank": 64, "n_routed_experts": 4, "moe_intermediate_size": 128},
    ),
    "kimi_k25": (
        "kimi_k25",
        IMAGE_IDS
        | {"text_config": _DEEPSEEK | {"model_type": "deepseek_v3"}, "tie_word_embeddings": False}
        | {
            "vision_config": {
                "hidden_size": 64,
                "intermediate_size": 64,
                "num_hidden_layers": 1,
                "num_attention_heads": 2,
            }
        }
        | {"projection_hidden_size": 64},
    ),
    "minimax_m2": ("minimax_m2", BASE | TOP2 | {"head_dim": 32, "num_local_experts": 4, "rotary_dim": 16}),
    "nemotron_h": ("nemotron_h", _NEMOTRON | {"hybrid_override_pattern": "M-*-"}),
    "nemotron_h_moe": (
        "nemotron_h",
        _NEMOTRON | _ROUTED | {"hybrid_override_pattern": "ME*E", "moe_shared_expert_intermediate_size": 64},
    ),
    "granite4": ("granitemoehybrid", _GRANITE4),
    "lfm2": ("lfm2", _LFM2 | {"block_multiple_of": 32}),
    "lfm2_moe": ("lfm2_moe", _LFM2 | TOP2 | {"num_experts": 4, "num_dense_layers": 1, "moe_intermediate_size": 64}),
    "smollm3": ("smollm3", BASE | {"num_hidden_layers": 4}),
    "olmo3": ("olmo3", BASE | {"num_hidden_layers": 4, "sliding_window": 8}),
}


def config(name, **changes):
    model_type, settings = copy.deepcopy((ARCHITECTURES | UNLISTED | KIN | FOR_GGUF)[name])
    settings.get("text_config", settings).update(copy.deepcopy(changes))
    if "hidden_size_per_layer_input" in settings:
        settings.setdefault("vocab_size_per_layer_input", settings["vocab_size"])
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
        for key, buffer in model.named_buffers():
            if key.endswith(("expert_bias", "layer_scalar")):
                buffer.add_(torch.randn_like(buffer) * 0.1)
            elif key.endswith("tid2eid"):  # each token's experts
                buffer.copy_(torch.rand(len(buffer), model_config.n_routed_experts).topk(buffer.shape[1]).indices)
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
