import math
from decimal import Decimal, getcontext

import pytest
import torch

from support import FLOATS, INF, NAN, close
from torchrl_safe import approx_kl
from torchrl_safe.testing import assert_no_leak

pytestmark = pytest.mark.usefixtures("device")

FORMULAS = {
    "k1": lambda d: d,
    "k2": lambda d: d**2 / 2,
    "k3": lambda d: (-d).exp() - 1 + d,
    "abs": abs,
}
every_estimator = pytest.mark.parametrize("estimator", FORMULAS)


@every_estimator
def test_a_soft_mask_scales_and_zero_removes(estimator):
    log_prob = torch.tensor([-1, -2, -0.5, NAN], requires_grad=True)
    reference = torch.tensor([-1.5, -1, -0.52, -1], requires_grad=True)
    mask = torch.tensor([1, 0.5, 0.25, 0])
    result = approx_kl(log_prob, reference, mask, estimator=estimator)
    expected = FORMULAS[estimator](log_prob.double() - reference.double())[:3] * mask[:3]
    close(result[:3], expected)
    assert result[3] == 0
    grads = [torch.autograd.grad(x.sum(), (log_prob, reference)) for x in (result, expected)]
    close(torch.stack(grads[0]), torch.stack(grads[1]).nan_to_num())

    inputs = {"p": log_prob, "q": reference, "mask": mask}
    assert_no_leak(lambda d: approx_kl(*d.values(), estimator=estimator), inputs, "mask")


@pytest.mark.parametrize(("dtype", "tol"), [(torch.float32, 3e-6), (torch.float64, 1e-13)])
def test_k3_is_accurate_at_every_scale(dtype, tol):
    getcontext().prec = 80
    sizes = torch.cat([torch.logspace(-12, 1.6, 300), torch.tensor([1e-4])])
    d = torch.cat([sizes, -sizes]).to(dtype)
    exact = [float((-Decimal(x)).exp() - 1 + Decimal(x)) for x in d.tolist()]
    found = approx_kl(d, torch.zeros_like(d)).double()
    torch.testing.assert_close(found, torch.tensor(exact, dtype=torch.float64), rtol=tol, atol=0)


@every_estimator
@pytest.mark.parametrize("dtype", FLOATS)
def test_finite_inputs_give_finite_results(estimator, dtype):
    top = torch.finfo(dtype).max
    values = torch.tensor([-top, -top / 1e3, -min(1e15, top), -400, -100, 0, 100, top], dtype=dtype)
    a, b = (x.clone().requires_grad_() for x in torch.meshgrid(values, values, indexing="ij"))
    result = approx_kl(a, b, estimator=estimator)
    assert result.isfinite().all()
    assert estimator == "k1" or (result >= 0).all()
    assert dtype == torch.float16 or torch.autograd.grad(result.sum(), a)[0].isfinite().all()


def test_k3_keeps_pulling_beyond_its_joint():
    joint = math.log(torch.finfo(torch.float32).max) / 2
    d = torch.tensor([-joint + 1e-3, -joint - 1e-3, -100, -1e6], requires_grad=True)
    result = approx_kl(d, torch.zeros(4))
    (slope,) = torch.autograd.grad(result.sum(), d)
    assert (result.diff() > 0).all()
    assert (slope < 0).all()
    close(torch.stack([result[1] / result[0], slope[1] / slope[0]]), [1, 1], 1e-2)


@every_estimator
@pytest.mark.parametrize("bad", [NAN, -INF])
def test_what_is_not_finite_and_counts_shows(estimator, bad):
    assert not approx_kl(torch.tensor([bad]), torch.zeros(1), estimator=estimator).isfinite()


def test_bad_arguments():
    x = torch.zeros(3)
    with pytest.raises(ValueError, match=r"`estimator` must be one of.*'k4'"):
        approx_kl(x, x, estimator="k4")
    with pytest.raises(ValueError, match="`ref_log_prob` must have the shape"):
        approx_kl(x, x[:, None])
    with pytest.raises(TypeError, match="`log_prob` must have a floating"):
        approx_kl(x.long(), x)
    with pytest.raises(TypeError, match="`ref_log_prob` must have a floating"):
        approx_kl(x, x.long())


def test_half_precision_is_computed_in_float32():
    a, b = torch.tensor([[-0.001], [-20]], dtype=torch.bfloat16)
    close(approx_kl(a, b, estimator="k1"), a.double() - b.double())
