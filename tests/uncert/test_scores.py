import math

import pytest
import torch

from lapis_snn.functional import uncert_scores
from lapis_snn.ops.uncert.cpu import running_evidence
from lapis_snn.ops.uncert.reference import of_each_step
from tests.uncert import formula


@pytest.mark.parametrize("shape", [(4, 2, 5, 10), (1, 1, 1, 1), (1, 3, 2, 7), (15, 1, 3, 101)])
@pytest.mark.parametrize("lam", [0.9, 0, -2.0])
def test_scores_follow_the_formula(shape, lam):
    logits = 8 * torch.randn(shape, dtype=torch.float64)
    expected = formula.scores(logits, 1, lam)
    torch.testing.assert_close(uncert_scores(logits, lam), expected, rtol=1e-12, atol=1e-14)
    torch.testing.assert_close(uncert_scores(logits.float(), lam), expected.float())


def test_two_steps_give_the_value_worked_out_on_paper():
    # alpha is (2, 2) and then (4, 4), so U is 1/2 and 1/4: mean 3/8, deviation 1/8.
    steps = torch.tensor([math.log(math.e - 1), math.log(math.e**3 - 1)])
    logits = steps.view(2, 1, 1, 1).expand(2, 1, 1, 2)
    assert uncert_scores(logits).item() == pytest.approx(3 / 8 + 0.9 / 8)


@pytest.mark.parametrize("size", [1e4, 3e38, math.inf])
def test_very_large_logits_reach_the_limits(size):
    logits = torch.tensor([[size, size], [-size, -size]]).expand(3, 1, 2, 2)
    assert uncert_scores(logits).tolist() == [pytest.approx([1 / (size + 1), 1], abs=1e-6)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.int64])
def test_narrow_logits_are_scored_in_float32(dtype):
    logits = (30 * torch.randn(4, 2, 3, 50)).to(dtype)
    torch.testing.assert_close(uncert_scores(logits), formula.scores(logits).float())


def test_equal_tokens_get_equal_scores_wherever_they_lie():
    for _ in range(30):
        token = 3 * torch.randn(15, 1, 1, 10)
        scores = uncert_scores(token.repeat(1, 5, 13, 1))
        assert scores.unique().tolist() == [uncert_scores(token).item()]


@pytest.mark.parametrize("steps", [1, 3])
def test_scores_have_the_formulas_gradient(steps):
    logits = torch.randn(steps, 1, 2, 3, dtype=torch.float64, requires_grad=True)
    with torch.enable_grad():
        assert torch.autograd.gradcheck(uncert_scores, logits)


@pytest.mark.parametrize(
    ("logits", "lam", "message"),
    [
        (torch.zeros(2, 3, 4), 0.9, r"got \[2, 3, 4\]; for a single step"),
        (torch.zeros(0, 1, 1, 1), 0.9, "at least one step"),
        ([[1.0]], 0.9, "must be a tensor"),
        (torch.zeros(1, 1, 1, 1), math.nan, "lam must be a finite number"),
    ],
)
def test_bad_logits_and_lam_are_refused(logits, lam, message):
    with pytest.raises(ValueError, match=message):
        uncert_scores(logits, lam)


@pytest.mark.parametrize(("window", "classes"), [(1, 1), (15, 10), (7, 32), (255, 37)])
def test_the_kernels_follow_the_formula_in_floats_and_in_integers(window, classes):
    codes = torch.randint(-window, window + 1, (70, 19)).clamp(min=0)
    weights = torch.randint(-127, 128, (19, classes))
    scale, bias = torch.rand(classes).double() / 20 / window, torch.randn(classes).double()
    sums, times = formula.views(codes, window) @ weights, (window - codes).to(torch.uint8)
    expected = torch.logaddexp(sums * scale + bias, torch.zeros(())).sum(2)

    running = running_evidence(times, weights * scale, bias, window)
    torch.testing.assert_close(running.double(), expected, rtol=1e-4, atol=1e-4 * classes)
    head = weights.T.to(torch.int8), scale, bias
    by_events, by_steps = (of_each_step(times, window, *head, way) for way in (True, False))
    assert torch.equal(by_events, by_steps)
    uncertainty = classes / (classes + expected.T)
    torch.testing.assert_close(by_events.double() / 2**18, uncertainty, rtol=0, atol=1e-3)


def test_the_kernel_takes_very_large_logits():
    weights = torch.tensor([[1e30, -1e30], [-1e30, -200]])
    times = torch.tensor([[0, 1], [1, 0]], dtype=torch.uint8)
    evidence = running_evidence(times, weights, torch.zeros(2), 1)
    assert evidence[0].tolist() == pytest.approx([1e30, 0])
