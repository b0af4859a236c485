"""A KL penalty that is weighted by the ratio stays finite where the ratio alone would not."""

import itertools
import math

import pytest
import torch
from tensordict import TensorDict

import torchrl_safe as safe


def penalty(log_ratio, gap, estimator="k3"):
    """Of one token whose log-prob is `gap` above the reference's; and its gradient."""
    log_prob = torch.full((1, 1), -1.0, requires_grad=True)
    stored = {
        "old_log_prob": log_prob.detach() - log_ratio,
        "ref_log_prob": log_prob.detach() - gap,
    }
    data = TensorDict(stored, [1])
    data.update({"log_prob": log_prob, "advantage": torch.ones(1, 1), "mask": torch.ones(1, 1)})
    out = safe.TokenPPOLoss(kl_coeff=1, kl_estimator=estimator, weight_kl_by_ratio=True)(data)
    (gradient,) = torch.autograd.grad(out["loss_kl"] + out["loss_objective"], log_prob)
    return out["loss_kl"].item(), gradient.item()


@pytest.mark.parametrize("estimator", ["k1", "k2", "k3", "abs"])
def test_it_is_finite_where_the_ratio_overflows(estimator):
    for log_ratio, gap in itertools.product([89, 1e4, 1e30], [0, 1, -50, -1e4, 1e4]):
        assert all(map(math.isfinite, penalty(log_ratio, gap, estimator))), (log_ratio, gap)


@pytest.mark.parametrize("log_ratio", [-89, 1, 40])
def test_it_is_exact_below_that(log_ratio):
    k3, slope, ratio = math.exp(-2) + 1, 1 - math.exp(-2), math.exp(log_ratio)
    assert penalty(log_ratio, 2) == pytest.approx((ratio * k3, ratio * (k3 + slope)), rel=1e-5)


def test_it_goes_on_growing_and_hides_no_nan():
    assert penalty(44, 1)[0] < penalty(89, 1)[0] < penalty(1e4, 1)[0]
    assert math.isnan(penalty(math.nan, 1)[0])
