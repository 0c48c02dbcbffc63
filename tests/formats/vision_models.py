"""A tiny model with each kind of vision tower that the gguf export takes, and what transformers makes of a picture."""

import copy
from functools import partial

import torch
import transformers

from tests import tiny
from tests.formats import gguf_models
from tests.tokens import vocabularies as made

WIDTH, PATCH = 128, 16
_TEXT = tiny.BASE | {"vocab_size": 576, "head_dim": 32}
_LLAMA = _TEXT | {"model_type": "llama"}
_GEMMA_4 = _TEXT | {"layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 32}
_TOWER = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 2}
_TOWER |= {"patch_size": PATCH}
_SQUARE = _TOWER | {"image_size": 64}
_MERGING = {"hidden_size": 64, "intermediate_size": 96, "depth": 3, "num_heads": 2, "out_hidden_size": WIDTH}
_MERGING |= {"patch_size": PATCH}
_QWEN = _MERGING | {"num_position_embeddings": 36}
_SECTIONS = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5], "mrope_interleaved": True}
_GLM_ROTARY = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3], "partial_rotary_factor": 0.5}
_GLM_MOE = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
# By model_type: the decoder's settings, the tower's, and the whole model's.
CASES = {
    "idefics3": (_LLAMA, _SQUARE, {}),
    "smolvlm": (_LLAMA, _SQUARE, {"scale_factor": 4}),
    "gemma3": (_TEXT | {"num_hidden_layers": 6, "query_pre_attn_scalar": 32}, _SQUARE, {"mm_tokens_per_image": 4}),
    "gemma4": (
        _GEMMA_4 | {"hidden_size_per_layer_input": 0},
        _TOWER
        | {"num_key_value_heads": 2, "head_dim": 32, "position_embedding_size": 16}
        | {"use_clipped_linears": True, "standardize": True},
        {},
    ),
    "gemma4_unified": (
        _GEMMA_4,
        {"patch_size": PATCH, "mm_embed_dim": 64, "output_proj_dims": 64},
        {"audio_config": {}},
    ),
    "qwen3_5": (tiny.KIN["qwen3_5_text"][1] | {"vocab_size": 576}, _QWEN, {}),
    "qwen3_vl": (_TEXT | {"rope_parameters": _SECTIONS}, _QWEN | {"deepstack_visual_indexes": [1]}, {}),
    "glm4v_moe": (_TEXT | _GLM_MOE | {"rope_parameters": _GLM_ROTARY}, _MERGING | {"image_size": 80}, {}),
    "mistral3": (
        _TEXT | {"model_type": "mistral", "sliding_window": None, "rms_norm_eps": 1e-5},
        _TOWER | {"model_type": "pixtral", "image_size": 256, "hidden_act": "silu"},
        {"tie_word_embeddings": False},
    ),
    "llama4": (
        _TEXT | {"num_local_experts": 4, "intermediate_size_mlp": 128},
        _SQUARE
        | {"intermediate_size": 256, "projector_input_dim": 96, "projector_output_dim": 96, "vision_output_dim": 96},
        {},
    ),
    "lfm2_vl": (
        _TEXT | {"model_type": "lfm2", "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
        _TOWER | {"model_type": "siglip2_vision_model", "num_patches": 256, "vision_use_head": False},
        {"projector_hidden_size": 96},
    ),
    "kimi_k25": (
        tiny.ARCHITECTURES["deepseek_v3"][1]
        | {"model_type": "deepseek_v3", "vocab_size": 576, "scoring_func": "sigmoid"},
        _TOWER | {"pos_emb_height": 5, "pos_emb_width": 5, "init_pos_emb_height": 5},
        {"projection_hidden_size": 64, "tie_word_embeddings": False},
    ),
}
# Where transformers saves other names than those of the released models, which alone llama.cpp's converter takes.
_RELEASED_NAMES = {case: {"vision_tower.": "vision_tower.vision_model."} for case in ("gemma3", "lfm2_vl")}
_RELEASED_NAMES["kimi_k25"] = {"model.blocks": "model.layers", "encoder.patch_": "patch_", "model.mm_": "mm_"}
_MARKS = ["[IMG_BREAK]", "[IMG_END]", "<fake_token_around_image>", "<global-img>", "<|img_thumbnail|>", "\n\n", "\n"]
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.25, 0.2]}
_AS_THEY_ARE = {"image_mean": [0.0] * 3, "image_std": [1.0] * 3, "do_normalize": False}


def save(folder, case, text=(), vision=()):
    decoder, tower, whole = copy.deepcopy(CASES[case])
    config = transformers.AutoConfig.for_model(
        case, text_config=decoder | dict(text), vision_config=tower | dict(vision), **whole
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, values in model.state_dict().items():
        if name.endswith(("_min", "_max")):  # Gemma 4's bounds, near enough to matter
            values.fill_(1.0 if name.endswith("_max") else -0.8)
        elif "vision_tower" in name and "q_norm" in name:  # Gemma 4 scales its scores by nothing else
            values.normal_(32**-0.5, 0.02)
        elif values.ndim == 1:
            values.add_(torch.randn_like(values) * 0.1)
        elif values.is_floating_point():
            values.normal_(std=0.5 if "pos" in name else min(0.15, 1.5 * values[0].numel() ** -0.5))
    model.to(torch.bfloat16).save_pretrained(folder)
    if case in _RELEASED_NAMES:
        tiny.edit(folder, partial(_rename, _RELEASED_NAMES[case]))
    if case == "kimi_k25":
        tiny.edit_json(
            folder / "config.json", lambda saved: saved.update(architectures=["KimiK25ForConditionalGeneration"])
        )
    gguf_models.save_tokenizer(folder, made.trained("smollm", special=_MARKS))
    images = _AS_THEY_ARE if case.startswith("gemma4") else _COLOURS
    more = {"size": {"longest_edge": 64}, "image_seq_length": 4, "resample": 2}
    made.write_json(folder / "preprocessor_config.json", images | more)
    return folder


def _rename(changes, tensors):
    for old, new in changes.items():
        for name in [name for name in tensors if old in name]:
            tensors[name.replace(old, new)] = tensors.pop(name)


def picture(case, size=(96, 192)):
    """Return noise, [y, x, 3], in a size that llama.cpp takes as it is."""
    is_square = "image_size" in CASES[case][1] and case not in ("mistral3", "glm4v_moe")
    size = (64, 64) if is_square else size
    return torch.randint(256, (*size, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(1))


@torch.no_grad()
def embeddings(folder, case, image):
    """Return what transformers hands to the decoder for the picture, [tokens, width]."""
    whole, pixels = tiny.stock(folder), image / 255
    model = whole if case == "llama4" else whole.model
    if not case.startswith("gemma4"):
        pixels = (pixels - torch.tensor(_COLOURS["image_mean"])) / torch.tensor(_COLOURS["image_std"])
    output = model.get_image_features(*_inputs(case, pixels), return_dict=True)
    if case == "llama4":
        return whole.multi_modal_projector(output.last_hidden_state[0])
    rows = output.pooler_output[0].reshape(-1, WIDTH)
    if case == "mistral3":  # llama.cpp puts the token between the rows itself
        mark = whole.get_input_embeddings().weight[504]
        return torch.cat([torch.cat([row, mark[None]]) for row in rows.split(pixels.shape[1] // PATCH // 2)])[:-1]
    return torch.cat([rows, *(deep[0] for deep in getattr(output, "deepstack_features", None) or ())], 1)


def _inputs(case, pixels):
    """Arrange the pixels as the model's image processor does. Most of those need torchvision."""
    size = 3 * PATCH if case == "gemma4_unified" else PATCH
    patches = pixels.unflatten(1, (-1, size)).unflatten(0, (-1, size)).transpose(1, 2)  # [rows, columns, y, x, 3]
    (rows, columns), planes = patches.shape[:2], pixels.permute(2, 0, 1)[None]
    grid, flat = torch.tensor([[1, rows, columns]]), patches.flatten(2).flatten(0, 1)[None]
    if case in ("idefics3", "smolvlm"):
        return (planes[None],)
    if case in ("gemma3", "llama4"):
        return (planes,)
    if case == "mistral3":
        return planes, torch.tensor([pixels.shape[:2]])
    if case.startswith("gemma4"):
        return flat, torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(-1)[None]
    if case == "lfm2_vl":
        return flat, grid[:, 1:], torch.ones(flat.shape[:2], dtype=torch.long)
    if case == "kimi_k25":
        return patches.flatten(0, 1).permute(0, 3, 1, 2), grid
    in_fours = patches.unflatten(1, (-1, 2)).unflatten(0, (-1, 2)).transpose(1, 2).flatten(0, 3)
    return in_fours.permute(0, 3, 1, 2)[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1), grid
