"""Processors for the tiny vision models, so that vLLM can be given a picture as a user gives it."""

import json
from unittest import mock

import torch
import transformers
from PIL import Image

from tests import tiny

_FIRST_ID = tiny.IMAGE_IDS["image_token_id"]
# Each family's special tokens, whose ids count up from `_FIRST_ID`.
_TOKENS = {
    "idefics3": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"],
    "qwen3_5_moe": ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"],
}
_PLACES = {"idefics3": "<image>", "qwen3_5_moe": "<|vision_start|><|image_pad|><|vision_end|>"}
_PROCESSORS = {
    "idefics3": {
        "processor_class": "Idefics3Processor",
        "image_seq_len": 4,
        "image_processor": {
            "image_processor_type": "Idefics3ImageProcessor",
            "do_image_splitting": False,
            "size": {"longest_edge": 16},
            "max_image_size": {"longest_edge": 16},
        },
    },
    "qwen3_5_moe": {
        "processor_class": "Qwen3VLProcessor",
        "image_processor": {
            "image_processor_type": "Qwen2VLImageProcessor",
            "patch_size": 4,
            # vLLM normalizes in the model, and only if these are written out.
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
            "size": {"shortest_edge": 256, "longest_edge": 256},
        },
    },
}
FAMILIES = tuple(_PROCESSORS)


def add_processor(folder, family):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens([f"<unused{index}>" for index in range(len(tokenizer), _FIRST_ID)])
    tokenizer.add_tokens(_TOKENS[family], special_tokens=True)
    tokenizer.save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(_PROCESSORS[family]))
    # A random model would now and then answer with a picture's token, which transformers refuses.
    tiny.edit(folder, lambda tensors: tensors["lm_head.weight"][_FIRST_ID:].zero_())


def no_videos():
    """Replace Qwen's video processor, which is always built and needs torchvision, by its image processor."""

    def parts(folder, *args, **kwargs):
        images = transformers.AutoImageProcessor.from_pretrained(folder)
        return [images, transformers.AutoTokenizer.from_pretrained(folder), images]

    return mock.patch.multiple(
        transformers.Qwen3VLProcessor, _get_arguments_from_pretrained=parts, check_argument_for_proper_class=mock.Mock()
    )


def prompt(family, ids):
    """Return a request with a random picture after its first token, so that every later token sees it."""
    noise = torch.Generator().manual_seed(int(ids.sum()))
    picture = Image.fromarray(torch.randint(256, (16, 16, 3), generator=noise, dtype=torch.uint8).numpy())
    text = "".join(chr(ord("a") + token % 26) for token in ids.tolist())
    return {"prompt": text[0] + _PLACES[family] + text[1:], "multi_modal_data": {"image": picture}}


def inputs(folder, family, request, ids):
    """Return the inputs that transformers needs for `request`, besides the `ids` [1, length] that vLLM made of it."""
    processor = transformers.AutoImageProcessor.from_pretrained(folder)
    pixels = dict(processor([request["multi_modal_data"]["image"]], return_tensors="pt"))
    return pixels | ({"mm_token_type_ids": (ids == _FIRST_ID).int()} if family == "qwen3_5_moe" else {})
