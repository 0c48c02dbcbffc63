"""Our fused groups and never-quantized modules, against the model that vLLM builds for each family."""

import pytest

from quantize.source.opening import open_source
from tests.engines.vllm import structure
from tests.families import configs, sweep, table


@pytest.mark.parametrize("family", configs.FAMILIES)
def test_what_vllm_fuses_is_one_group_and_what_it_never_quantizes_is_kept(load, family, tmp_path):
    try:
        source = sweep.save(tmp_path / "source", family)
        layers = structure.layers(load, source, tmp_path / "marked")
    except Exception:  # the table says which families this may happen to
        layers = []
    table.require("Fused groups", family, "Equal to vLLM's, or wider" if layers else "Not compared")
    matrices = open_source(str(source)).matrices if layers else {}
    for layer in layers:
        taken = [matrices[name] for name in layer.matrices if matrices[name].role not in (None, "router")]
        if layer.is_quantizable:
            assert not taken or len({matrices[name].group for name in layer.matrices}) == 1, layer
        else:
            assert all(matrix.keep for matrix in taken), layer
