"""Whether llama.cpp would load a projector's file and run all of it, judged by its header."""

import math
import re
from collections.abc import Iterator, Mapping

from quantize.errors import some
from quantize.formats.description import Shape
from quantize.formats.gguf.projector.changes import by_frame
from quantize.formats.gguf.projector.keys import VISION
from quantize.formats.gguf.projector.tower import Tower
from quantize.formats.gguf.projector.towers import BY_KIND
from quantize.jsonfile import Json

ROW_BREAK = "v.token_embd.img_break"
_SIZES = ("image_size", "patch_size", "embedding_length", "projection_dim")
_COUNTS = ("block_count", "feed_forward_length", "attention.head_count")
_TYPES = dict.fromkeys(_SIZES + _COUNTS, "UINT32") | {"attention.layer_norm_epsilon": "FLOAT32"}
_TYPES |= dict.fromkeys(("image_mean", "image_std"), "ARRAY of FLOAT32")
_OUTPUTS = (
    "mm.down.weight",
    "mm.2.weight",
    "mm.model.fc.weight",
    "mm.input_projection.weight",
)  # the first that it has
_IN_BLOCK = re.compile(r"v\.blk\.(\d+)\.(.+)")
Listing = Mapping[str, tuple[Shape, str]]  # each tensor's shape and type


def faults(keys: Json, types: Mapping[str, str], tensors: Listing, width: object) -> list[str]:
    """Say what is wrong with a file that is meant for a model of this `width`.

    Of a tower that is not written here, only the keys are judged.
    """
    if keys.get("general.architecture") != "clip":
        return ["it is no projector"]
    if not keys.get("clip.has_vision_encoder"):
        return [] if keys.get("clip.has_audio_encoder") else ["it has no clip.has_vision_encoder"]
    kind = keys.get("clip.projector_type") or keys.get(f"{VISION}projector_type")
    given = {key.removeprefix(VISION): value for key, value in keys.items()}
    key_faults = list(_key_faults(given, types)) if isinstance(kind, str) else ["it lacks the key clip.projector_type"]
    if key_faults or kind not in BY_KIND:
        return key_faults
    tower = BY_KIND[kind]
    return list(_missing(tower, given, tensors)) or list(_misfits(tower, given, tensors, width))


def _key_faults(given: Json, types: Mapping[str, str]) -> Iterator[str]:
    for key, wanted in _TYPES.items():
        if key not in given:
            yield f"it lacks the key {VISION}{key}"
        elif types[VISION + key] != wanted:
            yield f"its {key} is stored as {types[VISION + key]}, and must be {wanted}"
        elif key in ("patch_size", "embedding_length") and not given[key]:
            yield f"its {key} is 0"
        elif isinstance(colours := given[key], list) and not (
            len(colours) >= 3 and all(map(math.isfinite, colours)) and (key == "image_mean" or all(colours))
        ):
            yield f"its {key} is {colours}"


def _missing(tower: Tower, given: Json, tensors: Listing) -> Iterator[str]:
    """Most tensors are optional to llama.cpp, which computes something else without them."""
    if (layers := given["block_count"]) > len(tensors):
        yield f"it has fewer tensors than its {layers:,} layers"
        return
    flags = given.get("is_deepstack_layers")
    tapped = [layer for layer, is_tapped in enumerate(flags) if is_tapped] if isinstance(flags, list) else []
    wanted = [
        *(name for name in tower.names.values() if name not in tower.optional),
        *[ROW_BREAK] * bool(tower.row_break),
        *["v.patch_embd.weight.1"] * (tower.change("v.patch_embd.weight") is by_frame),
        *(f"v.deepstack.{layer}.{module}" for layer in tapped for module in ("norm", "fc1", "fc2")),
    ]
    missing = [name for name in wanted if name not in tensors and f"{name}.weight" not in tensors]
    in_some_layer = {match[2] for name in tensors if (match := _IN_BLOCK.fullmatch(name))}
    inputs = ("attn_qkv",) if "attn_qkv.weight" in in_some_layer else ("attn_q", "attn_k", "attn_v")
    in_some_layer.update(f"{module}.weight" for module in (*inputs, "attn_out", "ln1", "ln2", "ffn_up", "ffn_down"))
    in_layers = (f"v.blk.{layer}.{name}" for layer in range(layers) for name in sorted(in_some_layer))
    if missing := missing + [name for name in in_layers if name not in tensors]:
        yield f"it lacks {some(missing)}"


def _misfits(tower: Tower, given: Json, tensors: Listing, width: object) -> Iterator[str]:
    inner, heads = given["embedding_length"], given["attention.head_count"]
    shapes = {name: shape for name, (shape, _) in tensors.items()}
    output = next(shapes[name] for name in _OUTPUTS if name in shapes)[-1 if tower.transposes_output else 0]
    if output != width:
        yield f"its embeddings are {output:,} wide, and the language model's {width}"
    if given["block_count"] and (not heads or inner % heads):
        yield f"its {heads} heads do not divide its width of {inner:,}"
    expected = {f"v.blk.{layer}.attn_out.weight": (inner, inner) for layer in range(given["block_count"])}
    if misfits := [name for name, shape in expected.items() if shapes[name] != shape]:
        yield f"{some(misfits)} must be as high and as wide as the tower, which is {inner:,}"
    if len(kernel := shapes["v.patch_embd.weight"]) == 4 and kernel != (inner, 3, *[given["patch_size"]] * 2):
        yield f"v.patch_embd.weight has the shape {list(kernel)}, which does not fit its keys"
    if tower.swaps_square_mlp and shapes.get("v.blk.0.ffn_up.weight") == (inner, inner):
        yield "llama.cpp swaps the two matrices of an MLP that is as wide as the tower"
    if rounded := [name for name, (shape, kind) in tensors.items() if len(shape) == 1 and kind != "f32"]:
        yield f"{some(rounded)} must be f32"
