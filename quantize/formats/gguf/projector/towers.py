"""The vision towers that can be written."""

import math

from quantize.formats.gguf.projector import changes
from quantize.formats.gguf.projector.tower import Settings, Tower
from quantize.jsonfile import Json

_EPSILON, _SCALE, _MERGE = "attention.layer_norm_epsilon", "projector.scale_factor", "spatial_merge_size"
_PATCHES = r"v\.patch_embd\.weight"
_USUAL_ROTARY = {"vision.rope_parameters.rope_theta": (10_000,)}
_TWO_BY_TWO = _USUAL_ROTARY | {"vision.spatial_merge_size": (2,), "vision.temporal_patch_size": (2,)}
_GELU = ("gelu", "gelu_pytorch_tanh")
_RESIZING = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's number
_SIGLIP = {
    "embeddings.patch_embedding": "v.patch_embd",
    "embeddings.position_embedding": "v.position_embd",
    "post_layernorm": "v.post_ln",
}
_TWO_LAYERS = {"multi_modal_projector.linear_1": "mm.1", "multi_modal_projector.linear_2": "mm.2"}

_SMOLVLM = Tower(
    "idefics3",
    ("idefics3", "smolvlm"),
    _SIGLIP | {"connector.modality_projection.proj": "mm.model.fc"},
    lambda s: {_SCALE: s.model.scale_factor, "preproc_image_size": s.images["size"]["longest_edge"]},
    swaps_square_mlp=True,
)
_GEMMA_3 = Tower(
    "gemma3",
    ("gemma3",),
    _SIGLIP
    | {
        "multi_modal_projector.mm_soft_emb_norm": "mm.soft_emb_norm",
        "multi_modal_projector.mm_input_projection_weight": "mm.input_projection.weight",
    },
    lambda s: {_SCALE: s.vision.image_size // s.vision.patch_size // math.isqrt(s.model.mm_tokens_per_image)},
    changes={r"mm\.soft_emb_norm\.weight": changes.plus_one},
    transposes_output=True,
    swaps_square_mlp=True,
)
_GEMMA_4_OUTPUT = {"embed_vision.embedding_projection": "mm.input_projection"}
_GEMMA_4 = Tower(
    "gemma4v",
    ("gemma4",),
    _GEMMA_4_OUTPUT
    | {"patch_embedder.input_proj": "v.patch_embd", "patch_embedder.position_embedding_table": "v.position_embd.weight"}
    | {"std_bias": "v.std_bias", "std_scale": "v.std_scale"},
    lambda s: {
        "image_size": 224,  # it takes any size, and llama.cpp only asks for one
        _SCALE: s.vision.pooling_kernel_size,
        "attention.head_count_kv": s.vision.num_key_value_heads,
    },
    optional=("v.std_bias", "v.std_scale"),
    layer={
        "post_attention_layernorm": "attn_post_norm",
        "pre_feedforward_layernorm": "ln2",
        "post_feedforward_layernorm": "ffn_post_norm",
    },
    changes={_PATCHES: changes.as_convolution, r".*put_m(in|ax)": changes.as_vector},
    fixed={"vision.rope_parameters.rope_theta": (100,), "vision.hidden_activation": _GELU},
    activation="hidden_activation",
    caveat="Build 9222 of llama.cpp rescales Gemma 4's embeddings of a picture, unlike transformers: use a newer one.",
)
_GEMMA_4_UNIFIED = Tower(
    "gemma4uv",
    ("gemma4_unified",),
    _GEMMA_4_OUTPUT
    | {"vision_embedder.patch_dense": "v.patch_embd", "vision_embedder.pos_embedding": "v.position_embd.weight"}
    | {f"vision_embedder.{n}": f"v.patch_norm.{i}" for i, n in enumerate(("patch_ln1", "patch_ln2", "pos_norm"), 1)},
    lambda s: (
        {"image_size": 224, "embedding_length": s.vision.mm_embed_dim, _SCALE: s.vision.pooling_kernel_size}
        | dict.fromkeys(("block_count", "feed_forward_length", "attention.head_count"), 0)
    ),
    changes={
        rf"{_PATCHES}|v\.patch_norm\.1\..*": changes.colour_by_colour,
        r"v\.position_embd\.weight": changes.axes_first,
    },
    activation=None,
    caveat="Build 9222 of llama.cpp does not know this vision tower: use a newer one.",
)


def _deepstack_names(s: Settings) -> dict[str, str]:
    """Name the mergers that hand the outputs of some layers to the decoder's first ones."""
    return {
        f"deepstack_merger_list.{number}.{ours}": f"v.deepstack.{layer}.{ours.removeprefix('linear_')}"
        for number, layer in enumerate(getattr(s.vision, "deepstack_visual_indexes", ()))
        for ours in ("norm", "linear_fc1", "linear_fc2")
    }


_QWEN = Tower(
    "qwen3vl_merger",
    ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4_exp"),
    {"patch_embed.proj": "v.patch_embd", "pos_embed": "v.position_embd", "merger.norm": "v.post_ln"}
    | {"merger.linear_fc1": "mm.0", "merger.linear_fc2": "mm.2"},
    lambda s: {
        "image_size": math.isqrt(s.vision.num_position_embeddings) * s.vision.patch_size,
        _EPSILON: 1e-6,
        _MERGE: s.vision.spatial_merge_size,
        "is_deepstack_layers": [i in getattr(s.vision, "deepstack_visual_indexes", ()) for i in range(s.vision.depth)],
    },
    more_names=_deepstack_names,
    caveat="Build 9222 of llama.cpp places a picture's patches slightly wrongly in this tower. Newer ones do not.",
    changes={_PATCHES: changes.by_frame},
    fixed=_TWO_BY_TWO,
)
_GLM_4 = Tower(
    "glm4v",
    ("glm4v_moe",),
    {
        "patch_embed.proj": "v.patch_embd",
        "post_conv_layernorm": "v.norm_embd",
        "embeddings.position_embedding": "v.position_embd",
        "post_layernorm": "v.post_ln",
        "downsample": "mm.patch_merger",
        "merger.proj": "mm.model.fc",
        "merger.post_projection_norm": "mm.post_norm",
        **{f"merger.{side}_proj": f"mm.{side}" for side in ("gate", "up", "down")},
    },
    lambda s: {_MERGE: s.vision.spatial_merge_size},
    changes={_PATCHES: changes.by_frame},
    fixed=_TWO_BY_TWO,
)
_PIXTRAL = Tower(
    "pixtral",
    ("mistral3",),
    _TWO_LAYERS
    | {"patch_conv": "v.patch_embd", "ln_pre": "v.pre_ln", "multi_modal_projector.norm": "mm.input_norm"}
    | {"multi_modal_projector.patch_merger.merging_layer": "mm.patch_merger"},
    lambda s: {_EPSILON: 1e-5, _MERGE: s.model.spatial_merge_size},
    optional=("mm.input_norm", "mm.patch_merger"),  # Pixtral itself merges no patches
    changes={r".*attn_[qk]\.weight": changes.rotary_in_pairs},
    fixed=_USUAL_ROTARY | {"model.projector_hidden_act": _GELU, "model.vision_feature_layer": (-1,)},
    # Mistral's own library has these built in, so Mistral Small 3.2 comes without an image processor.
    usual_images={"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]},
    row_break="[IMG_BREAK]",
)
_LLAMA_4 = Tower(
    "llama4",
    ("llama4",),
    {"patch_embedding": "v.patch_embd", "class_embedding": "v.class_embd", "layernorm_pre": "v.pre_ln"}
    | {"positional_embedding_vlm": "v.position_embd.weight", "layernorm_post": "v.post_ln"}
    | {f"vision_adapter.mlp.fc{number}": f"mm.model.mlp.{number}" for number in (1, 2)}
    | {"multi_modal_projector.linear_1": "mm.model.fc"},
    lambda s: {_EPSILON: 1e-5, _SCALE: round(1 / s.vision.pixel_shuffle_ratio)},
    fixed=_USUAL_ROTARY | {"vision.hidden_act": ("gelu",)},
    caveat="llama.cpp hands Llama 4's decoder each tile of a picture column by column, and transformers row by row.",
)


def _lfm2_keys(s: Settings) -> Json:
    splits = s.images.get("do_image_splitting", True)
    return {
        "image_size": math.isqrt(s.vision.num_patches) * s.vision.patch_size,
        _SCALE: s.model.downsample_factor,
        "image_resize_algo": _RESIZING.get(s.images.get("resample", 2), "bilinear"),
        "preproc_min_tiles": s.images.get("min_tiles", 2) if splits else 1,
        "preproc_max_tiles": s.images.get("max_tiles", 10) if splits else 1,
        "preproc_tile_size": s.images.get("tile_size", 512),
        "preproc_max_pixels_tolerance": float(s.images.get("max_pixels_tolerance", 2)),
    }


_LFM2 = Tower(
    "lfm2",
    ("lfm2_vl",),
    _SIGLIP | _TWO_LAYERS | {"multi_modal_projector.layer_norm": "mm.input_norm"},
    _lfm2_keys,
    optional=("mm.input_norm",),
    changes={_PATCHES: changes.as_convolution},
    fixed={"model.projector_hidden_act": _GELU, "model.projector_bias": (True,)},
)
_KIMI = Tower(
    "kimik25",
    ("kimi_k25",),
    {"patch_embed.proj": "v.patch_embd", "patch_embed.pos_emb": "v.position_embd", "final_layernorm": "v.post_ln"}
    | {"mm_projector.pre_norm": "mm.input_norm", "mm_projector.proj.0": "mm.1", "mm_projector.proj.2": "mm.2"},
    lambda s: {
        "image_size": s.vision.pos_emb_height * s.vision.patch_size,
        _EPSILON: 1e-5,
        _SCALE: s.vision.merge_kernel_size[0],
        "image_min_pixels": 8 * s.vision.patch_size**2,
        "image_max_pixels": s.images.get("in_patch_limit", s.images.get("max_patches", 16_384))
        * s.vision.patch_size**2,
    },
    layer={"wqkv": "attn_qkv", "wo": "attn_out", "norm0": "ln1", "norm1": "ln2"}
    | {"mlp.fc0": "ffn_up", "mlp.fc1": "ffn_down"},
    changes={r".*attn_qkv\..*": changes.rotary_by_axis},
    fixed=_USUAL_ROTARY | {"vision.merge_kernel_size": ([2, 2], (2, 2))},
)

TOWERS = (_SMOLVLM, _GEMMA_3, _GEMMA_4, _GEMMA_4_UNIFIED, _QWEN, _GLM_4, _PIXTRAL, _LLAMA_4, _LFM2, _KIMI)
BY_MODEL_TYPE = {model_type: tower for tower in TOWERS for model_type in tower.model_types}
BY_KIND = {tower.kind: tower for tower in TOWERS}
