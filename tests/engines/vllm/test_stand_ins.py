"""The stand-ins import nothing of the product, and round as vLLM's own slow references do."""

import re
from pathlib import Path

import pytest
import torch

from tests.engines.vllm.stand_ins import formats

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("serve")]


@pytest.fixture
def x():
    """Return rows whose sizes run from far below the scales' range to far above it, and one row of zeros."""
    rows = torch.randn(32, 256, generator=torch.Generator().manual_seed(0)) * torch.logspace(-6, 4, 32)[:, None]
    return torch.cat([rows, torch.zeros(1, 256)])


def test_they_import_nothing_of_the_product():
    for file in Path(formats.__file__).parent.glob("*.py"):
        assert not re.search(r"^\s*(from|import) (quantize|calibrators)\b", file.read_text(), re.MULTILINE), file


def test_e4m3_rounds_as_torch_casts(x):
    every_bfloat16 = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float().nan_to_num()
    for values in (x, every_bfloat16):  # the second holds every tie
        assert torch.equal(formats.nearest_e4m3(values), formats.to_e4m3(values).float())


def test_nvfp4_inputs_round_as_in_vllms_emulation(x):
    from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import ref_nvfp4_quant

    inverse = torch.tensor(3.7)
    codes, scales = ref_nvfp4_quant(x, inverse, 16)
    expected = codes * (scales / inverse).repeat_interleave(16, dim=1)
    torch.testing.assert_close(formats.nvfp4_input(x, inverse), expected, rtol=1e-6, atol=0)


def test_mxfp8_inputs_round_as_in_vllms_reference(x):
    from vllm.model_executor.layers.quantization.utils.mxfp8_utils import _mxfp8_e4m3_quantize_torch

    assert torch.equal(formats.mxfp8_input(x), formats.mxfp8_weight(*_mxfp8_e4m3_quantize_torch(x)))
