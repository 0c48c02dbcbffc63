"""Scales that a source may have, but that an engine would misread in a checkpoint."""

import pytest
import torch

import quantize
from tests import tiny

DOWN = "model.layers.0.mlp.down_proj"


@pytest.mark.parametrize(
    ("export", "scheme", "leaf", "change"),
    [
        ("modelopt", "fp8", "weight_scale", lambda scale: torch.tensor(120, dtype=torch.uint8)),
        ("modelopt", "fp8", "weight_scale_2", lambda absent: torch.tensor(0.5)),
        ("modelopt", "mxfp8", "weight_scale", lambda scale: scale.view(torch.float8_e8m0fnu)),
        ("modelopt", "nvfp4_w4a16", "weight_scale_2", lambda scale: torch.tensor(1, dtype=torch.int32)),
        ("compressed_tensors", "fp8_block", "weight_scale", lambda scale: scale[None]),
        ("fp8", "fp8_block", "weight_scale_inv", lambda scale: torch.ones_like(scale, dtype=torch.int32)),
    ],
)
def test_verify_names_a_scale_of_the_wrong_type_or_shape(model, run, export, scheme, leaf, change):
    recipe = f"serve: []\nexport: {export}\nrules: {{down: {{names: [down_proj], scheme: {scheme}}}}}"
    folder, name = run(recipe, model("llama")).checkpoint, f"{DOWN}.{leaf}"
    (folder / "manifest.json").unlink()
    tiny.edit(folder, lambda tensors: tensors.update({name: change(tensors.get(name))}))
    assert any(DOWN in error and leaf in error for error in quantize.verify(folder).errors)
