"""A new scheme and a new method, defined here and nowhere in the packages. docs/architecture.md gives the steps."""

from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F

import quantize
from calibrators import formats, registry
from calibrators.formats import Scheme, get_scheme
from calibrators.formats.activations import ActivationFormat
from calibrators.formats.integer import Int
from quantize.engine import methods
from quantize.engine.layers.context import Requirement
from quantize.engine.methods.method import Method
from quantize.engine.methods.rounding import relative_error
from quantize.engine.passes.pause import Stream
from quantize.formats.compressed_tensors import spelling
from quantize.formats.registry import open_checkpoint
from tests import tiny


@dataclass(frozen=True)
class Int8Tokens(ActivationFormat):
    name = "int8_tokens"

    def _round(self, x, scale):
        step = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
        return (x / step).round() * step


class Nudge(Method):
    """Moves each weight by gradient descent on the layer's output, through the rounding, and rounds it again."""

    requirements = frozenset({Requirement.QUANTIZED_STREAM, Requirement.GRADIENTS})

    def refine(self, layer):
        if not layer.has_quantized_stream or not layer.groups:
            return
        plan = self.plan
        exact = {matrix: plan.source.read(matrix).float() for group in layer.groups.values() for matrix in group}
        scheme = plan.choices[next(iter(exact)).name].scheme
        scales = {matrix: scheme.weights.max_scales(weight, 0) for matrix, weight in exact.items()}
        moved = {matrix: weight.clone().requires_grad_() for matrix, weight in exact.items()}
        optimizer = torch.optim.Adam(moved.values(), lr=3e-4)
        for batch in layer.batches * 12:
            rounded = {m: scheme.weights.fake_quantize(weight, scales[m], None) for m, weight in moved.items()}
            optimizer.zero_grad()
            F.mse_loss(layer.forward(batch, Stream.QUANTIZED, rounded), layer.forward(batch)).backward()
            optimizer.step()
        for matrix, weight in moved.items():
            quantized = scheme.pack(weight.detach(), scales[matrix], None)
            record = replace(layer.target.record.modules[matrix.name], error=relative_error(quantized, exact[matrix]))
            layer.set(matrix, quantized, record)


@pytest.fixture(autouse=True)
def added(monkeypatch):
    inputs = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "token", "dynamic": True}
    monkeypatch.setitem(formats.SCHEMES, "int4_a8", Scheme("int4_a8", Int(), Int8Tokens()))
    monkeypatch.setitem(spelling.INPUTS, "int8_tokens", inputs)
    monkeypatch.setattr(registry, "METHODS", [*registry.METHODS, "nudge"])
    monkeypatch.setitem(methods.METHOD_CLASSES, "nudge", Nudge)


RECIPE = "{export: compressed_tensors, rules: {all: {roles: [attention, mlp, routed_expert], scheme: int4_a8}}}"


@pytest.mark.parametrize(("family", "limit"), [("llama", "1GB"), ("granitemoe", 0)])
@pytest.mark.slow
def test_they_run_end_to_end(model, run, family, limit):
    source, options = (
        model(family, torch.float32),
        ("calib.seq_len=64", "eval=quick", "eval.seq_len=16", "eval.fixtures=false"),
    )
    plain, nudged = (
        run(RECIPE, source, *options, f"memory_limit={limit}", f"recipe.calibrator={chain}")
        for chain in ("max", "[nudge,max]")
    )
    assert {(one["scheme"], one["calibrator"]) for one in nudged.manifest["modules"].values()} == {
        ("int4_a8", "nudge+max")
    }
    assert quantize.verify(nudged.checkpoint).ok and nudged.metrics["eval"]["scores"]["kl"] > 0
    assert "int4_a8 was not checked" in str(nudged.metrics["serving"]["vllm"])

    batches = [ids.long() for ids in tiny.tensors(nudged.checkpoint.parent).values()]
    stock, *loaded = tiny.stock(source), *(quantize.load(done.checkpoint) for done in (plain, nudged))
    misses = [sum((one(ids).logits - stock(ids).logits).square().sum() for ids in batches) for one in loaded]
    assert misses[1] < 0.8 * misses[0]


def test_the_new_scheme_is_read_back_with_its_activations(model, run):
    checkpoint, seen = run(RECIPE, model("llama")).checkpoint, []
    assert {one.scheme for one in open_checkpoint(checkpoint).weights.packed.values()} == {get_scheme("int4_a8")}
    loaded = quantize.load(checkpoint)
    loaded.model.layers[0].mlp.down_proj.register_forward_hook(lambda _, args, output: seen.append(args[0][0, 0]))
    loaded(tiny.token_ids())
    codes = seen[0] / seen[0].abs().max() * 127
    torch.testing.assert_close(codes, codes.round(), atol=1e-3, rtol=0)
