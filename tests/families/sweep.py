"""Quantizes a tiny model of a family, and holds the result against stock transformers."""

import math
import shutil
from dataclasses import replace
from pathlib import Path

import torch

import quantize
from quantize.data import Batch
from quantize.engine.compute import Compute
from quantize.engine.logits import stream_logits
from quantize.engine.model.resident import load_resident
from quantize.formats.registry import open_checkpoint
from quantize.formats.sources import open_source
from tests import tiny
from tests.families import configs

RECIPES = ("nvfp4", "nvfp4_moe")
FITTED = ("recipe.serve=[]", "recipe.misfit=copy", "calib.samples=5", "calib.seq_len=32")
SETTINGS = (
    *FITTED,
    "recipe.calibrator=max",
)  # a fit rescales the norms, so its weights cannot stand in for the source's
SCORED = ("eval=quick", "eval.samples=5", "eval.seq_len=16", "eval.fixtures=false")
# Of the weights in the layers. A tiny model has few experts, and some have them in only one layer.
_LEAST_TAKEN = {"nvfp4": 0.85, "nvfp4_moe": 0.3}


def save(folder, family, **changes):
    """Matrices differ in range, so that parts of a fused group agree in their scales only if they are made to."""
    torch.manual_seed(0)
    model = configs.auto_class(family).from_config(configs.config(family, **changes)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim > 1 and parameter.is_floating_point():
                parameter.normal_(std=0.03 + 0.03 * torch.rand(()).item())
            elif parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter) * 0.05)
    model.to(torch.bfloat16).save_pretrained(folder)
    tiny.save_tokenizer(folder)
    return Path(folder)


def recipes(source):
    """`nvfp4_moe` is for a model with experts, whether or not we have found them."""
    names = tiny.tensors(source)
    return RECIPES if any(".experts." in name or "moe." in name for name in names) else RECIPES[:1]


def refusal(source, recipe):
    """What `plan` says against it, if anything."""
    try:
        quantize.plan(recipe, source, overrides=[*SETTINGS, *SCORED])
    except quantize.QuantizeError as error:
        return str(error)
    return None


def check(family, source, recipe, folder):
    """The run, once it has finished, has shrunk as planned, and has the logits of stock transformers."""
    plan = quantize.plan(recipe, source, overrides=SETTINGS)
    done = quantize.run(recipe, source, out=folder / recipe, overrides=[*SETTINGS, *SCORED])
    assert sum(tensor.nbytes for tensor in tiny.tensors(done.checkpoint).values()) == plan.output_bytes
    layers = {m.name: math.prod(m.shape) for m in plan.source.matrices.values() if _is_in_decoder(m)}
    assert sum(layers.get(name, 0) for name in plan.choices) > _LEAST_TAKEN[recipe] * sum(layers.values())
    check_logits(family, source, done.checkpoint, folder / f"{recipe}-decoded")
    return done


def _is_in_decoder(matrix):
    is_spared = matrix.keep or matrix.role in ("router", "projector") or 1 in matrix.shape
    return matrix.part == "text" and matrix.layer is not None and not is_spared


@torch.no_grad()
def check_logits(family, source, checkpoint, folder):
    """Stock transformers runs the decoded weights. Then scoring has to compute what `quantize.load` does."""
    written, ids = open_checkpoint(checkpoint).weights, tiny.token_ids(4, 24)
    twin = shutil.copytree(source, folder)
    tiny.edit(twin, lambda tensors: round_in_place(tensors, open_source(str(source)), written, most_error=0.12))
    stock = configs.auto_class(family).from_pretrained(twin, dtype=torch.float32).eval()
    unrounded = {n: replace(one, scheme=replace(one.scheme, inputs=None)) for n, one in written.packed.items()}
    tensors = {name: unrounded.get(name.removesuffix(".weight"), one) for name, one in written.tensors.items()}
    ours = load_resident(replace(written, tensors=tensors, kv_scales={}), torch.device("cpu"))
    torch.testing.assert_close(_logits(ours, ids), _logits(stock, ids), atol=1e-4, rtol=1e-4)

    (streamed,) = stream_logits(written, [Batch("test", {"input_ids": ids})], Compute())
    loaded = _logits(quantize.load(checkpoint), ids)
    gaps = torch.stack([(streamed(row, slice(None)) - loaded[row]).abs().amax(-1) for row in range(len(ids))])
    # Float32 noise now and then tips a rounding, which moves that position and those after it.
    assert gaps.quantile(0.25) < 1e-4, "the scored logits are not those of quantize.load"


def _logits(model, ids):
    return model(input_ids=ids, use_cache=False).logits


def round_in_place(tensors, source, written, most_error):
    """Gives the source's tensors the checkpoint's decoded weights, in float32 and in their own layout."""
    tensors |= {name: tensor.float() for name, tensor in tensors.items() if tensor.is_floating_point()}
    for module, packed in written.packed.items():
        matrix = source.matrices[module]
        view = tensors[matrix.tensor][matrix.expert.index] if matrix.stacked else tensors[matrix.tensor]
        view = (view.T if matrix.transposed else view)[slice(*matrix.stacked or [None])]
        assert (packed.read() - view).norm() < most_error * view.norm()
        view.copy_(packed.read())
