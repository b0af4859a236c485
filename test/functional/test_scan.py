"""The scan behind every return, as it runs and as the one operator that a compiler sees."""

import pytest
import torch

from support import NAN
from torchrl_safe.functional._scan import discounted_sums

pytestmark = pytest.mark.usefixtures("device", "float64")


@pytest.fixture(params=["eager", "operator"], autouse=True)
def form(request, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: request.param == "operator")


def by_loop(x, discount):
    sums = list(x)
    for t in reversed(range(len(x) - 1)):
        sums[t] = x[t] + torch.where(discount[t] > 0, discount[t] * sums[t + 1], 0)
    return torch.stack(sums)


@pytest.mark.parametrize("length", [2, 3, 8, 21])
@pytest.mark.parametrize("dim", [0, -2])
def test_values_and_gradients_against_a_loop(length, dim):
    x, discount = torch.randn(length, 3, 2), (torch.rand(length, 3, 1) - 0.2).relu()
    leaves, weights = [x.requires_grad_(), discount.requires_grad_()], torch.randn_like(x)
    found = discounted_sums(x.movedim(0, dim), discount.movedim(0, dim), dim).movedim(dim, 0)
    sides = [(y, torch.autograd.grad(y, leaves, weights)) for y in (found, by_loop(*leaves))]
    torch.testing.assert_close(*sides)


@pytest.mark.parametrize("length", [0, 1])
def test_too_short_to_sum(length):
    x = torch.randn(2, length, requires_grad=True)
    found = discounted_sums(x, torch.ones((), requires_grad=True), 1)
    torch.testing.assert_close((found, *torch.autograd.grad(found, x, x)), (x, x))


def test_no_nan_crosses_a_discount_of_0():
    x = torch.tensor([1, 2, NAN, 4, 5], requires_grad=True)
    found = discounted_sums(x, torch.tensor([0.5, 0, 0, 0.5, 1]), 0)
    (grad,) = torch.autograd.grad(found, x, torch.ones(5))
    assert found[[0, 1, 3, 4]].tolist() == [2, 2, 6.5, 5]
    assert grad.tolist() == [1, 1.5, 1, 1, 1.5]
