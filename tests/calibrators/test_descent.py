"""`descent` and `admm`, with and without a guide, and what `best` stands for."""

import pytest
import torch

from calibrators import encode
from calibrators.api import pick
from calibrators.formats import SCHEMES as ALL
from calibrators.formats import get_scheme
from calibrators.numerics import references_only
from calibrators.registry import CALIBRATORS, get_chain
from calibrators.solvers import descent
from calibrators.solvers.moments import Guide, Guided, Moments
from tests.calibrators.test_gptq import SCHEMES, error, problem

KINDS = ["nvfp4", "mxfp4", "int", "q4_k", "iq4_nl", "w4a8", "fp8_dynamic"]


@pytest.fixture(params=["descent", "admm"])
def calibrator(request):
    return request.param


@pytest.fixture
def guided(calibrator):
    def rounded(weight, scheme, guide, seen, held_out):
        inputs = Guided.by(guide, Moments.of(*seen), Moments.of(*held_out))
        return pick(weight, get_scheme(scheme), CALIBRATORS[calibrator](), None, inputs).dequantize()

    return rounded


@pytest.mark.parametrize("scheme", [*SCHEMES, {"scheme": "q4_k"}, {"scheme": "w4a8"}, {"scheme": "fp8_block"}], ids=str)
def test_the_pass_lowers_the_error_of_the_stored_codes(scheme, monkeypatch):
    weight, seen, unseen = problem(width=256, tokens=2000)
    with_it = error(weight, encode(weight, **scheme, calibrator="descent", inputs=seen), unseen)
    monkeypatch.setattr(descent.Descent, "improve", lambda *_: None)
    assert with_it < error(weight, encode(weight, **scheme, calibrator="descent", inputs=seen), unseen)


def test_kernels_give_the_references_bytes(calibrator):
    weight, seen, _ = problem(rows=19, tokens=500)
    ours = encode(weight, scheme="nvfp4", calibrator=calibrator, inputs=seen).dequantize()
    with references_only():
        assert torch.equal(ours, encode(weight, scheme="nvfp4", calibrator=calibrator, inputs=seen).dequantize())


@pytest.mark.parametrize("scheme", KINDS)
def test_rows_make_up_for_each_other_where_the_same_thing_reads_them(scheme, guided):
    weight, seen, unseen = problem(rows=60, width=256, tokens=1000)
    readers = torch.randn(3, 3, 20)  # three heads of twenty rows

    def miss(guide):
        rounded = guided(weight, scheme, guide, [seen], [unseen])
        return (readers @ ((rounded - weight) @ unseen.T).view(3, 20, -1)).norm()

    assert miss(Guide(sensitivity=readers.mT @ readers)) < 0.8 * miss(Guide())


@pytest.mark.parametrize("recurs", [True, False])
def test_an_earlier_error_is_made_up_for_only_if_held_out_tokens_share_it(recurs, guided):
    weight, seen, unseen = problem()
    change = torch.randn_like(weight) * 0.3
    errors = seen @ change.T, unseen @ (change if recurs else torch.zeros_like(change)).T
    residual = torch.stack([r.T @ x / len(x) for r, x in zip(errors, (seen, unseen), strict=True)])
    moved = unseen @ (guided(weight, "int8", Guide(residual), [seen], [unseen]) - weight).T
    assert (moved - errors[1]).norm() < (0.5 if recurs else 0.05) * errors[0].norm()


@pytest.mark.parametrize("scheme", KINDS)
def test_zeros_everywhere_give_zeros(scheme, guided):
    weight, x = torch.zeros(8, 256), torch.zeros(40, 256)
    guide = Guide(torch.zeros(2, 8, 256), torch.zeros(2, 4, 4))
    assert guided(weight, scheme, guide, [x, x], [x, x]).abs().max() < 1e-6


def test_best_stands_for_a_chain_in_every_scheme_and_goes_alone():
    labels = {name: get_chain("best", get_scheme(name)).label for name in ALL}
    assert [labels[name] for name in ("nvfp4", "nvfp4_w4a16", "q4_k", "fp8")] == ["smooth+admm", "admm", "admm", "admm"]
    with pytest.raises(ValueError, match="goes alone"):
        get_chain(["awq", "best"], get_scheme("nvfp4"))
