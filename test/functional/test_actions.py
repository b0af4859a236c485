"""Maximum, logsumexp and softmax under a mask, against the same on the entries that count."""

import pytest
import torch

import torchrl_safe as safe
from support import INF, NAN, close

pytestmark = pytest.mark.usefixtures("device", "float64")

MASK = [[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 0, 0]]
PAIRS = {
    safe.masked_max: lambda x: x.amax(0),
    safe.masked_logsumexp: lambda x: x.logsumexp(0),
    safe.masked_softmax: lambda x: x.softmax(0),
}


@pytest.mark.parametrize("function", PAIRS)
@pytest.mark.parametrize("poison", [0, NAN, INF, -INF, 1e30])
def test_values_and_gradients(function, poison):
    mask, weights = torch.tensor(MASK).bool(), torch.randn(4)
    x = (torch.randn(3, 4) - 1000).masked_fill(~mask, poison).requires_grad_()
    expected = torch.zeros(3, 4 if function is safe.masked_softmax else 1)
    for row in (0, 2):
        places = mask[row] if function is safe.masked_softmax else 0
        expected[row, places] = PAIRS[function](x[row][mask[row]])
    with torch.autograd.set_detect_anomaly(True):
        found = function(x, mask.to(torch.int8), -1).view_as(expected)
        grads = [torch.autograd.grad((y * weights).sum(), x)[0] for y in (found, expected)]
    close(found, expected, 1e-12)
    close(*grads, 1e-12)


@pytest.mark.parametrize("function", [safe.masked_max, safe.masked_logsumexp])
@pytest.mark.parametrize("dim", [None, 0, (0, 1), [-1]], ids=str)
@pytest.mark.parametrize("keepdim", [False, True])
def test_dimensions(function, dim, keepdim):
    x, plain = torch.randn(2, 3, 4), getattr(torch, function.__name__[7:].replace("max", "amax"))
    expected = plain(x, (0, 1, 2) if dim is None else dim, keepdim)
    for mask in (None, torch.ones(4)):
        torch.testing.assert_close(function(x, mask, dim, keepdim=keepdim), expected)
    assert not function(x[:0], None, dim, keepdim=keepdim).any()


def test_a_float_is_a_weight_but_not_for_the_maximum():
    x, weights = torch.tensor([1.0, 2.0, NAN]), torch.tensor([3.0, 0.5, 0.0])
    terms = (weights * x.exp()).nan_to_num()
    close(safe.masked_logsumexp(x, weights), terms.sum().log(), 1e-12)
    close(safe.masked_softmax(x, weights, 0), terms / terms.sum(), 1e-12)
    assert safe.masked_max(x, weights) == 2


@pytest.mark.parametrize("function", PAIRS)
def test_a_nan_that_counts_shows_and_half_precision_is_widened(function):
    x = torch.tensor([NAN, 1, 2], dtype=torch.bfloat16)
    assert function(x, torch.tensor([1, 1, 0]), 0).flatten()[0].isnan()
    assert function(x, torch.tensor([0, 1, 1]), 0).dtype == torch.float32
