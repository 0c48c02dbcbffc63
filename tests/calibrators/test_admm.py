"""What `admm` adds to `descent`."""

import pytest
import torch

from calibrators import encode
from calibrators.formats import get_scheme
from calibrators.solvers import admm
from calibrators.solvers.descent import Factors
from calibrators.solvers.feedback import Grouping
from calibrators.solvers.moments import Moments
from tests.calibrators.test_gptq import SCHEMES, error

MORE = [{"scheme": name} for name in ("q4_k", "q3_k", "iq4_nl", "w4a8", "fp8_block", "int8")]


def problem(rank=256, width=256, rows=48):
    """The inputs' spectrum falls off as a language model's does, and ends at `rank`."""
    torch.manual_seed(0)
    mix = torch.linalg.qr(torch.randn(width, width))[0][:rank] * torch.arange(1.0, rank + 1)[:, None] ** -0.5
    return torch.randn(rows, width), *(torch.randn(2, 4000, rank) @ (mix * (0.3 * torch.randn(width)).exp()))


@pytest.mark.parametrize("scheme", [*SCHEMES, *MORE], ids=str)
def test_it_beats_descent_on_other_tokens(scheme):
    weight, seen, unseen = problem()
    ours, descent = (
        error(weight, encode(weight, **scheme, calibrator=name, inputs=seen), unseen) for name in ("admm", "descent")
    )
    assert ours < descent


@pytest.mark.parametrize("rank", [2, 16, 256])
@pytest.mark.parametrize("scheme", ["nvfp4_w4a16", "q4_k", "int"])
def test_no_row_is_left_worse_than_error_feedback_had_it(scheme, rank, monkeypatch):
    weight, seen, _ = problem(rank)
    factors = Factors.of(
        Moments.of(seen), Grouping.of(get_scheme(scheme).weights.search(weight, 9.0), weight), admm.Admm.damping
    )

    def losses():
        miss = encode(weight, scheme=scheme, calibrator="admm", inputs=seen, steps=4).dequantize() - weight
        miss = factors.solver.columns(miss)
        return (factors.hessian @ miss * miss).sum(0)

    ours = losses()
    monkeypatch.setattr(admm.Admm, "improve", lambda *_: None)
    assert (ours <= losses() * 1.0001).all()


@pytest.mark.parametrize(("tokens", "is_descent"), [(639, True), (640, False)])
def test_with_few_tokens_a_channel_it_gives_descents_result(tokens, is_descent):
    weight, seen, _ = problem()
    ours, descent = (
        encode(weight, scheme="nvfp4_w4a16", calibrator=name, inputs=seen[:tokens]).dequantize()
        for name in ("admm", "descent")
    )
    assert torch.equal(ours, descent) == is_descent


def test_more_steps_leave_less_error():
    weight, seen, _ = problem()
    few, many = (
        error(weight, encode(weight, scheme="nvfp4_w4a16", calibrator="admm", inputs=seen, steps=steps), seen)
        for steps in (8, 64)
    )
    assert many < 0.99 * few


@pytest.mark.parametrize("steps", [1, 2.5, True, "8", 10**6])
def test_bad_steps_are_refused(steps):
    with pytest.raises(ValueError, match="steps must be a whole number"):
        encode(torch.ones(4, 16), scheme="nvfp4", calibrator="admm", inputs=torch.ones(40, 16), steps=steps)
